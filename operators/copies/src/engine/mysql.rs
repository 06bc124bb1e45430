//! MySQL. Logins are set by a file that the server runs before it takes any connection.

use std::{fs, path::Path};

use async_trait::async_trait;
use rustix::process::Signal;
use tokio::{io::AsyncReadExt, net::UnixStream, process::Command};
use windvane::Result;

use super::{AGENT, AGENT_PASSWORD, CERTIFICATE, Engine, Facts, KEY, Login, Public, RUN, Stream};
use crate::{
    program::{command, output, run},
    protocol::DATA,
};

const SOCKET: &str = "/tmp/run/mysql.sock";
/// What MySQL gives its own accounts that nobody may use.
const NO_PASSWORD: &str = "$A$005$THISISACOMBINATIONOFINVALIDSALTANDPASSWORDTHATMUSTNEVERBRBEUSED";
/// A dump has none of the accounts that its views and routines run as.
const MISSING_DEFINERS: &str = "
    select distinct concat('create user ', account, ' account lock; grant all on *.* to ', account, ';') from (
        select concat(quote(left(definer, char_length(definer) - char_length(substring_index(definer, '@', -1)) - 1)),
            '@', quote(substring_index(definer, '@', -1))) as account
        from (select definer from information_schema.views union select definer from information_schema.routines
            union select definer from information_schema.triggers union select definer from information_schema.events) as used
        where definer not in (select concat(user, '@', convert(host using utf8mb3)) from mysql.user)) as missing";

pub struct Mysql;

#[async_trait]
impl Engine for Mysql {
    fn facts(&self) -> &'static Facts {
        &Facts {
            type_: "mysql",
            server: "mysqld",
            default_version: "9.6",
            default_admin: "root",
            port: 3306,
            plain_port: 3307,
            stop: Signal::TERM,
            reserved: &[
                "bind_address",
                "daemonize",
                "datadir",
                "defaults_*",
                "grant_tables",
                "init_file",
                "initialize*",
                "innodb_data_*",
                "innodb_log_group_home_dir",
                "innodb_undo_directory",
                "lower_case_table_names",
                "networking",
                "port",
                "socket",
                "ssl_cert",
                "ssl_key",
            ],
        }
    }

    fn image(&self, version: &str) -> String {
        format!("mysql:{version}")
    }

    fn url(&self, authority: &str, database: &str, is_tls: bool) -> String {
        format!("mysql://{authority}/{database}{}", if is_tls { "?ssl-mode=REQUIRED" } else { "" })
    }

    async fn initialize(&self) -> Result<()> {
        run(mysqld().arg("--initialize-insecure")).await
    }

    fn server(&self, public: Option<&Public>) -> Result<Command> {
        let mut logins = account(AGENT, "localhost", &AGENT_PASSWORD);
        let mut server = mysqld();
        // Asynchronous and direct writes would go on while a save holds the server still.
        server.args([
            "--mysqlx=OFF",
            "--skip-name-resolve",
            "--innodb-use-native-aio=OFF",
            "--innodb-flush-method=fsync",
        ]);
        server
            .args(["--innodb-buffer-pool-dump-at-shutdown=OFF", "--innodb-buffer-pool-load-at-startup=OFF"]);
        match public {
            None => {
                server.args([
                    "--skip-networking",
                    "--skip-log-bin",
                    "--event-scheduler=OFF",
                    "--max-allowed-packet=1G",
                ]);
                server.args(["--innodb-flush-log-at-trx-commit=0", "--innodb-doublewrite=OFF"]);
            }
            Some(Public { login, settings, .. }) => {
                // A forwarded connection arrives on the Unix socket, where an account for `localhost` would win.
                for host in ["%", "localhost"] {
                    logins += &account(&login.name, host, &login.password);
                }
                server.arg("--require-secure-transport=ON");
                // Each start makes the redo log anew, of 100 MB by default, which no copy shares with another.
                // `loose` is for servers before 8.0.30.
                server
                    .args(["--skip-log-bin", "--loose-innodb-redo-log-capacity=8M"])
                    .args(settings.iter().map(|(name, value)| format!("--{name}={value}")));
                server.args([format!("--ssl-cert={CERTIFICATE}"), format!("--ssl-key={KEY}")]);
            }
        }
        let file = format!("{RUN}/logins.sql");
        fs::write(&file, format!("set names utf8mb4;\nset sql_mode = '';\n{logins}"))?;
        server.args([
            format!("--init-file={file}"),
            format!("--socket={SOCKET}"),
            format!("--pid-file={RUN}/pid"),
        ]);
        Ok(server)
    }

    /// It listens long before it greets.
    async fn answers(&self) -> bool {
        async { UnixStream::connect(SOCKET).await?.read_u8().await }.await.is_ok()
    }

    /// On its socket the server asks for an account's first password in clear text, which a client without TLS never
    /// sends. Later logins use a challenge, until the next `FLUSH PRIVILEGES`. So the admin logs in here first.
    async fn connect(&self, admin: &Login) -> Result<Box<dyn Stream>> {
        let mut login = client("mysql");
        login.args([&format!("--user={}", admin.name), "--execute=do 0"]).env("MYSQL_PWD", &admin.password);
        let _ = run(&mut login).await;
        Ok(Box::new(UnixStream::connect(SOCKET).await?))
    }

    async fn admit(&self, _: &Login) -> Result<()> {
        Ok(())
    }

    async fn flush(&self) -> Result<bool> {
        query("flush no_write_to_binlog engine logs").await.and(Ok(true))
    }

    async fn create_database(&self, name: &str) -> Result<()> {
        query(&format!("create database if not exists `{}`", name.replace('`', "``"))).await.map(drop)
    }

    async fn load(&self, file: &Path, database: &str) -> Result<()> {
        run(client("mysql").arg(format!("--database={database}")).stdin(fs::File::open(file)?)).await?;
        // A dump of all databases has replaced the accounts, from the next flush on.
        let own = account(AGENT, "localhost", &AGENT_PASSWORD);
        query(&format!("update mysql.servers set password = ''; flush privileges; {own}")).await?;
        query(&format!("{} do 0", query(MISSING_DEFINERS).await?)).await.map(drop)
    }

    async fn export(&self, file: &Path, _: &str) -> Result<()> {
        let mut dump = client("mysqldump");
        dump.args(["--all-databases", "--routines", "--events", "--hex-blob", "--set-gtid-purged=OFF"]);
        run(dump.arg(format!("--result-file={}", file.display()))).await
    }

    async fn seal(&self) -> Result<()> {
        query(&format!(
            "update mysql.user set plugin = 'caching_sha2_password', authentication_string = '{NO_PASSWORD}',
                user_attributes = json_remove(user_attributes, '$.additional_password', '$.multi_factor_authentication');
             update mysql.servers set password = ''; reset persist"
        ))
        .await
        .map(drop)
    }
}

fn mysqld() -> Command {
    let mut server = command("mysqld");
    server.args(["--no-defaults", &format!("--datadir={DATA}"), "--secure-file-priv=NULL"]);
    server
}

fn account(name: &str, host: &str, password: &str) -> String {
    let (account, password) =
        (format!("'{name}'@'{host}'"), password.replace('\\', r"\\").replace('\'', "''"));
    format!(
        "create user if not exists {account};\n\
         alter user {account} identified with caching_sha2_password by '{password}' password expire never account unlock;\n\
         grant all on *.* to {account} with grant option;\n"
    )
}

fn client(program: &str) -> Command {
    let mut client = command(program);
    client.args(["--no-defaults", "--default-character-set=utf8mb4", "--max-allowed-packet=1G"]);
    client.args([format!("--socket={SOCKET}"), format!("--user={AGENT}")]).env("MYSQL_PWD", &*AGENT_PASSWORD);
    client
}

async fn query(sql: &str) -> Result<String> {
    output(client("mysql").args(["--batch", "--raw", "--skip-column-names", "--execute", sql])).await
}
