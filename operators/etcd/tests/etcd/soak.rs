//! The soak.

use std::{net::IpAddr, sync::Arc};

use base64::prelude::{BASE64_STANDARD, Engine};
use etcd_api::EtcdCluster;
use soak::{Connector, Database, Session};
use windvane::{
    futures::{FutureExt, future::BoxFuture},
    prelude::*,
    serde_json::Value,
};
use windvane_stateful::agent::Caller;
use windvane_test::json;

use crate::{
    client::{Gateway, encode, put},
    rig::Rig,
};

/// An answer may have 4 MiB at most.
const KEYS_AT_ONCE: usize = 10_000;

struct Connection(Caller);

impl Connector for Gateway {
    fn connect(&self, address: IpAddr) -> BoxFuture<'_, Result<Box<dyn Session>>> {
        async move { Ok(Box::new(Connection(self.connect_to(address))) as Box<dyn Session>) }.boxed()
    }
}

impl Session for Connection {
    /// A leader is named by its cluster and its term.
    fn write<'a>(&'a mut self, key: &'a str) -> BoxFuture<'a, Result<String>> {
        async move {
            let answer: Value = self.0.post(2379, "/v3/kv/put", put(key, "").to_string()).await?;
            Ok(format!("{}/{}", answer["header"]["cluster_id"], answer["header"]["raft_term"]))
        }
        .boxed()
    }
}

async fn read_keys(gateway: Gateway) -> Result<Vec<String>> {
    let mut keys = Vec::<String>::new();
    loop {
        let from = keys.last().map_or("k".to_owned(), |last| format!("{last}\0"));
        let range =
            json!({"key": encode(&from), "range_end": encode("l"), "keys_only": true, "limit": KEYS_AT_ONCE});
        let answer = gateway.call("kv/range", range).await?;
        for pair in answer["kvs"].as_array().into_iter().flatten() {
            keys.push(String::from_utf8(BASE64_STANDARD.decode(pair["key"].as_str().unwrap())?)?);
        }
        if answer["more"] != true {
            return Ok(keys);
        }
    }
}

#[tokio::test]
#[ignore = "scripts/soak runs it"]
async fn with_three_members_or_five() {
    let Some(mut rig) = Rig::new().await else { return };
    rig.create("store", json!({})).await;
    rig.until::<EtcdCluster>("store", |cluster| cluster.is_ready()).await;
    let gateway = rig.gateway("store").await;
    let database = Database {
        name: "store",
        service: "store".into(),
        process: "etcd",
        loss_window: None,
        scales: vec![json!({"replicas": 3}), json!({"replicas": 5})],
        bad_specs: vec![
            (json!({"settings": {"heartbeat-interval": "soon"}}), json!({"settings": null})),
            (json!({"resources": {"limits": {"memory": "8Mi"}}}), json!({"resources": null})),
            (json!({"image": "lab.local/missing:1"}), json!({"image": null})),
        ],
        connector: Arc::new(gateway.clone()),
    };
    let (lab, operator, inside) = rig.parts();
    let keys = async || inside.spawn(read_keys(gateway.clone())).await?.map(FromIterator::from_iter);
    soak::run::<EtcdCluster>(lab, operator, &database, keys).await;
}
