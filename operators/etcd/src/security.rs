//! A cluster's certificates, and the Secrets that hold them.
//!
//! Clients and peers have an authority each, so that a client cannot speak raft or order an agent.

use windvane::prelude::*;
use windvane_stateful::certificates::{Authority, Identity, Subject};

use crate::{
    agent::protocol::{CLIENT_PORT, PEER},
    cluster::Cx,
    objects::Objects,
};

const CLIENTS: Authority = Authority::new("etcd clients");
const PEERS: Authority = Authority { name: "etcd peers", keys: ["peer-ca.crt", "peer-ca.key"] };
/// If a user turns on etcd's own authentication, this is its administrator.
const ADMIN: &str = "root";

/// What the operator connects with.
pub struct Identities {
    pub client: Identity,
    pub peer: Identity,
}

/// `endpoints` are the members' own addresses, for the binding.
pub async fn provide(
    cx: &Cx,
    objects: &Objects<'_>,
    has_data: bool,
    endpoints: Vec<String>,
) -> Result<Identities> {
    let (now, cluster, flags) = (cx.now(), objects.cluster, objects.flags);
    let credentials = (cx.credentials(objects.name("ca")))
        .generate(CLIENTS.keys, || CLIENTS.generate(now))
        .generate(PEERS.keys, || PEERS.generate(now))
        .retained_if(cluster.spec.storage.is_retained())
        .in_use(has_data)
        .await?;

    let members = flags.member_hosts(&windvane_stateful::members::domain(cluster), cluster);
    let all = [&members[..], &flags.hosts(&objects.name(""), cluster), &["localhost".into()]].concat();
    let (tls, subject) = (&objects.name("tls"), |name, hosts| Subject { name, group: None, hosts });
    let server = CLIENTS.keep(cx, &credentials, tls, "", &subject("server", &all)).await?;
    let peer = PEERS.keep(cx, &credentials, tls, PEER, &subject("peer", &members)).await?;
    cx.apply(build::secret(tls, server.entries("").chain(peer.entries(PEER)))).await?;

    let (name, host) = (objects.name("binding"), objects.host());
    let client = CLIENTS.keep(cx, &credentials, &name, "", &subject(ADMIN, &[])).await?;
    let facts = [
        ("uri", format!("https://{host}:{CLIENT_PORT}")),
        ("host", host),
        ("port", CLIENT_PORT.to_string()),
        ("username", ADMIN.to_owned()),
        ("endpoints", endpoints.join(",")),
    ];
    let entries = client.entries("").chain(facts.map(|(key, value)| (key.to_owned(), value)));
    let binding = etcd_api::Binding::provide(cx, name, "etcd", entries).await?;
    cx.status(|status| status.binding = Some(binding));
    Ok(Identities { client, peer })
}
