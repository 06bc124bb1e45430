//! The first process of a copy's pod: it runs the engine, holds it still for a save, and kills it for a reset.

use std::{
    convert::Infallible,
    fs,
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use rustix::process::{Pid, Signal, WaitOptions, getpid, kill_process_group, wait};
use tokio::{
    sync::Notify,
    time::{sleep, timeout},
};
use windvane::{Error, Result};
use windvane_stateful::agent::{Answer, Request, answer, body, serve, serve_plain};

use super::{identity, loopback, take_volume, termination};
use crate::{
    engine::{self, Engine, Login, Public, Server},
    files,
    protocol::{CopyState, Duty, EngineState, KEYS, PORT, PROBE_PORT, ROOM_TO_START, VOLUME},
};

/// If the operator dies in a save, the engine goes on after this.
const LONGEST_HOLD: Duration = Duration::from_secs(60);
const LONGEST_FLUSH: Duration = Duration::from_secs(20);
/// What a killed engine leaves here would add up.
const SHARED_MEMORY: &str = "/dev/shm";
const RETRY: Duration = Duration::from_secs(10);

struct Copy {
    engine: &'static dyn Engine,
    incarnation: String,
    state: Mutex<EngineState>,
    /// Since when the engine has been held still.
    held: Mutex<Option<Instant>>,
    /// Has the engine shut down cleanly, and started again once it is not held.
    restart: Notify,
    /// How many bytes the pool had free when the engine was last started.
    room_at_start: Mutex<u64>,
    /// Ends the pause after a failed start.
    retry: Notify,
    /// Of the data that it has, or waits for.
    epoch: Mutex<u32>,
    /// The lock on the data, and its epoch.
    volume: Mutex<Option<(fs::File, u32)>>,
    /// Has the engine killed, and its data unlocked.
    halt: Notify,
}

pub async fn run(duty: Duty) -> Result<()> {
    let (terminated, keys) = (termination()?, identity()?);
    let read = |key: &str| fs::read_to_string(format!("{KEYS}/{key}"));
    let login = Login::new(&read("username")?, &read("password")?)?;
    let engine = engine::of(duty.engine);
    let url = engine.url(&login.at("127.0.0.1", "{port}"), &duty.database, false);
    let public = Public { login, settings: duty.settings, certificate: keys.certificate, key: keys.key };
    let copy = Arc::new(Copy {
        engine,
        incarnation: duty.incarnation,
        state: Mutex::new(EngineState::Starting),
        held: Mutex::default(),
        restart: Notify::new(),
        room_at_start: Mutex::default(),
        retry: Notify::new(),
        epoch: Mutex::new(0),
        volume: Mutex::default(),
        halt: Notify::new(),
    });

    let (ordered, probed) = (copy.clone(), copy.clone());
    let mut server = None;
    let work = async {
        loop {
            let (lock, epoch) = take_volume(|| *copy.epoch.lock()).await?;
            (*copy.volume.lock(), *copy.epoch.lock()) = (Some((lock, epoch)), epoch);
            let is_outdated = async {
                while *copy.epoch.lock() == epoch {
                    copy.halt.notified().await;
                }
            };
            tokio::select! {
                biased;
                () = is_outdated => {}
                error = copy.supervise(&public, &mut server) => return Err(error),
            }
            (server, *copy.state.lock()) = (None, EngineState::Starting);
            end_all().await;
            *copy.volume.lock() = None;
        }
    };
    let result: Result<Infallible> = tokio::select! {
        result = work => result,
        result = serve(PORT, identity, move |request| ordered.clone().obey(request)) => result,
        result = serve_plain(PROBE_PORT, move |_| std::future::ready(probed.probe())) => result,
        result = loopback::serve(engine, public.login.clone(), url) => result,
        () = terminated => {
            copy.release();
            // A halted engine is dead already.
            if let Some(mut server) = server.filter(|_| *copy.state.lock() == EngineState::Serving) {
                server.stop().await?;
            }
            return Ok(());
        }
    };
    result.map(drop)
}

impl Copy {
    /// Returns when an engine that has served ends. The kubelet then starts us afresh, with no stray process.
    async fn supervise(&self, public: &Public, slot: &mut Option<Server>) -> Error {
        loop {
            while self.held.lock().is_some() {
                sleep(Duration::from_millis(50)).await;
            }
            let start = async {
                *self.room_at_start.lock() = free_bytes()?;
                let server = slot.insert(Server::spawn(self.engine, Some(public))?);
                server.started().await?;
                self.engine.admit(&public.login).await?;
                *self.state.lock() = EngineState::Serving;
                tokio::select! {
                    end = server.ended() => Ok::<_, Error>(Some(end)),
                    () = self.restart.notified() => server.stop().await.map(|()| None),
                }
            };
            match start.await {
                Ok(Some(end)) => return end,
                Ok(None) => {
                    *self.state.lock() = EngineState::Starting;
                    continue;
                }
                Err(error) => *self.state.lock() = EngineState::Failed(error.to_string()),
            }
            *slot = None;
            end_all().await;
            let _ = timeout(RETRY, self.retry.notified()).await;
        }
    }

    /// A reset of a copy in a full pool starts the engine before the kernel has freed the old data. Such a failure
    /// says nothing about the new data, so once there is more room the engine is started again instead.
    fn engine_state(&self) -> EngineState {
        let mut state = self.state.lock();
        let room_at_start = *self.room_at_start.lock();
        if matches!(*state, EngineState::Failed(_))
            && room_at_start < ROOM_TO_START
            && free_bytes().is_ok_and(|free| free > room_at_start)
        {
            *state = EngineState::Starting;
            self.retry.notify_one();
        }
        state.clone()
    }

    async fn obey(self: Arc<Self>, request: Request) -> Answer {
        let path = request.uri().path().to_owned();
        let (order, incarnation) = path.rsplit_once('/').unwrap_or_default();
        match order {
            "" => answer(Ok(CopyState {
                incarnation: self.incarnation.clone(),
                epoch: *self.epoch.lock(),
                engine: self.engine_state(),
            })),
            _ if incarnation != self.incarnation => {
                answer(Err::<(), _>(Error::failed("another pod has this address")))
            }
            "/hold" => answer(self.hold().await),
            "/release" => {
                let was_held = self.release();
                let _ = timeout(LONGEST_FLUSH, self.leave(EngineState::Starting)).await;
                answer(Ok(was_held))
            }
            "/halt" => answer(async { self.halt_before(body(request, 16).await?).await }.await),
            _ => answer(Err::<(), _>(Error::failed("this agent knows no such order"))),
        }
    }

    /// Returns once no engine has data of an earlier epoch. That is not worth a shutdown.
    async fn halt_before(&self, epoch: u32) -> Result<()> {
        if *self.epoch.lock() < epoch {
            (*self.state.lock(), *self.epoch.lock(), *self.held.lock()) =
                (EngineState::Starting, epoch, None);
            self.halt.notify_one();
        }
        while self.volume.lock().as_ref().is_some_and(|(_, taken)| *taken < epoch) {
            sleep(Duration::from_millis(2)).await;
        }
        Ok(())
    }

    /// A snapshot of a running engine is whole only if that syncs its writes in order, which users turn off.
    /// One of a stopped engine has exactly what a `kill -9` would leave. Where that is not all that was
    /// committed, or the engine does not let us ask, it is shut down instead.
    async fn hold(self: Arc<Self>) -> Result<()> {
        self.release();
        let state = self.state.lock().clone();
        let is_whole = match state {
            EngineState::Starting => return Err(Error::failed("its engine is starting")),
            EngineState::Serving => matches!(timeout(LONGEST_FLUSH, self.engine.flush()).await, Ok(Ok(true))),
            EngineState::Failed(_) => true,
        };
        let (began, copy) = (Some(Instant::now()), self.clone());
        *self.held.lock() = began;
        tokio::spawn(async move {
            sleep(LONGEST_HOLD).await;
            if *copy.held.lock() == began {
                copy.release();
            }
        });
        if is_whole {
            signal_all(Signal::STOP);
        } else {
            self.restart.notify_one();
            self.leave(EngineState::Serving).await;
        }
        Ok(())
    }

    async fn leave(&self, state: EngineState) {
        while *self.state.lock() == state {
            sleep(Duration::from_millis(10)).await;
        }
    }

    /// Returns whether it was still held.
    fn release(&self) -> bool {
        signal_all(Signal::CONT);
        self.held.lock().take().is_some()
    }

    fn probe(&self) -> Answer {
        answer(if *self.state.lock() == EngineState::Serving {
            Ok(())
        } else {
            Err(Error::failed("not serving"))
        })
    }
}

fn free_bytes() -> std::io::Result<u64> {
    let pool = rustix::fs::statvfs(VOLUME)?;
    Ok(pool.f_bavail * pool.f_frsize)
}

/// Every other process of the container. PostgreSQL's are in no common group.
fn signal_all(signal: Signal) {
    if getpid().is_init() {
        let _ = kill_process_group(Pid::INIT, signal);
    }
}

/// Returns once they are dead. As the first process, it is the parent of those whose own has died.
async fn end_all() {
    signal_all(Signal::KILL);
    while let Ok(reaped) = wait(WaitOptions::NOHANG) {
        if reaped.is_none() {
            sleep(Duration::from_millis(2)).await;
        }
    }
    let _ = files::names(SHARED_MEMORY)
        .map(|names| names.iter().try_for_each(|name| fs::remove_file(format!("{SHARED_MEMORY}/{name}"))));
}
