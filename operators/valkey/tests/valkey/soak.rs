//! The soak, with too few shards to hold an election and with enough.

use std::{
    iter,
    net::{IpAddr, SocketAddr},
    sync::Arc,
};

use redis::{
    AsyncConnectionConfig, Client, RedisFuture, TlsCertificates, aio::MultiplexedConnection, cmd,
    io::AsyncDNSResolver,
};
use soak::{Connector, Database, Session};
use tokio::net::lookup_host;
use valkey_operator::api::ValkeyCluster;
use windvane::{
    Credentials,
    futures::{FutureExt, future::BoxFuture},
    prelude::*,
};
use windvane_test::json;

use crate::{client::connect, rig::Rig};

/// The bound in the manual.
const LOSS_WINDOW: Duration = Duration::from_secs(30);
/// The set that holds all keys. Its slot, 15495, belongs to the highest shard, so scaling moves it.
const SET: &str = "a";

/// Connects to one member, and follows a redirection as a cluster client does.
#[derive(Clone)]
struct Login(Credentials);

struct Connection {
    login: Login,
    member: MultiplexedConnection,
}

impl Login {
    async fn connect_to(&self, address: IpAddr) -> Result<MultiplexedConnection> {
        let trust = TlsCertificates { client_tls: None, root_cert: Some(self.0.bytes("ca.crt")?.into()) };
        let config = AsyncConnectionConfig::new().set_response_timeout(None).set_dns_resolver(Fixed(address));
        let client = Client::build_with_tls(self.0.text("uri")?, trust)?;
        Ok(client.get_multiplexed_async_connection_with_config(&config).await?)
    }
}

/// Resolves the Service's name, which the certificate has, to a chosen address.
struct Fixed(IpAddr);

impl AsyncDNSResolver for Fixed {
    fn resolve<'a, 'b: 'a>(
        &'a self,
        _: &'b str,
        port: u16,
    ) -> RedisFuture<'a, Box<dyn Iterator<Item = SocketAddr> + Send + 'a>> {
        async move { Ok(Box::new(iter::once(SocketAddr::new(self.0, port))) as Box<_>) }.boxed()
    }
}

impl Connector for Login {
    fn connect(&self, address: IpAddr) -> BoxFuture<'_, Result<Box<dyn Session>>> {
        async move {
            let member = self.connect_to(address).await?;
            Ok(Box::new(Connection { login: self.clone(), member }) as Box<dyn Session>)
        }
        .boxed()
    }
}

impl Connection {
    /// A primary is named by its replication id and its config epoch. The epoch tells two spells as the slot's owner apart.
    async fn add(&mut self, key: &str) -> redis::RedisResult<String> {
        let mut transaction = redis::pipe();
        transaction.atomic().sadd(SET, key).cmd("INFO").arg("replication").cmd("CLUSTER").arg("INFO");
        let (_, replication, cluster): (u8, redis::InfoDict, redis::InfoDict) =
            transaction.query_async(&mut self.member).await?;
        let id: String = replication.get("master_replid").unwrap();
        Ok(format!("{id:.8}/{}", cluster.get::<u64>("cluster_my_epoch").unwrap()))
    }
}

impl Session for Connection {
    fn write<'a>(&'a mut self, key: &'a str) -> BoxFuture<'a, Result<String>> {
        async move {
            if let Ok(primary) = self.add(key).await {
                return Ok(primary);
            }
            let refusal = cmd("SCARD").arg(SET).exec_async(&mut self.member).await.err();
            let owner = refusal.as_ref().and_then(|refusal| refusal.redirect_node());
            let (host, _) = owner.ok_or_else(|| Error::failed("the write has failed"))?;
            let address = lookup_host(host).await?.next().unwrap();
            self.member = self.login.connect_to(address.ip()).await?;
            Ok(self.add(key).await?)
        }
        .boxed()
    }
}

async fn run(shards: u8) {
    let Some(mut rig) = Rig::new().await else { return };
    rig.create(json!({"shards": shards, "storage": {"size": "300Mi"}})).await;
    let binding = rig.exists::<Secret>("cache-binding").await;
    let database = Database {
        name: "cache",
        service: "cache".into(),
        process: "valkey-server",
        loss_window: Some(LOSS_WINDOW),
        scales: vec![
            json!({"shards": shards, "replicasPerShard": 1}),
            json!({"shards": shards + 1, "replicasPerShard": 1}),
            json!({"shards": shards, "replicasPerShard": 2}),
        ],
        bad_specs: vec![
            (json!({"settings": {"hz": "often"}}), json!({"settings": null})),
            (json!({"resources": {"limits": {"memory": "8Mi"}}}), json!({"resources": null})),
            (json!({"image": "lab.local/missing:1"}), json!({"image": null})),
        ],
        connector: Arc::new(Login(binding.clone().into())),
    };
    let (lab, operator, inside) = rig.parts();
    let read_keys = async || {
        let binding = binding.clone();
        let read =
            async move { Ok(cmd("SMEMBERS").arg(SET).query_async(&mut connect(&binding).await?).await?) };
        inside.spawn(read).await?
    };
    soak::run::<ValkeyCluster>(lab, operator, &database, read_keys).await;
}

#[tokio::test]
#[ignore = "scripts/soak runs it"]
async fn with_one_shard_or_two() {
    run(1).await;
}

#[tokio::test]
#[ignore = "scripts/soak runs it"]
async fn with_three_shards_or_four() {
    run(3).await;
}
