//! The one privileged agent: it mounts a pool for its node, and does all that is done to it.

mod decide;
mod disk;
mod quotas;
mod records;
mod shelves;
mod tenant;
mod transfer;

use std::{convert::Infallible, fs, path::PathBuf, sync::Arc, time::Duration};

use disk::Disk;
use quotas::Quotas;
use records::Records;
use shelves::Shelves;
use tokio::sync::Mutex;
use transfer::Transfers;
use windvane::{Error, Result};
use windvane_stateful::agent::{Answer, Request, answer, body, serve, serve_streams};

use super::{identity, lock, termination};
use crate::protocol::{
    FoundRecord, LIVE, Order, POOLS, PORT, PoolState, Record, RecordQuery, Reply, SENDING_PORT, Shelf,
    Subvolume, Task, Upkeep,
};

const MAX_ORDER: usize = 1 << 16;
/// Several writers together, or a new nested subvolume, can pass their limits for about this long.
const QUOTA_CHECK: Duration = Duration::from_millis(200);

struct Pool {
    disk: Disk,
    shelves: Shelves,
    records: Records,
    transfers: Transfers,
    /// The file system, once this process has made it ready.
    open: Option<OpenFilesystem>,
}

struct OpenFilesystem {
    uuid: String,
    quotas: Quotas,
}

pub async fn run(name: String, device: Option<PathBuf>) -> Result<()> {
    let (mut terminated, home) = (Box::pin(termination()?), format!("{POOLS}/{name}"));
    let disk = Disk::new(&name, device);
    let shelves = Shelves::new(disk.mount_point());
    fs::create_dir_all(disk.mount_point())?;
    // In a rolling update the next agent starts first, so that the claim stays attached.
    let _alone = tokio::select! {
        file = lock(fs::File::open(home)?) => file?,
        () = &mut terminated => return Ok(()),
    };
    let pool = Arc::new(Mutex::new(Pool {
        records: Records::new(disk.mount_point()),
        disk,
        shelves: shelves.clone(),
        transfers: Transfers::default(),
        open: None,
    }));
    // Copies come back after a reboot even while the operator is down.
    if let Err(error) = pool.lock().await.open_if_ours().await {
        eprintln!("{error}");
    }
    let ordered = pool.clone();
    tokio::select! {
        result = serve(PORT, identity, move |request| obey(ordered.clone(), request)) => result.map(drop),
        result = serve_streams(SENDING_PORT, identity, move |stream| transfer::send(shelves.clone(), stream)) => result.map(drop),
        never = keep_quotas(&pool) => match never {},
        // Running copies keep their own mounts. Once they are gone too, a drained node lets go of the disk.
        () = terminated => pool.lock().await.disk.unmount().await,
    }
}

async fn keep_quotas(pool: &Mutex<Pool>) -> Infallible {
    let mut last_error = String::new();
    loop {
        tokio::time::sleep(QUOTA_CHECK).await;
        if let Some(open) = &mut pool.lock().await.open
            && let Err(error) = open.quotas.check().await
            && error.to_string() != last_error
        {
            last_error = error.to_string();
            eprintln!("cannot update the quotas: {error}");
        }
    }
}

/// Orders run one at a time, in the order of their coming, and to their end even if the operator hangs up.
async fn obey(pool: Arc<Mutex<Pool>>, request: Request) -> Answer {
    let work = tokio::spawn(async move {
        match request.uri().path() {
            "/upkeep" => answer(
                async {
                    let upkeep = body(request, MAX_ORDER).await?;
                    pool.lock().await.upkeep(upkeep).await
                }
                .await,
            ),
            "/records" => answer(
                async {
                    let query = body(request, MAX_ORDER).await?;
                    pool.lock().await.find_records(query).await
                }
                .await,
            ),
            "/subvolumes" => answer(
                async {
                    let filesystem: String = body(request, MAX_ORDER).await?;
                    pool.lock().await.list_subvolumes(&filesystem).await
                }
                .await,
            ),
            _ => answer(
                async {
                    let order = body(request, MAX_ORDER).await?;
                    pool.lock().await.carry_out(order).await
                }
                .await,
            ),
        }
    });
    work.await.unwrap_or_else(|panic| answer(Err::<(), _>(panic.into())))
}

impl Pool {
    async fn upkeep(&mut self, upkeep: Upkeep) -> Result<PoolState> {
        let Upkeep { bytes, is_exact, is_default, .. } = upkeep;
        let request = decide::Request { bytes, is_default, is_exact };
        if upkeep.filesystem.is_none() {
            self.disk.format_if_blank(request).await?;
        }
        let filesystem = self.open(upkeep.filesystem.as_deref()).await?;
        let shortfall = self.disk.grow(request).await.err().map(|error| error.to_string());
        self.shelves.sweep().await?;
        let (capacity, free) = self.shelves.space()?;
        let (holdings, replicas) = (self.holdings()?, self.shelves.list(Shelf::Replicas)?);
        Ok(PoolState {
            filesystem,
            capacity,
            free,
            holdings,
            replicas,
            shortfall,
            sharing: self.disk.sharing()?,
            full_volumes: self.quotas()?.full_volumes(),
        })
    }

    async fn open(&mut self, expected: Option<&str>) -> Result<String> {
        let filesystem = self.disk.mount(expected).await?;
        if self.open.as_ref().is_none_or(|open| open.uuid != filesystem) {
            self.records.create_folder()?;
            self.shelves.furnish(&filesystem).await?;
            let quotas = Quotas::new(self.shelves.clone(), self.records.clone(), &filesystem)?;
            self.open = Some(OpenFilesystem { uuid: filesystem.clone(), quotas });
        }
        Ok(filesystem)
    }

    async fn open_if_ours(&mut self) -> Result<()> {
        if self.disk.filesystem().is_some() {
            self.open(None).await?;
        }
        Ok(())
    }

    fn quotas(&mut self) -> Result<&mut Quotas> {
        self.open
            .as_mut()
            .map(|open| &mut open.quotas)
            .ok_or_else(|| Error::failed("the pool is not mounted"))
    }

    fn holdings(&self) -> Result<usize> {
        Ok(self.shelves.list(Shelf::Volumes)?.len() + self.shelves.list(Shelf::Snapshots)?.len())
    }

    async fn find_records(&mut self, query: RecordQuery) -> Result<Vec<FoundRecord>> {
        self.open(Some(&query.filesystem)).await?;
        let owned = self.records.list()?.into_iter().filter(|record| record.owner == query.owner);
        owned.map(|record| Ok(FoundRecord { has_data: self.has_data(&record)?, record })).collect()
    }

    fn has_data(&self, record: &Record) -> Result<bool> {
        match record.subvolume {
            Some(Shelf::Volumes) => {
                Ok(self.shelves.path(Shelf::Volumes, &record.id)?.join(LIVE).try_exists()?)
            }
            Some(shelf) => self.shelves.has(shelf, &record.id),
            None => Ok(true),
        }
    }

    async fn list_subvolumes(&mut self, filesystem: &str) -> Result<Vec<Subvolume>> {
        self.open(Some(filesystem)).await?;
        let mut subvolumes = Vec::new();
        for shelf in Shelf::ALL {
            for name in self.shelves.list(shelf)? {
                // A subvolume that an admin has put here may have any name.
                let owner = self.records.get(&name).ok().flatten().map(|record| record.owner);
                subvolumes.push(Subvolume { shelf, name, owner });
            }
        }
        Ok(subvolumes)
    }

    async fn carry_out(&mut self, order: Order) -> Result<Reply> {
        if matches!(order.task, Task::Dissolve) && self.disk.is_blank()? {
            return Ok(Reply::Done);
        }
        self.open(Some(&order.filesystem)).await?;
        match order.task {
            Task::Place { volume, from, epoch, limit, owner } => {
                if !self.shelves.has(Shelf::Volumes, &volume)?
                    && let Some(lack) = self.shelves.lacks(0)?
                {
                    return Ok(Reply::Later(lack));
                }
                if !self.shelves.place(&volume, from, epoch, limit, owner).await? {
                    return Ok(Reply::Later("the copy's engine has not stopped yet".into()));
                }
                self.quotas()?.placed(&volume).await?;
                if self.shelves.awaits_room().await? {
                    return Ok(Reply::Later("it is full, and space is being freed".into()));
                }
            }
            Task::Snapshot { volume, name } => self.quotas()?.snapshot(&volume, &name).await?,
            Task::Fetch { image, from } => return self.transfers.fetch(&self.shelves, &image, from).await,
            Task::Remove { shelf, name } => self.shelves.remove(shelf, &name).await?,
            Task::Check { shelf, name } => {
                if !self.shelves.has(shelf, &name)? {
                    return Ok(Reply::Missing);
                }
            }
            Task::WriteRecord(record) => {
                if !self.has_data(&record)? {
                    return Ok(Reply::Missing);
                }
                self.records.write(&record)?;
            }
            Task::RemoveRecord { id } => self.records.remove(&id)?,
            Task::Dissolve if self.holdings()? > 0 => {
                return Ok(Reply::Later("it still has images or copies".into()));
            }
            Task::Dissolve => {
                self.open = None;
                self.disk.erase().await?;
            }
        }
        Ok(Reply::Done)
    }
}
