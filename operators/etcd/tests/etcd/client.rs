//! An application: it knows only the binding Secret, and speaks to etcd's JSON gateway.

use std::{
    collections::BTreeSet,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering},
    },
    time::Instant,
};

use base64::prelude::{BASE64_STANDARD, Engine};
use stateful_rig::Inside;
use windvane::{Credentials, prelude::*, serde_json::Value};
use windvane_stateful::{agent::Caller, certificates::Identity};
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
