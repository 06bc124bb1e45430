//! PostgreSQL. The agent is `postgres`, on the socket.

mod survey;

use std::{fs, io::BufReader, net::Ipv4Addr, os::unix::fs::FileExt, path::Path};

use async_trait::async_trait;
use postgres_protocol::{escape::escape_identifier, password::scram_sha_256};
use rustix::process::Signal;
use survey::Survey;
use tokio::{net::TcpStream, process::Command};
use tokio_postgres::{Client, NoTls};
use windvane::{Error, Result};

use super::{CERTIFICATE, Engine, Facts, KEY, Login, Public, RUN, Stream, begins};
use crate::{
    program::{command, output, run},
    protocol::DATA,
};

const SUPERUSER: &str = "postgres";
const ACCESS: &str = "\
local all all trust
host all all 127.0.0.1/32 scram-sha-256
host all all ::1/128 scram-sha-256
hostssl all all all scram-sha-256
";

pub struct Postgresql;

#[async_trait]
impl Engine for Postgresql {
    fn facts(&self) -> &'static Facts {
        &Facts {
            type_: "postgresql",
            server: "postgres",
            default_version: "18",
            default_admin: SUPERUSER,
            port: 5432,
            plain_port: 5433,
            stop: Signal::INT,
            reserved: &[
                "config_file",
                "data_directory",
                "hba_file",
                "listen_addresses",
                "port",
                "ssl",
                "ssl_cert_file",
                "ssl_key_file",
                "unix_socket_*",
            ],
        }
    }

    /// With its Debian release, on which the order of text depends.
    fn image(&self, version: &str) -> String {
        format!("postgres:{version}-trixie")
    }

    fn url(&self, authority: &str, database: &str, is_tls: bool) -> String {
        let mode = if is_tls { "require" } else { "disable" };
        format!("postgresql://{authority}/{database}?sslmode={mode}")
    }

    /// Text is ordered as `LANG` says: in the official image, as in en_US.
    async fn initialize(&self) -> Result<()> {
        let options =
            ["--pgdata", DATA, "--username", SUPERUSER, "--encoding=UTF8", "--auth=reject", "--no-sync"];
        run(command("initdb").args(options)).await
    }

    fn server(&self, public: Option<&Public>) -> Result<Command> {
        // A snapshot has that of the server that was running, whose number may be somebody's here.
        let _ = fs::remove_file(format!("{DATA}/postmaster.pid"));
        if public.is_none() {
            // A copy's replication slots would keep a build from starting, and hold every later copy's WAL.
            let slots = format!("{DATA}/pg_replslot");
            crate::files::remove(&slots).and_then(|()| fs::create_dir(slots))?;
        }
        let access = format!("{RUN}/pg_hba.conf");
        fs::write(&access, ACCESS)?;
        // On a copy-on-write file system, reusing or zeroing a file saves nothing.
        let mut settings = vec![("wal_recycle", "off"), ("wal_init_zero", "off")];
        match public {
            None => settings.extend([
                ("listen_addresses", ""),
                ("ssl", "off"),
                ("fsync", "off"),
                ("full_page_writes", "off"),
                ("wal_level", "minimal"),
                ("max_wal_senders", "0"),
                ("max_logical_replication_workers", "0"),
                ("archive_mode", "off"),
                ("autovacuum", "off"),
                ("min_wal_size", "32MB"),
                ("max_locks_per_transaction", "1024"),
            ]),
            Some(public) => {
                // Or recovery would open and sync each file, however little has changed.
                settings.push(("recovery_init_sync_method", "syncfs"));
                settings.extend(public.settings.iter().map(|(name, value)| (&**name, &**value)));
                settings.extend([("listen_addresses", "*"), ("ssl", "on")]);
                settings.extend([("ssl_cert_file", CERTIFICATE), ("ssl_key_file", KEY)]);
            }
        }
        settings.extend([("hba_file", &*access), ("unix_socket_directories", RUN), ("port", "5432")]);
        let mut server = command("postgres");
        server.args(["-D", DATA]).args(settings.iter().map(|(name, value)| format!("--{name}={value}")));
        Ok(server)
    }

    async fn answers(&self) -> bool {
        // A refusal is an answer too, and the next step will say what it is.
        let is_starting = |error: &tokio_postgres::Error| {
            error.code().is_none_or(|code| *code == tokio_postgres::error::SqlState::CANNOT_CONNECT_NOW)
        };
        !connect().await.as_ref().is_err_and(is_starting)
    }

    /// Its Unix socket asks for no password.
    async fn connect(&self, _: &Login) -> Result<Box<dyn Stream>> {
        let stream = TcpStream::connect((Ipv4Addr::LOCALHOST, self.facts().port)).await?;
        stream.set_nodelay(true)?;
        Ok(Box::new(stream))
    }

    async fn admit(&self, login: &Login) -> Result<()> {
        let (session, name) = (connect().await?, escape_identifier(&login.name));
        let verb = if has_role(&session, &login.name).await? { "alter" } else { "create" };
        let secret = scram_sha_256(login.password.as_bytes());
        let options =
            format!("superuser login connection limit -1 valid until 'infinity' password '{secret}'");
        Ok(session.batch_execute(&format!("{verb} role {name} {options}")).await?)
    }

    /// It also leaves little to recover when the save is loaded. But recovery empties unlogged tables.
    async fn flush(&self) -> Result<bool> {
        connect().await?.batch_execute("checkpoint").await?;
        let mut files = walkdir::WalkDir::new(DATA).into_iter().flatten();
        Ok(!files.any(|file| file.file_name().as_encoded_bytes().ends_with(b"_init")))
    }

    async fn create_database(&self, name: &str) -> Result<()> {
        let session = connect().await?;
        if session.query_opt("select from pg_database where datname = $1", &[&name]).await?.is_none() {
            session.batch_execute(&format!("create database {}", escape_identifier(name))).await?;
        }
        Ok(())
    }

    async fn load(&self, file: &Path, database: &str) -> Result<()> {
        let is_archive = begins(file, b"PGDMP")? || begins(file, b"toc.dat\0")?;
        let survey = match is_archive {
            true => {
                let schema =
                    output(command("pg_restore").args(["--schema-only", "--file=-"]).arg(file)).await?;
                Survey::of(schema.as_bytes())?
            }
            false => Survey::of(BufReader::new(fs::File::open(file)?))?,
        };
        let session = connect().await?;
        for role in &survey.roles {
            if !has_role(&session, role).await? {
                session.batch_execute(&format!("create role {}", escape_identifier(role))).await?;
            }
        }
        if is_archive {
            let options = ["--exit-on-error", "--no-subscriptions", "--no-tablespaces", "--dbname", database];
            return run(client("pg_restore").args(options).arg(file)).await;
        }
        for (offset, length) in survey.blanks {
            fs::OpenOptions::new().write(true).open(file)?.write_all_at(&vec![b' '; length], offset)?;
        }
        let is_own = survey.databases.contains(database);
        if is_own {
            session.batch_execute(&format!("drop database {}", escape_identifier(database))).await?;
        }
        drop(session);
        let (folder, name) = (file.parent().unwrap_or(file), file.file_name().unwrap_or_default());
        let mut psql = client("psql");
        psql.args(["--no-psqlrc", "--quiet", "--set=ON_ERROR_STOP=1", "--dbname"]);
        run(psql.arg(if is_own { "postgres" } else { database }).current_dir(folder).arg("--file").arg(name))
            .await
    }

    async fn export(&self, file: &Path, _: &str) -> Result<()> {
        in_each_database(&[CUT_TIES]).await?;
        run(client("pg_dumpall").args(["--no-role-passwords", "--no-sync", "--file"]).arg(file)).await
    }

    /// Or the first reader in each copy would write to every page, and so would autovacuum.
    async fn seal(&self) -> Result<()> {
        let session = connect().await?;
        for role in
            session.query("select rolname::text from pg_authid where rolpassword is not null", &[]).await?
        {
            session
                .batch_execute(&format!("alter role {} password null", escape_identifier(role.get(0))))
                .await?;
        }
        // The second pass is for what the first has written to the statistics.
        in_each_database(&[CUT_TIES, "vacuum (freeze, analyze)", "vacuum (freeze)"]).await
    }
}

/// Subscriptions and user mappings have other servers' passwords in them.
const CUT_TIES: &str = "do $$ declare it record; begin
    for it in select subname from pg_subscription join pg_database db on db.oid = subdbid
        where datname = current_database()
    loop execute format('alter subscription %1$I disable; alter subscription %1$I set (slot_name = none);
        drop subscription %1$I', it.subname); end loop;
    for it in select usename, srvname, option_name from pg_user_mappings, pg_options_to_table(umoptions)
        where option_name ilike '%password'
    loop execute format('alter user mapping for %I server %I options (drop %I)', it.usename, it.srvname, it.option_name);
    end loop; end $$";

async fn in_each_database(statements: &[&str]) -> Result<()> {
    for database in
        connect().await?.query("select datname::text from pg_database where datallowconn", &[]).await?
    {
        let mut psql = client("psql");
        psql.args(["--no-psqlrc", "--set=ON_ERROR_STOP=1"])
            .args(statements.iter().map(|sql| format!("--command={sql}")));
        run(psql.env("PGDATABASE", database.get::<_, &str>(0))).await?;
    }
    Ok(())
}

/// Dumps the database that a mounted binding leads to.
pub async fn dump_live(binding: &Path, database: Option<&str>, file: &Path) -> Result<()> {
    let value = |key: &str| {
        Some(fs::read_to_string(binding.join(key)).ok()?.trim_end_matches(['\r', '\n']).to_owned())
    };
    let required =
        |key: &str| value(key).ok_or_else(|| Error::invalid(format_args!("the binding Secret has no {key}")));
    let authority = Some(binding.join("ca.crt")).filter(|file| file.exists());
    let mode =
        value("sslmode").unwrap_or_else(|| if authority.is_some() { "verify-full" } else { "prefer" }.into());
    let mut dump = command("pg_dump");
    dump.args([
        "--format=custom",
        "--compress=1",
        "--no-password",
        "--no-subscriptions",
        "--no-sync",
        "--file",
    ])
    .arg(file);
    dump.envs([
        ("PGHOST", required("host")?),
        ("PGUSER", required("username")?),
        ("PGPASSWORD", required("password")?),
        ("PGDATABASE", database.map_or_else(|| required("database"), |name| Ok(name.into()))?),
        ("PGPORT", value("port").unwrap_or_else(|| "5432".into())),
        ("PGSSLMODE", mode),
        ("PGCONNECT_TIMEOUT", "20".into()),
    ]);
    run(dump.envs(authority.map(|file| ("PGSSLROOTCERT", file)))).await
}

/// Whatever the data's own settings say.
const OPTIONS: &str = "-c default_transaction_read_only=off -c statement_timeout=0";

fn client(program: &str) -> Command {
    let mut client = command(program);
    client.envs([
        ("PGHOST", RUN),
        ("PGUSER", SUPERUSER),
        ("PGOPTIONS", OPTIONS),
        ("PGCLIENTENCODING", "UTF8"),
    ]);
    client
}

async fn connect() -> Result<Client, tokio_postgres::Error> {
    let mut config = tokio_postgres::Config::new();
    let (client, connection) = config.host_path(RUN).user(SUPERUSER).options(OPTIONS).connect(NoTls).await?;
    tokio::spawn(connection);
    Ok(client)
}

async fn has_role(session: &Client, name: &str) -> Result<bool> {
    Ok(session.query_opt("select from pg_roles where rolname = $1", &[&name]).await?.is_some())
}
