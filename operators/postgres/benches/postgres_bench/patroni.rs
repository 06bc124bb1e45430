//! Two Patronis and an etcd on loopback, with nothing set but where things are.

use std::{
    fs,
    net::TcpListener,
    os::unix::{fs::PermissionsExt, process::CommandExt},
    path::Path,
    process::{Child, Command, Stdio},
    time::{Duration, Instant},
};

use rustix::process::{Pid, Signal, kill_process};
use tokio::time::{sleep, timeout};
use tokio_postgres::NoTls;
use windvane::Result;
use windvane_lab::{Programs, Toolset};
use windvane_test::json;

use crate::client::query;

/// PostgreSQL refuses to run as root.
const NOBODY: u32 = 65534;

/// Dropping it is a power cut: Patroni gets no chance to give up its lock.
struct Server(Child, Option<std::path::PathBuf>);

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
        let Some(data) = &self.1 else { return };
        let id = fs::read_to_string(data.join("postmaster.pid"))
            .ok()
            .and_then(|text| text.lines().next()?.parse().ok());
        let is_ours = |id: &i32| fs::read_link(format!("/proc/{id}/cwd")).is_ok_and(|folder| folder == *data);
        let _ = id.filter(is_ours).and_then(Pid::from_raw).map(|id| kill_process(id, Signal::QUIT));
    }
}

/// The time from the loss of the leader until a client that knows both addresses commits again.
pub async fn failover(patroni: &Path) -> Duration {
    let folder = tempfile::tempdir().unwrap();
    fs::set_permissions(&folder, fs::Permissions::from_mode(0o777)).unwrap();
    let [client, peer, api_0, api_1, sql_0, sql_1] =
        [(); 6].map(|()| TcpListener::bind("127.0.0.1:0").unwrap()).map(|it| it.local_addr().unwrap().port());
    let (url, quiet) = (
        |port| format!("http://127.0.0.1:{port}"),
        |it: &mut Command| it.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap(),
    );
    let mut etcd = Programs::obtain(Toolset::Kubernetes).unwrap().command("etcd");
    etcd.current_dir(&folder).args([
        "--listen-client-urls",
        &url(client),
        "--advertise-client-urls",
        &url(client),
    ]);
    let _etcd = Server(quiet(etcd.args(["--listen-peer-urls", &url(peer)])), None);

    let start = |api: u16, sql: u16| {
        let (data, file) = (folder.path().join(sql.to_string()), folder.path().join(format!("{sql}.json")));
        let both = |port| json!({"listen": format!("127.0.0.1:{port}"), "connect_address": format!("127.0.0.1:{port}")});
        let mut config = json!({
            "scope": "bench", "name": sql.to_string(), "restapi": both(api), "postgresql": both(sql),
            "etcd3": {"host": format!("127.0.0.1:{client}")}, "bootstrap": {"dcs": {}},
        });
        let more = json!({
            "data_dir": data, "bin_dir": Programs::obtain(Toolset::Postgres).unwrap().folder(),
            "pgpass": data.with_extension("pgpass"), "parameters": {"unix_socket_directories": folder.path()},
            "pg_hba": ["host all,replication all 127.0.0.1/32 trust"],
            "authentication": {"superuser": {"username": "postgres"}, "replication": {"username": "copier", "password": "copier"}},
        });
        config["postgresql"].as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
        fs::write(&file, config.to_string()).unwrap();
        Server(
            quiet(
                Command::new(patroni)
                    .arg(file)
                    .current_dir(&folder)
                    .env("HOME", folder.path())
                    .uid(NOBODY)
                    .gid(NOBODY),
            ),
            Some(data),
        )
    };
    let until = async |sql: &str| {
        let conninfo = format!(
            "host=127.0.0.1,127.0.0.1 port={sql_0},{sql_1} user=postgres target_session_attrs=read-write"
        );
        let attempt = async || -> Result<Vec<String>> {
            let (client, connection) = tokio_postgres::connect(&conninfo, NoTls).await?;
            tokio::spawn(connection);
            query(&client, sql).await
        };
        let succeeds = async {
            while attempt().await.unwrap_or_default().is_empty() {
                sleep(Duration::from_millis(40)).await;
            }
        };
        timeout(Duration::from_secs(120), succeeds).await.expect("Patroni serves");
    };

    let leader = start(api_0, sql_0);
    until("create table acked (); select 1").await;
    let _replica = start(api_1, sql_1);
    until(
        "select 1 from pg_stat_replication where state = 'streaming' and application_name <> 'pg_basebackup'",
    )
    .await;
    // Anywhere in its loop of ten seconds.
    sleep(Duration::from_millis(fastrand::u64(..10_000))).await;
    drop(leader);
    let lost = Instant::now();
    sleep(Duration::from_millis(500)).await;
    until("insert into acked default values returning 1").await;
    lost.elapsed()
}
