//! A cluster's passwords and certificates, and the Secrets that hold them.

use std::sync::Arc;

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use rustls::ClientConfig;
use windvane::prelude::*;
use windvane_stateful::{
    binding::Binding,
    certificates::{Authority, Identity, Subject},
    volume::Storage,
};

use crate::{
    agent::config::{ADMIN_PASSWORD, PASSWORD, PORT},
    cluster::Cx,
    objects::Objects,
};

const AUTHORITY: Authority = Authority::new("Valkey");

/// What the operator connects with.
pub struct Login {
    pub identity: Identity,
    pub tls: Arc<ClientConfig>,
    pub password: String,
}

pub async fn provide(cx: &Cx, objects: &Objects<'_>, is_in_use: bool) -> Result<Login> {
    let (now, cluster, flags) = (cx.now(), objects.cluster, objects.flags);
    let credentials = (cx.credentials(objects.name("credentials")))
        .generate(AUTHORITY.keys, || AUTHORITY.generate(now))
        .password(PASSWORD)
        .password(ADMIN_PASSWORD)
        .retained_if(cluster.spec.storage.as_ref().is_some_and(Storage::is_retained))
        .in_use(is_in_use)
        .await?;
    let read = |key| {
        credentials
            .line(key)
            .map(str::to_owned)
            .map_err(|error| error.context(format_args!("Secret {}", objects.name("credentials"))))
    };
    let (password, admin_password) = (read(PASSWORD)?, read(ADMIN_PASSWORD)?);

    let members = flags.member_hosts(&windvane_stateful::members::domain(cluster), cluster);
    let hosts = [members, flags.hosts(&objects.name(""), cluster), vec!["localhost".into()]].concat();
    let subject = Subject { name: "member", group: None, hosts: &hosts };
    let identity = AUTHORITY.keep(cx, &credentials, objects.name("members"), "", &subject).await?;
    let passwords = [(PASSWORD.into(), password.clone()), (ADMIN_PASSWORD.into(), admin_password.clone())];
    cx.apply(build::secret(&objects.name("members"), identity.entries("").chain(passwords))).await?;

    let (host, escaped) = (objects.host(), utf8_percent_encode(&password, NON_ALPHANUMERIC));
    let facts = [
        ("uri", format!("rediss://default:{escaped}@{host}:{PORT}")),
        ("cluster.nodes", format!("{host}:{PORT}")),
        ("host", host),
        ("port", PORT.to_string()),
        ("username", "default".into()),
        ("password", password.clone()),
        ("ssl", "true".into()),
        ("ca.crt", identity.authority.clone()),
    ];
    let facts = facts.map(|(key, value)| (key.to_owned(), value));
    let binding = Binding::provide(cx, objects.name("binding"), "redis", facts).await?;
    cx.status(|status| status.binding = Some(binding));
    Ok(Login { tls: identity.client()?.into(), identity, password: admin_password })
}
