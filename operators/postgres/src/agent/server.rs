//! What an instance's agent answers the operator, the kubelet and Prometheus.

use tokio::{
    signal::unix::{SignalKind, signal},
    sync::watch,
};
use windvane::{Error, Result};
use windvane_stateful::{
    agent::{self, Answer, Request, answer},
    certificates::Identity,
};

use super::{
    Options,
    instance::{Inbox, Instance, Outbox},
    lease, metrics,
    protocol::{
        AGENT_PORT, ASSIGNMENT, Assignment, IDENTITY_FOLDER, ORDER, Order, PLAIN_PORT, RENEWAL, REPORT,
        Renewal, Report, State, Task,
    },
};

/// A manifest has at most 1.5 MiB, and its statements are longer.
const MAX_ORDER: usize = 16 << 20;

#[derive(Clone, Default)]
struct Server {
    inbox: watch::Sender<Inbox>,
    outbox: watch::Sender<Outbox>,
}

pub async fn run(options: Options) -> Result<()> {
    // The official image asks for the second.
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let server = Server::default();
    let instance = Instance::open(options, server.inbox.clone(), server.outbox.clone()).await?;
    let end = async {
        tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} }
        server.inbox.send_modify(|inbox| inbox.is_ending = true);
        std::future::pending().await
    };
    let (for_operator, for_all, identity) =
        (server.clone(), server.clone(), || Identity::from_folder(IDENTITY_FOLDER, ""));
    tokio::select! {
        () = instance.run() => Ok(()),
        never = end => never,
        Err(error) = agent::serve(AGENT_PORT, identity, move |request| for_operator.clone().obey(request)) => Err(error),
        Err(error) = agent::serve_plain(PLAIN_PORT, move |request| for_all.clone().tell(request)) => Err(error),
    }
}

impl Server {
    async fn obey(self, request: Request) -> Answer {
        match request.uri().path() {
            REPORT => answer(Ok(Report { clock: Some(lease::clock()), ..self.report() })),
            RENEWAL => answer(agent::body(request, MAX_ORDER).await.map(|renewal| self.renew(renewal))),
            ORDER => answer(agent::body(request, MAX_ORDER).await.and_then(|order| self.take(order))),
            ASSIGNMENT => answer(agent::body(request, MAX_ORDER).await.and_then(|task| self.assign(task))),
            path => answer(Err::<(), _>(Error::failed(format_args!("this agent has no {path}")))),
        }
    }

    async fn tell(self, request: Request) -> Answer {
        if request.uri().path() == "/metrics" {
            return agent::metrics(metrics::render(&self.outbox.borrow()));
        }
        // A replica goes on serving reads while it has no primary.
        let Report { state, is_stuck, closed, .. } = self.report();
        let is_in_role = matches!(state, State::Leading | State::Following | State::Detached);
        let serves = is_in_role && !is_stuck && closed.is_none();
        answer(if serves { Ok(()) } else { Err(Error::failed(format_args!("{state:?}"))) })
    }

    /// The agent's loop reads the renewal at its next turn, and is woken only for the first of a term.
    fn renew(&self, Renewal { term, clock }: Renewal) {
        self.inbox.send_if_modified(|inbox| {
            let is_first = inbox.renewal.is_none_or(|(last, _)| last < term);
            inbox.renewal = inbox.renewal.max(Some((term, clock.min(lease::clock()))));
            is_first
        });
    }

    fn report(&self) -> Report {
        let report = self.outbox.borrow().report.clone();
        match self.inbox.borrow().task {
            Some(Task::Restart) => Report { state: State::Restarting, needs_restart: None, ..report },
            Some(_) => Report { state: State::Working, position: None, ..report },
            None => report,
        }
    }

    /// That of the last order, even if it is not yet in force.
    fn revision(&self) -> u64 {
        let told = self.inbox.borrow().order.as_ref().map(|order| order.standing.ledger.revision);
        told.unwrap_or(self.outbox.borrow().report.revision())
    }

    fn take(&self, order: Order) -> Result<()> {
        if order.standing.ledger.revision < self.revision() {
            return Err(Error::failed("it has a later ledger"));
        }
        let is_news = order.standing.ledger.revision > self.revision();
        self.inbox.send_modify(|inbox| {
            // One that has not begun was meant for the last ledger.
            inbox.task.take_if(|_| is_news && self.outbox.borrow().report.state != State::Working);
            inbox.order = Some(order);
        });
        Ok(())
    }

    fn assign(&self, Assignment { nonce, revision, task }: Assignment) -> Result<()> {
        let report = self.report();
        if self.inbox.borrow().task.is_some()
            || [report.revision(), self.revision()] != [revision; 2]
            || report.nonce != nonce
        {
            return Err(Error::failed("it is no longer as it was"));
        }
        self.inbox.send_modify(|inbox| inbox.task = Some(task));
        Ok(())
    }
}
