//! MongoDB. In a copy the agent is `__system`, as another member would be, so it needs no user.

mod wire;

use std::{fs, io::Write, os::unix::fs::OpenOptionsExt, path::Path, sync::Arc};

use async_trait::async_trait;
use bson::doc;
use rustix::process::Signal;
use rustls::pki_types::ServerName;
use tokio::{net::UnixStream, process::Command};
use tokio_rustls::TlsConnector;
use windvane::{Error, Result};
use windvane_stateful::certificates::Identity;
use wire::Session;

use super::{AGENT_PASSWORD, CERTIFICATE, Engine, Facts, Login, Public, RUN, Stream, begins};
use crate::{
    program::{command, run},
    protocol::{DATA, KEYS},
};

const SOCKET: &str = "/tmp/run/mongo.sock";
const SOCKET_URL: &str = "mongodb://%2Ftmp%2Frun%2Fmongo.sock";
const ARCHIVE: [u8; 4] = 0x8199_e26d_u32.to_le_bytes();

pub struct Mongodb;

#[async_trait]
impl Engine for Mongodb {
    fn facts(&self) -> &'static Facts {
        &Facts {
            type_: "mongodb",
            server: "mongod",
            default_version: "8.0",
            default_admin: "root",
            port: 27017,
            plain_port: 27018,
            stop: Signal::TERM,
            reserved: &[
                "auth",
                "bind_ip*",
                "config*",
                "dbpath",
                "fork",
                "keyfile",
                "noauth",
                "port",
                "repl*",
                "ssl*",
                "storageengine",
                "tls*",
                "transitiontoauth",
            ],
        }
    }

    fn image(&self, version: &str) -> String {
        format!("mongo:{version}")
    }

    fn url(&self, authority: &str, database: &str, is_tls: bool) -> String {
        format!("mongodb://{authority}/{database}?authSource=admin{}", if is_tls { "&tls=true" } else { "" })
    }

    /// The server does that itself.
    async fn initialize(&self) -> Result<()> {
        Ok(())
    }

    fn server(&self, public: Option<&Public>) -> Result<Command> {
        let mut server = command("mongod");
        server.args(["--dbpath", DATA, "--quiet", "--unixSocketPrefix", RUN]);
        // Each copy would write to its volume for ever.
        server.arg("--setParameter=diagnosticDataCollectionEnabled=false");
        let Some(public) = public else {
            server.args(["--bind_ip", SOCKET]);
            return Ok(server);
        };
        let (members, pair) = (format!("{RUN}/members.key"), format!("{RUN}/tls.pem"));
        fs::OpenOptions::new()
            .write(true)
            .create_new(true)
            .mode(0o600)
            .open(&members)?
            .write_all(AGENT_PASSWORD.as_bytes())?;
        fs::write(&pair, format!("{}{}", public.certificate, public.key))?;
        match Path::new("/proc/net/if_inet6").exists() {
            true => server.args(["--ipv6", &format!("--bind_ip=0.0.0.0,::,{SOCKET}")]),
            false => server.arg(format!("--bind_ip=0.0.0.0,{SOCKET}")),
        };
        server.args(["--keyFile", &members, "--setParameter=enableLocalhostAuthBypass=false"]);
        server.args(["--tlsMode=requireTLS", "--tlsCertificateKeyFile", &pair, "--tlsCAFile", CERTIFICATE]);
        server.arg("--tlsAllowConnectionsWithoutCertificates");
        // Each start makes two new files for the journal, of 100 MB by default, that no copy shares with another.
        let mut settings = public.settings.clone();
        settings.entry("wiredTigerEngineConfigString".into()).or_insert("log=(file_max=8MB)".into());
        server.args(settings.iter().map(|(name, value)| match name.strip_prefix("setParameter.") {
            Some(parameter) => format!("--setParameter={parameter}={value}"),
            None if value.is_empty() => format!("--{name}"),
            None => format!("--{name}={value}"),
        }));
        Ok(server)
    }

    async fn answers(&self) -> bool {
        async { session().await?.run("admin", doc! {"ping": 1}).await }.await.is_ok()
    }

    async fn connect(&self, _: &Login) -> Result<Box<dyn Stream>> {
        connect_with_tls().await
    }

    async fn admit(&self, Login { name, password }: &Login) -> Result<()> {
        let mut session = member().await?;
        let found = session.run("admin", doc! {"usersInfo": name}).await?;
        let verb = if found.get_array("users")?.is_empty() { "createUser" } else { "updateUser" };
        let order = doc! {verb: name, "pwd": password, "roles": ["root"], "mechanisms": ["SCRAM-SHA-256"]};
        session.run("admin", order).await.map(drop)
    }

    async fn flush(&self) -> Result<bool> {
        member().await?.run("admin", doc! {"fsync": 1}).await.and(Ok(true))
    }

    /// A database is there once something is in it.
    async fn create_database(&self, _: &str) -> Result<()> {
        Ok(())
    }

    async fn load(&self, file: &Path, database: &str) -> Result<()> {
        if begins(file, &ARCHIVE)? {
            let archive = format!("--archive={}", file.display());
            return run(command("mongorestore").args(["--uri", SOCKET_URL, "--stopOnError", &archive])).await;
        }
        let url = format!("{SOCKET_URL}/{database}");
        run(command("mongosh").args([&url, "--quiet", "--norc", "--file"]).arg(file)).await
    }

    /// A change to a collection that is not there succeeds, so a mask in the wrong database would go unnoticed.
    async fn export(&self, file: &Path, database: &str) -> Result<()> {
        let listed = session().await?.run("admin", doc! {"listDatabases": 1}).await?;
        let names =
            listed.get_array("databases")?.iter().filter_map(|it| it.as_document()?.get_str("name").ok());
        let names = Vec::from_iter(names.filter(|name| !["admin", "config", "local"].contains(name)));
        if !names.is_empty() && !names.contains(&database) {
            return Err(Error::invalid(format_args!(
                "the mask has run in {database}, and the data is in {}: give that as `database`",
                names.join(", ")
            )));
        }
        run(command("mongodump").args(["--uri", SOCKET_URL, &format!("--archive={}", file.display())])).await
    }

    /// A user cannot be without a password.
    async fn seal(&self) -> Result<()> {
        let order = doc! {"delete": "system.users", "deletes": [{"q": {}, "limit": 0}]};
        session().await?.run("admin", order).await.map(drop)
    }
}

async fn connect_with_tls() -> Result<Box<dyn Stream>> {
    let tls = TlsConnector::from(Arc::new(Identity::from_folder(KEYS, "")?.anonymous_client()?));
    let socket = UnixStream::connect(SOCKET).await?;
    Ok(Box::new(tls.connect(ServerName::try_from("localhost")?, socket).await?))
}

/// A public server has a certificate, and requires TLS on its Unix socket too.
async fn session() -> Result<Session> {
    if Path::new(CERTIFICATE).try_exists()? {
        return Ok(Session::new(connect_with_tls().await?));
    }
    Ok(Session::new(Box::new(UnixStream::connect(SOCKET).await?)))
}

async fn member() -> Result<Session> {
    let mut session = session().await?;
    session.log_in("local", "__system", &AGENT_PASSWORD).await?;
    Ok(session)
}
