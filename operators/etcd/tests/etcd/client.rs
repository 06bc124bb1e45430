//! An application: it knows only the binding Secret, and speaks to etcd's JSON gateway.

use std::{
    collections::BTreeSet,
    net::IpAddr,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering},
    },
    time::Instant,
};

use base64::prelude::{BASE64_STANDARD, Engine};
use stateful_rig::Inside;
use windvane::{Credentials, prelude::*, serde_json::Value};
use windvane_stateful::{
    agent::{Caller, within},
    certificates::Identity,
};
use windvane_test::json;

#[derive(Clone)]
pub struct Gateway {
    identity: Identity,
    host: String,
}

impl Gateway {
    pub fn new(binding: Secret) -> Self {
        let identity = Identity::from_secret(&binding, "").unwrap();
        Self { identity, host: Credentials::from(binding).text("host").unwrap().to_owned() }
    }

    /// On a new connection, from inside the lab's network.
    pub async fn call(&self, path: &str, request: Value) -> Result<Value> {
        self.call_with(&self.connect(), path, request, Duration::from_secs(10)).await
    }

    /// Overwrites one key with 1 MB and compacts its history, up to `count` times. Returns how many writes were
    /// acknowledged before etcd refused them for 30 seconds.
    pub async fn overwrite_large_key(&self, count: usize) -> usize {
        let limit = Duration::from_secs(10);
        let request = put("large", &"x".repeat(1_000_000)).to_string();
        let mut caller = self.connect();
        let mut last_success = Instant::now();
        let mut written = 0;
        while written < count && last_success.elapsed() < 3 * limit {
            let Ok(answer) = within(limit, caller.post::<Value>(2379, "/v3/kv/put", request.clone())).await
            else {
                tokio::time::sleep(Duration::from_millis(200)).await;
                caller = self.connect();
                continue;
            };
            written += 1;
            last_success = Instant::now();
            if written % 10 == 0 {
                let compaction = json!({"revision": answer["header"]["revision"], "physical": true});
                let _ = self.call_with(&caller, "kv/compaction", compaction, limit).await;
            }
        }
        written
    }

    pub fn connect_to(&self, address: IpAddr) -> Caller {
        Caller::new(&self.identity, &self.host, Some(address)).unwrap()
    }

    fn connect(&self) -> Caller {
        Caller::new(&self.identity, &self.host, None).unwrap()
    }

    async fn call_with(&self, caller: &Caller, path: &str, request: Value, limit: Duration) -> Result<Value> {
        tokio::time::timeout(limit, caller.post(2379, &format!("/v3/{path}"), request.to_string())).await?
    }
}

pub fn encode(text: &str) -> String {
    BASE64_STANDARD.encode(text)
}

pub fn put(key: &str, value: &str) -> Value {
    json!({"key": encode(key), "value": encode(value)})
}

/// Writes new keys through the Service, one after another, and remembers which were acknowledged.
#[derive(Default)]
pub struct Writer {
    acknowledged: Mutex<BTreeSet<String>>,
    longest_gap: Mutex<Duration>,
    is_stopped: AtomicBool,
}

impl Writer {
    pub fn start(inside: &Inside, gateway: Gateway) -> Arc<Self> {
        let writer = Arc::new(Self::default());
        let this = writer.clone();
        inside.spawn(async move {
            let (mut caller, mut last) = (gateway.connect(), Instant::now());
            for key in
                (0..).map(|n| format!("w/{n:06}")).take_while(|_| !this.is_stopped.load(Ordering::Relaxed))
            {
                if gateway.call_with(&caller, "kv/put", put(&key, &key), Duration::from_secs(1)).await.is_ok()
                {
                    this.acknowledged.lock().unwrap().insert(key);
                    let mut longest = this.longest_gap.lock().unwrap();
                    (*longest, last) = (last.elapsed().max(*longest), Instant::now());
                } else {
                    caller = gateway.connect();
                }
                tokio::time::sleep(Duration::from_millis(50)).await;
            }
        });
        writer
    }

    pub fn acknowledged(&self) -> BTreeSet<String> {
        self.acknowledged.lock().unwrap().clone()
    }

    /// Since this was last asked.
    pub fn longest_gap(&self) -> Duration {
        std::mem::take(&mut self.longest_gap.lock().unwrap())
    }

    pub fn stop(&self) {
        self.is_stopped.store(true, Ordering::Relaxed);
    }
}
