//! An application: it knows only the binding Secret.

use std::{
    net::IpAddr,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering},
    },
    time::Instant,
};

use rustls::pki_types::{CertificateDer, pem::PemObject};
use stateful_rig::Inside;
use tokio::time::{sleep, timeout};
use tokio_postgres::{Client, Config, SimpleQueryMessage};
use tokio_postgres_rustls::MakeRustlsConnect;
use windvane::{Credentials, prelude::*};

pub const TABLE: &str = "create table if not exists acked (id uuid primary key default gen_random_uuid())";
/// Its answer has the row, and the timeline of the server that has acknowledged it.
pub const WRITE: &str =
    "insert into acked default values returning id || ' ' || left(pg_walfile_name(pg_current_wal_lsn()), 8)";
const PACE: Duration = Duration::from_millis(40);

#[derive(Clone)]
pub struct Door(pub Credentials);

impl Door {
    /// From inside the lab's network. The server's certificate is checked in full.
    pub async fn connect(&self) -> Result<Client> {
        self.connect_with(self.0.text("uri")?.parse()?).await
    }

    /// The same without DNS.
    pub async fn connect_to(&self, address: IpAddr) -> Result<Client> {
        let mut config: Config = self.0.text("uri")?.parse()?;
        config.hostaddr(address);
        self.connect_with(config).await
    }

    async fn connect_with(&self, config: Config) -> Result<Client> {
        let mut roots = rustls::RootCertStore::empty();
        roots.add(CertificateDer::from_pem_slice(self.0.bytes("ca.crt")?)?)?;
        #[allow(deprecated, reason = "ring is the one provider")]
        let tls = rustls::ClientConfig::builder().with_root_certificates(roots).with_no_client_auth();
        let connect = config.connect(MakeRustlsConnect::new(tls));
        let (client, connection) = timeout(Duration::from_secs(1), connect).await??;
        tokio::spawn(connection);
        Ok(client)
    }
}

/// The first column of each row.
pub async fn query(client: &Client, sql: &str) -> Result<Vec<String>> {
    let column = |message| match message {
        SimpleQueryMessage::Row(row) => Some(row.try_get(0).ok().flatten().unwrap_or_default().to_owned()),
        _ => None,
    };
    Ok(client.simple_query(sql).await?.into_iter().filter_map(column).collect())
}

#[derive(Clone, Debug)]
pub struct Ack {
    pub id: String,
    pub timeline: String,
    pub sent: Instant,
    pub answered: Instant,
}

#[derive(Default)]
pub struct Writers {
    acks: Mutex<Vec<Ack>>,
    is_stopped: AtomicBool,
}

impl Writers {
    /// One gives up on a connection after a second. The other never does, and so stays on an old primary
    /// for as long as that lets it.
    pub fn start(inside: &Inside, door: Door) -> Arc<Self> {
        let writers = Arc::new(Self::default());
        for patience in [Duration::from_secs(1), Duration::MAX] {
            let (this, door) = (writers.clone(), door.clone());
            inside.spawn(async move {
                while !this.is_stopped.load(Ordering::Relaxed) {
                    if let Ok(client) = door.connect().await {
                        this.write(&client, patience).await;
                    }
                    sleep(PACE).await;
                }
            });
        }
        writers
    }

    async fn write(&self, client: &Client, patience: Duration) {
        while !self.is_stopped.load(Ordering::Relaxed) {
            let sent = Instant::now();
            let Ok(Ok(rows)) = timeout(patience, query(client, WRITE)).await else { return };
            let (id, timeline) = rows[0].split_once(' ').unwrap();
            self.acks.lock().unwrap().push(Ack {
                id: id.into(),
                timeline: timeline.into(),
                sent,
                answered: Instant::now(),
            });
            sleep(PACE).await;
        }
    }

    pub fn acks(&self) -> Vec<Ack> {
        self.acks.lock().unwrap().clone()
    }

    /// How many commits that were sent after a moment have been acknowledged.
    pub fn count_since(&self, moment: Instant) -> usize {
        self.acks
            .lock()
            .unwrap()
            .iter()
            .rev()
            .take_while(|ack| ack.answered > moment)
            .filter(|ack| ack.sent > moment)
            .count()
    }

    pub fn longest_gap_since(&self, moment: Instant) -> Duration {
        let acks = self.acks();
        let gaps = acks.windows(2).filter(|pair| pair[1].answered > moment);
        gaps.map(|pair| pair[1].answered.saturating_duration_since(pair[0].answered))
            .max()
            .unwrap_or_default()
    }

    pub fn stop(&self) {
        self.is_stopped.store(true, Ordering::Relaxed);
    }
}
