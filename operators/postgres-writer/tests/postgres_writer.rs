//! postgres-writer against a real API server and a real PostgreSQL.

use std::{process::Stdio, time::Duration};

use postgres_writer::{PostgresWriter, PostgresWriterSpec, operator};
use tokio_postgres::{Client, NoTls};
use windvane::{Install, k8s_openapi::api::core::v1::Event};
use windvane_lab::{Postgres, Programs, Toolset};
use windvane_test::{Clock, PropagationPolicy, RunningOperator, Storm, TestCluster, json, storm::Settled};

const SAMPLE: &str = include_str!("../samples/postgres-writer.yaml");
const STUDENT: &str = "first-student";

type Row = (String, String, i32, String);

struct World {
    cluster: TestCluster,
    postgres: Postgres,
    clock: Clock,
}

impl World {
    async fn new() -> Self {
        let postgres =
            Postgres::start(Programs::obtain(Toolset::Postgres).expect("programs")).expect("a server");
        Self { cluster: TestCluster::new().await, postgres, clock: Clock::default() }
    }

    async fn run(&self, url: &str, flags: &[&str]) -> RunningOperator {
        self.cluster
            .run(operator)
            .clock(&self.clock)
            .flags(["--database-url", url])
            .flags(flags.iter().copied())
            .await
    }

    async fn start(&self) -> RunningOperator {
        self.run(&self.postgres.url(), &[]).await
    }

    async fn sql(&self) -> Client {
        let (client, connection) =
            tokio_postgres::connect(&self.postgres.url(), NoTls).await.expect("a connection");
        tokio::spawn(connection);
        client
    }

    async fn execute(&self, sql: &str) {
        self.sql().await.batch_execute(sql).await.expect(sql);
    }

    /// `table` is SQL.
    async fn rows(&self, table: &str) -> Vec<Row> {
        let rows = self
            .sql()
            .await
            .query(&format!("SELECT id, name, age, country FROM {table} ORDER BY id"), &[])
            .await;
        rows.expect(table).iter().map(|row| (row.get(0), row.get(1), row.get(2), row.get(3))).collect()
    }

    fn alex(&self, age: i32) -> Vec<Row> {
        vec![(format!("{}/{STUDENT}", self.cluster.namespace()), "alex".into(), age, "canada".into())]
    }

    async fn enrol(&self) {
        self.cluster.apply_yaml::<PostgresWriter>(SAMPLE).await;
        self.cluster.ready::<PostgresWriter>(STUDENT).await;
    }

    async fn edit(&self, spec: windvane::serde_json::Value) {
        self.cluster.patch::<PostgresWriter>(STUDENT, json!({"spec": spec})).await;
    }

    async fn remove_annotations(&self) {
        self.cluster.patch::<PostgresWriter>(STUDENT, json!({"metadata": {"annotations": null}})).await;
    }

    async fn failure(&self, name: &str, reason: &str) -> String {
        self.cluster.condition::<PostgresWriter>(name, "Reconciling", reason).await
    }
}

fn writer(name: &str, table: &str, text: &str) -> PostgresWriter {
    PostgresWriter::new(
        name,
        PostgresWriterSpec { table: table.into(), name: text.into(), age: 1, country: text.into() },
    )
}

#[tokio::test]
async fn a_row_follows_its_object_from_creation_to_deletion() {
    let world = World::new().await;
    let _operator = world.start().await;
    world.enrol().await;
    assert_eq!(world.rows("students").await, world.alex(23));

    world.edit(json!({"age": 24})).await;
    world.cluster.ready::<PostgresWriter>(STUDENT).await;
    assert_eq!(world.rows("students").await, world.alex(24));

    world.edit(json!({"table": "alumni"})).await;
    assert_eq!(world.cluster.ready::<PostgresWriter>(STUDENT).await.status.unwrap().tables, ["alumni"]);
    assert_eq!((world.rows("students").await, world.rows("alumni").await), (vec![], world.alex(24)));

    world.execute("INSERT INTO alumni VALUES ('not ours', 'kim', 30, 'peru')").await;
    world.cluster.delete::<PostgresWriter>(STUDENT).await;
    world.cluster.gone::<PostgresWriter>(STUDENT).await;
    assert_eq!(world.rows("alumni").await, [("not ours".into(), "kim".into(), 30, "peru".into())]);
    assert!(world.cluster.list::<Event>().await.is_empty());
}

#[tokio::test]
async fn a_row_changed_behind_its_back_is_restored_and_an_intact_one_is_not_written() {
    let world = World::new().await;
    let operator = world.start().await;
    world.enrol().await;
    let check = async || {
        let passes = operator.passes::<PostgresWriter>(STUDENT).len();
        world.clock.advance(Duration::from_secs(30));
        operator.has_passed::<PostgresWriter>(STUDENT, passes + 1).await;
    };
    let version = async || -> String {
        world
            .sql()
            .await
            .query_one("SELECT xmin::text || xmax::text FROM students", &[])
            .await
            .unwrap()
            .get(0)
    };
    operator.has_passed::<PostgresWriter>(STUDENT, 1).await;
    let before = version().await;
    check().await;
    assert_eq!(version().await, before);

    for vandalism in ["UPDATE students SET age = 99", "DELETE FROM students", "DROP TABLE students"] {
        world.execute(vandalism).await;
        check().await;
        assert_eq!(world.rows("students").await, world.alex(23), "{vandalism}");
    }
    world.cluster.event("RowRestored").await;
}

#[tokio::test]
async fn the_row_goes_although_the_operator_and_then_the_database_were_down() {
    let mut world = World::new().await;
    let mut operator = world.start().await;
    world.enrol().await;
    operator.kill();
    world.edit(json!({"table": "never_written"})).await;
    world.cluster.delete::<PostgresWriter>(STUDENT).await;
    world.postgres.kill();

    operator.restart();
    world.failure(STUDENT, "DatabaseUnreachable").await;
    world.postgres.resume().unwrap();
    assert!(!operator.log().contains(world.postgres.password()));
    world.cluster.gone::<PostgresWriter>(STUDENT).await;
    assert_eq!(world.rows("students").await, []);
}

#[tokio::test]
async fn a_move_that_was_cut_off_leaves_no_row_behind() {
    let world = World::new().await;
    let mut operator = world.start().await;
    world.enrol().await;

    // The move waits on this lock after its checkpoint. Then it commits, but cannot say so.
    let blocker = world.sql().await;
    blocker.batch_execute("BEGIN; LOCK students").await.unwrap();
    world.edit(json!({"table": "alumni"})).await;
    world
        .cluster
        .until::<PostgresWriter>(STUDENT, |writer| writer.status.as_ref().unwrap().tables.len() == 2)
        .await;
    let is_waiting = "SELECT FROM pg_locks WHERE NOT granted";
    world
        .cluster
        .eventually("the move", async || !world.sql().await.query(is_waiting, &[]).await.unwrap().is_empty())
        .await;
    operator.link().cut();
    blocker.batch_execute("COMMIT").await.unwrap();
    world.cluster.eventually("the row to move", async || !world.rows("alumni").await.is_empty()).await;
    operator.kill();

    world.edit(json!({"table": "staff"})).await;
    operator.restart();
    world.cluster.ready::<PostgresWriter>(STUDENT).await;
    for (table, rows) in [("students", vec![]), ("alumni", vec![]), ("staff", world.alex(23))] {
        assert_eq!(world.rows(table).await, rows, "{table}");
    }
}

#[tokio::test]
async fn any_text_stays_text_and_any_table_stays_in_the_schema() {
    let world = World::new().await;
    world.execute(r#"CREATE SCHEMA "My ""app"""; CREATE TABLE public.victims (id text PRIMARY KEY, name text, age int, country text)"#).await;
    world.execute(r#"CREATE VIEW "My ""app""".window AS SELECT * FROM public.victims; CREATE TABLE "My ""app""".other (id int)"#).await;
    let _operator = world.run(&world.postgres.url(), &["--schema", r#"My "app""#]).await;

    let text = "Robert'); DROP TABLE victims;-- \\ $1 \"é\" \n\t🦀";
    let longest = "é".repeat(31) + "x";
    let tables = [
        "public.victims",
        r#"x"; DROP TABLE public.victims; --"#,
        r#"public"."victims"#,
        "pg_class",
        "Select",
        &longest,
    ];
    for (at, table) in tables.into_iter().enumerate() {
        let name = format!("w{at}");
        world.cluster.apply(writer(&name, table, text)).await;
        world.cluster.ready::<PostgresWriter>(&name).await;
        let rows = world.rows(&format!(r#""My ""app"""."{}""#, table.replace('"', r#""""#))).await;
        assert_eq!(rows, [(format!("{}/{name}", world.cluster.namespace()), text.into(), 1, text.into())]);
    }
    for (table, problem) in
        [("window", "is not an ordinary table"), ("other", "lacks the column id text, the column name text")]
    {
        world.cluster.apply(writer(table, table, "x")).await;
        assert!(world.failure(table, "TableUnfit").await.contains(problem));
        world.cluster.delete::<PostgresWriter>(table).await;
        world.cluster.gone::<PostgresWriter>(table).await;
    }
    assert_eq!(world.rows("public.victims").await, []);

    for (table, text, field) in
        [("", "x", "spec.table"), (&"é".repeat(32), "x", "63 bytes"), ("t", "a\0b", "spec.name")]
    {
        let refusal =
            world.cluster.try_apply::<PostgresWriter>(&json!(writer("bad", table, text))).await.unwrap_err();
        assert!(refusal.contains(field), "{refusal}");
    }
}

#[tokio::test]
async fn many_objects_can_be_the_first_in_one_table() {
    let world = World::new().await;
    let mut operator = world.start().await;
    operator.stop().await;
    let names: Vec<String> = (0..12).map(|n| format!("w{n}")).collect();
    for name in &names {
        world.cluster.apply(writer(name, "crowd", name)).await;
    }
    operator.restart();
    for name in &names {
        world.cluster.ready::<PostgresWriter>(name).await;
    }
    assert_eq!(world.rows("crowd").await.len(), names.len());
    assert!(!operator.log().contains("WARN"), "{}", operator.log());
}

#[tokio::test]
async fn each_sslmode_checks_what_it_promises() {
    let (world, other) =
        (World::new().await, Postgres::start(Programs::obtain(Toolset::Postgres).unwrap()).unwrap());
    let (root, wrong_root) = (world.postgres.root_certificate(), other.root_certificate());
    let misnamed = "host=wrong.invalid&hostaddr=127.0.0.1";
    for (at, (query, expected)) in [
        ("sslmode=disable".to_owned(), Ok(false)),
        ("".to_owned(), Ok(true)),
        ("sslmode=require".to_owned(), Ok(true)),
        (format!("sslmode=verify-full&sslrootcert={}", root.display()), Ok(true)),
        (format!("sslmode=verify-ca&sslrootcert={}&{misnamed}", root.display()), Ok(true)),
        (format!("sslmode=verify-full&sslrootcert={}&{misnamed}", root.display()), Err("not valid for name")),
        (format!("sslmode=require&sslrootcert={}", wrong_root.display()), Err("invalid peer certificate")),
        ("sslmode=verify-full".to_owned(), Err("invalid peer certificate")),
    ]
    .into_iter()
    .enumerate()
    {
        let name = format!("w{at}");
        let _operator =
            world.run(&format!("{}?application_name={name}&{query}", world.postgres.url()), &[]).await;
        world.cluster.apply(writer(&name, "tls", "x")).await;
        match expected {
            Err(cause) => {
                assert!(world.failure(&name, "DatabaseUnreachable").await.contains(cause), "{query}")
            }
            Ok(encrypted) => {
                world.cluster.ready::<PostgresWriter>(&name).await;
                let sql = "SELECT bool_and(ssl) FROM pg_stat_ssl JOIN pg_stat_activity USING (pid) WHERE application_name = $1";
                assert_eq!(
                    world.sql().await.query_one(sql, &[&name]).await.unwrap().get::<_, bool>(0),
                    encrypted,
                    "{query}"
                );
            }
        }
    }
}

#[tokio::test]
async fn homemade_server_certificates_work_as_they_do_with_libpq() {
    let mut world = World::new().await;
    let certificate = world.postgres.root_certificate().with_file_name("server.crt");
    let pinned = format!("sslmode=verify-full&sslrootcert={}", certificate.display());
    for (name, options, query) in [
        ("self-signed", "-x509 -addext subjectAltName=IP:127.0.0.1", &*pinned),
        ("v1", "-x509v1 -config /dev/null", ""),
    ] {
        world.postgres.kill();
        let mut openssl = Programs::obtain(Toolset::Postgres).unwrap().command("openssl");
        openssl
            .args(["req", "-new", "-subj", "/CN=db", "-key", "server.key", "-out", "server.crt"])
            .args(options.split(' '));
        assert!(openssl.current_dir(certificate.parent().unwrap()).status().unwrap().success());
        world.postgres.resume().unwrap();
        let _operator = world.run(&format!("{}?{query}", world.postgres.url()), &[]).await;
        world.cluster.apply(writer(name, "tls", "x")).await;
        world.cluster.ready::<PostgresWriter>(name).await;
    }
}

#[tokio::test]
async fn a_forbidden_table_wedges_nothing_and_a_changed_schema_orphans_nothing() {
    let world = World::new().await;
    let setup = "CREATE ROLE app LOGIN PASSWORD 'app'; GRANT CREATE ON SCHEMA public TO app; CREATE SCHEMA other AUTHORIZATION app;
                 CREATE TABLE locked (id text PRIMARY KEY, name text, age int, country text); GRANT SELECT, INSERT ON locked TO app";
    world.execute(setup).await;
    let url = format!("postgres://app:app@127.0.0.1:{}/postgres", world.postgres.port());
    let operator = world.run(&url, &[]).await;
    world.enrol().await;
    world.edit(json!({"table": "locked"})).await;
    assert!(
        world
            .failure(STUDENT, "TableUnfit")
            .await
            .ends_with("lacks the privilege UPDATE, the privilege DELETE")
    );
    world.edit(json!({"table": "students"})).await;
    world.cluster.ready::<PostgresWriter>(STUDENT).await;
    drop(operator);

    let operator = world.run(&url, &["--schema=other"]).await;
    world.cluster.delete::<PostgresWriter>(STUDENT).await;
    world.cluster.condition::<PostgresWriter>(STUDENT, "Stalled", "SchemaChanged").await;
    drop(operator);

    // With no record of its table at all, the row is looked for in the table of the spec.
    world.cluster.patch_status::<PostgresWriter>(STUDENT, json!({"tables": null})).await;
    world.remove_annotations().await;
    let _operator = world.run(&url, &[]).await;
    world.cluster.gone::<PostgresWriter>(STUDENT).await;
    assert_eq!(world.rows("students").await, []);
}

#[tokio::test]
async fn a_restored_object_knows_where_its_row_is_even_if_an_older_release_wrote_it() {
    let world = World::new().await;
    let mut operator = world.start().await;
    world.enrol().await;
    // Release 0.1.0 recorded the table only in the status.
    operator.kill();
    world.remove_annotations().await;
    operator.restart();
    operator.has_passed::<PostgresWriter>(STUDENT, 1).await;

    operator.kill();
    world.cluster.back_up().and_restore().await;
    world.edit(json!({"table": "alumni"})).await;
    operator.restart();
    world.cluster.ready::<PostgresWriter>(STUDENT).await;
    assert_eq!((world.rows("students").await, world.rows("alumni").await), (vec![], world.alex(23)));
}

#[tokio::test]
async fn a_restored_object_that_is_deleted_waits_for_the_database() {
    let mut world = World::new().await;
    let mut operator = world.start().await;
    world.enrol().await;
    operator.kill();
    world.cluster.back_up().and_restore().await;
    world.cluster.delete::<PostgresWriter>(STUDENT).await;
    world.postgres.kill();

    operator.restart();
    operator.has_passed::<PostgresWriter>(STUDENT, 1).await;
    assert!(world.cluster.get::<PostgresWriter>(STUDENT).await.is_some());
    world.postgres.resume().unwrap();
    world.cluster.gone::<PostgresWriter>(STUDENT).await;
    assert_eq!(world.rows("students").await, []);
}

#[tokio::test]
async fn the_orphan_policy_leaves_the_row_and_a_new_object_takes_it_over() {
    let world = World::new().await;
    let _operator = world.start().await;
    world.enrol().await;
    world.cluster.delete_with::<PostgresWriter>(STUDENT, PropagationPolicy::Orphan).await;
    world.cluster.gone::<PostgresWriter>(STUDENT).await;
    assert_eq!(world.rows("students").await, world.alex(23));

    world.enrol().await;
    world.cluster.delete::<PostgresWriter>(STUDENT).await;
    world.cluster.gone::<PostgresWriter>(STUDENT).await;
    assert_eq!(world.rows("students").await, []);
}

/// The program itself: settings from the environment, JSON logs, and SIGTERM.
#[tokio::test]
async fn the_program_connects_by_pg_variables_with_a_client_certificate() {
    let world = World::new().await;
    let (cluster, postgres) = (&world.cluster, &world.postgres);
    let mut install = Install::default();
    (install.namespace, install.namespaces) =
        (Some(cluster.namespace().into()), vec![cluster.namespace().into()]);
    let manifests = operator().manifests(&install).unwrap();
    cluster.install(&manifests).await;

    let (certificate, key) = postgres.client_certificate(Postgres::USER).unwrap();
    let program = tokio::process::Command::new(env!("CARGO_BIN_EXE_postgres-writer"))
        .env_clear()
        .envs([
            ("PGHOST", "127.0.0.1"),
            ("PGUSER", Postgres::USER),
            ("PGPASSWORD", postgres.password()),
            ("PGSSLMODE", "verify-full"),
        ])
        .envs([("PGSSLROOTCERT", postgres.root_certificate()), ("PGSSLCERT", certificate), ("PGSSLKEY", key)])
        .envs([("WINDVANE_NAMESPACES", cluster.namespace()), ("WINDVANE_LOG_FORMAT", "json")])
        .envs([("HTTPS_PROXY", "http://127.0.0.1:1"), ("NO_PROXY", "127.0.0.1")])
        .env("PGPORT", postgres.port().to_string())
        .env("KUBECONFIG", cluster.kubeconfig())
        .args(["--as", &manifests.user()])
        .stderr(Stdio::piped())
        .kill_on_drop(true)
        .spawn()
        .unwrap();
    world.enrol().await;
    let sql = "SELECT client_dn FROM pg_stat_ssl JOIN pg_stat_activity USING (pid) WHERE application_name = 'postgres-writer'";
    assert_eq!(world.sql().await.query(sql, &[]).await.unwrap()[0].get::<_, &str>(0), "/CN=postgres");

    let id = rustix::process::Pid::from_raw(program.id().unwrap().try_into().unwrap()).unwrap();
    rustix::process::kill_process(id, rustix::process::Signal::TERM).unwrap();
    let output = program.wait_with_output().await.unwrap();
    assert!(output.status.success());
    let log = String::from_utf8(output.stderr).unwrap();
    let messages = log.lines().map(|line| {
        windvane::serde_json::from_str::<windvane::serde_json::Value>(line).unwrap()["message"].take()
    });
    assert_eq!(
        messages.collect::<Vec<_>>(),
        ["reconciling postgreswriters.demo.windvane.dev", "shutting down"]
    );
}

#[tokio::test]
async fn it_weathers_a_storm_with_just_the_right_row_after_each_step() {
    let postgres = Postgres::start(Programs::obtain(Toolset::Postgres).expect("programs")).expect("a server");
    let url = postgres.url();
    let storm = Storm::new(operator).flags(["--database-url", &url]);
    storm.check("the rows", move |at| rows_match(at, url.clone())).sample(10).passes().await;
}

#[tokio::test]
async fn it_survives_a_restore_and_every_way_of_deleting() {
    let postgres = Postgres::start(Programs::obtain(Toolset::Postgres).expect("programs")).expect("a server");
    let url = postgres.url();
    let storm = Storm::new(operator).flags(["--database-url", &url]).only("restore,orphan,foreground");
    storm.check("the rows", move |at| rows_match(at, url.clone())).passes().await;
}

async fn rows_match(at: Settled, url: String) -> windvane::Result<()> {
    let (sql, connection) = tokio_postgres::connect(&url, NoTls).await?;
    tokio::spawn(connection);
    let (id, mut rows) = (format!("{}/{STUDENT}", at.namespace), Vec::new());
    for table in sql
        .query(
            "SELECT tablename::text, quote_ident(tablename) FROM pg_tables WHERE schemaname = 'public'",
            &[],
        )
        .await?
    {
        let select = format!("SELECT name, age, country FROM {} WHERE id = $1", table.get::<_, &str>(1));
        let spec = |row: tokio_postgres::Row| PostgresWriterSpec {
            table: table.get(0),
            name: row.get(0),
            age: row.get(1),
            country: row.get(2),
        };
        rows.extend(sql.query(&select, &[&id]).await?.into_iter().map(spec));
    }
    let writer =
        windvane::kube::Api::<PostgresWriter>::namespaced(at.client, &at.namespace).get_opt(STUDENT).await?;
    let wanted = Vec::from_iter(writer.map(|writer| writer.spec));
    (rows == wanted)
        .then_some(())
        .ok_or_else(|| windvane::Error::failed(format!("{rows:?}, and not {wanted:?}")))
}
