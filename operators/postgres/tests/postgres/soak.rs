//! The soak, with synchronous commits and without.

use std::{net::IpAddr, sync::Arc};

use postgres_api::{PostgresArchive, Postgresql};
use soak::{Connector, Database, Session};
use tokio_postgres::Client;
use windvane::{
    futures::{FutureExt, future::BoxFuture},
    prelude::*,
    serde_json::Value,
};
use windvane_test::json;

use crate::{
    client::{Door, query},
    rig::Rig,
};

/// Without synchronous commits, a replica that is silent falls behind by up to `maximum_lag_on_failover`. That is in bytes,
/// and these clients need longer than a round to write as many.
const ASYNCHRONOUS_LOSS_WINDOW: Duration = Duration::from_secs(180);

struct Connection(Client);

impl Connector for Door {
    fn connect(&self, address: IpAddr) -> BoxFuture<'_, Result<Box<dyn Session>>> {
        async move { Ok(Box::new(Connection(self.connect_to(address).await?)) as Box<dyn Session>) }.boxed()
    }
}

impl Session for Connection {
    /// A primary is named by its timeline.
    fn write<'a>(&'a mut self, key: &'a str) -> BoxFuture<'a, Result<String>> {
        let insert = format!(
            "insert into soak values ('{key}') returning left(pg_walfile_name(pg_current_wal_lsn()), 8)"
        );
        async move { Ok(query(&self.0, &insert).await?.concat()) }.boxed()
    }
}

async fn run(spec: Value, loss_window: Option<Duration>) {
    let Some(mut rig) = Rig::new().await else { return };
    let archive = json!({"metadata": {"name": "shop"}, "spec": {"to": rig.s3().await}});
    rig.try_apply::<PostgresArchive>(&archive).await.unwrap();
    rig.create("shop", spec).await;
    rig.whole("shop").await;
    rig.sql("shop", "create table soak (key text primary key)").await;
    let parameter = |name: &str, value: Value| json!({"postgresql": {"parameters": {name: value}}});
    let database = Database {
        name: "shop",
        service: "shop".into(),
        process: "postgres",
        loss_window,
        scales: vec![json!({"numberOfInstances": 2}), json!({"numberOfInstances": 3})],
        bad_specs: vec![
            (parameter("work_mme", json!("32MB")), parameter("work_mme", Value::Null)),
            (parameter("huge_pages", json!("on")), parameter("huge_pages", Value::Null)),
            (
                json!({"patroni": {"pg_hba": ["hostssl all all all nonsense"]}}),
                json!({"patroni": {"pg_hba": null}}),
            ),
            (json!({"resources": {"limits": {"memory": "8Mi"}}}), json!({"resources": null})),
            (json!({"dockerImage": "lab.local/missing:1"}), json!({"dockerImage": null})),
        ],
        connector: Arc::new(rig.door("shop").await),
    };
    let door = rig.door("shop").await;
    let (lab, operator, inside) = rig.parts();
    let read_keys = async || {
        let door = door.clone();
        let read = async move { query(&door.connect().await?, "select key from soak").await };
        inside.spawn(read).await?.map(FromIterator::from_iter)
    };
    soak::run::<Postgresql>(lab, operator, &database, read_keys).await;
}

#[tokio::test]
#[ignore = "scripts/soak runs it"]
async fn with_synchronous_commits() {
    run(json!({}), None).await;
}

#[tokio::test]
#[ignore = "scripts/soak runs it"]
async fn without_synchronous_commits() {
    run(json!({"patroni": {"synchronous_mode": false}}), Some(ASYNCHRONOUS_LOSS_WINDOW)).await;
}
