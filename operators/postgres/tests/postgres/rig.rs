//! The operator on three nodes, and the ways in which the tests look at a cluster.

use std::{
    collections::{BTreeMap, BTreeSet},
    io::{Read, Write},
    ops::Deref,
    sync::Arc,
    time::Instant,
};

use postgres_api::{Postgresql, PostgresqlStatus};
use stateful_rig::{Inside, Lab};
use windvane::{prelude::*, serde_json::Value};
use windvane_test::{RunningOperator, json};

use crate::client::{Door, TABLE, Writers, query};

/// One program under two names, as if of two releases.
pub const AGENTS: [&str; 2] = ["lab.local/postgres-operator:1", "lab.local/postgres-operator:2"];
pub const POSTGRES: &str = "postgres:18-trixie";
const DEADLINE: Duration = Duration::from_secs(150);

pub struct Rig {
    pub operator: RunningOperator,
    pub inside: Inside,
    lab: Lab,
}

pub async fn lab() -> Option<Lab> {
    Lab::new(env!("CARGO_MANIFEST_DIR"), "postgres_operator", &AGENTS)
        .await
        .inspect(|lab| lab.load("postgres-18"))
}

/// The sample under this name, with `spec` merged into its own.
pub fn manifest(name: &str, spec: Value) -> Value {
    let mut manifest: Value = serde_saphyr::from_str(include_str!("../../samples/postgresql.yaml")).unwrap();
    manifest["metadata"]["name"] = json!(name);
    manifest["spec"].as_object_mut().unwrap().extend(spec.as_object().unwrap().clone());
    manifest
}

pub fn secret_of(cluster: &str, user: &str) -> String {
    format!("{}.{cluster}.credentials.postgresql.acid.zalan.do", user.replace('_', "-"))
}

impl Deref for Rig {
    type Target = Lab;

    fn deref(&self) -> &Lab {
        &self.lab
    }
}

impl Rig {
    pub async fn new() -> Option<Self> {
        let lab = lab().await?;
        let operator = lab.run(postgres_operator::operator).flags(["--agent-image", AGENTS[0]]).await;
        Some(Self { operator, inside: Inside::new(&lab), lab })
    }

    pub fn parts(&mut self) -> (&Lab, &mut RunningOperator, &Inside) {
        (&self.lab, &mut self.operator, &self.inside)
    }

    pub async fn upgrade_operator(&mut self) {
        self.operator.stop().await;
        self.operator = self.lab.run(postgres_operator::operator).flags(["--agent-image", AGENTS[1]]).await;
    }

    pub async fn create(&self, name: &str, spec: Value) {
        self.try_apply::<Postgresql>(&manifest(name, spec)).await.unwrap();
    }

    pub async fn change(&self, spec: Value) {
        self.patch::<Postgresql>("shop", json!({"spec": spec})).await;
    }

    pub async fn annotate(&self, name: &str, value: &str) {
        self.patch::<Postgresql>("shop", json!({"metadata": {"annotations": {name: value}}})).await;
    }

    pub async fn status(&self) -> PostgresqlStatus {
        self.get::<Postgresql>("shop").await.unwrap().status.unwrap().fields
    }

    /// The UIDs of the instances' pods or claims, by name.
    pub async fn uids<K: windvane::Object>(&self) -> BTreeMap<String, String> {
        let ours = self.list::<K>().await.into_iter().filter(|it| it.labels().contains_key("cluster-name"));
        ours.map(|object| (object.name_any(), object.uid().unwrap())).collect()
    }

    /// Waits until a cluster is such, and shows what it says meanwhile.
    pub async fn watch(&self, name: &str, mut check: impl AsyncFnMut(&Postgresql) -> bool) -> Postgresql {
        let (began, mut said) = (Instant::now(), String::new());
        loop {
            let cluster = self.get::<Postgresql>(name).await.unwrap();
            if check(&cluster).await {
                return cluster;
            }
            if std::mem::replace(&mut said, message(&cluster)) != said {
                eprintln!("{:6.1} s: {said}", began.elapsed().as_secs_f64());
            }
            if began.elapsed() > DEADLINE {
                self.print_logs().await;
                panic!("{name} does not become as it should");
            }
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    }

    pub async fn whole(&self, name: &str) -> PostgresqlStatus {
        self.watch(name, async |cluster| cluster.is_ready()).await.status.unwrap().fields
    }

    /// Waits until it is not Ready for this reason, and returns the message.
    pub async fn complaint(&self, name: &str, reason: &str) -> String {
        self.finding(name, "Ready", reason).await
    }

    pub async fn finding(&self, name: &str, type_: &str, reason: &str) -> String {
        let complains = async |cluster: &Postgresql| {
            let found = cluster.status.as_ref().and_then(|status| status.condition(type_));
            found.is_some_and(|it| {
                it.reason == reason && it.observed_generation == cluster.metadata.generation
            })
        };
        self.watch(name, complains).await.status.unwrap().condition(type_).unwrap().message.clone()
    }

    pub async fn door(&self, cluster: &str) -> Door {
        let binding =
            self.until::<Postgresql>(cluster, |it| it.status.iter().any(|it| it.binding.is_some())).await;
        Door(self.exists::<Secret>(binding.status.unwrap().fields.binding.unwrap().name).await.into())
    }

    /// As the superuser, through the Service, once that lets it in.
    pub async fn sql(&self, cluster: &str, sql: &str) -> Vec<String> {
        self.try_sql(cluster, sql).await.unwrap()
    }

    pub async fn try_sql(&self, cluster: &str, sql: &str) -> Result<Vec<String>> {
        let (door, sql, began) = (self.door(cluster).await, sql.to_owned(), Instant::now());
        let run = async move {
            loop {
                match door.connect().await {
                    Ok(client) => return query(&client, &sql).await,
                    Err(error) if began.elapsed() > DEADLINE / 5 => return Err(error),
                    Err(_) => tokio::time::sleep(Duration::from_millis(200)).await,
                }
            }
        };
        self.inside.spawn(run).await.unwrap()
    }

    /// The real `psql`, in a pod that has only a user's Secret. Its errors are in what is returned.
    pub async fn psql(&self, cluster: &str, user: &str, conninfo: &str, sql: &str) -> String {
        let psql = Process::new("psql", POSTGRES)
            .command([
                "sh",
                "-c",
                r#"psql -qAt -d "$0" -c "$1" || true"#,
                &format!("host={cluster} sslmode=require {conninfo}"),
                sql,
            ])
            .env_from_secret("PGUSER", &secret_of(cluster, user), "username")
            .env_from_secret("PGPASSWORD", &secret_of(cluster, user), "password");
        self.run_pod(psql, None).await.trim().to_owned()
    }

    /// Runs a shell command in an instance's pod, and returns what it has printed.
    pub async fn shell(&self, pod: &str, script: &str) -> Result<String, String> {
        Ok(self.exec(self.namespace(), pod, &["sh", "-ec", script]).await?.trim().to_owned())
    }

    /// Runs SQL on one instance, as an admin would with `kubectl exec`.
    pub async fn local_sql(&self, pod: &str, sql: &str) -> Result<String, String> {
        Ok(self.exec(self.namespace(), pod, &["psql", "-qAt", "-c", sql]).await?.trim().to_owned())
    }

    pub async fn primary_becomes(&self, pod: &str) {
        let is_primary =
            async |shop: &Postgresql| shop.status.as_ref().unwrap().primary.as_deref() == Some(pod);
        self.watch("shop", is_primary).await;
    }

    pub fn metrics(&self, pod: &str) -> String {
        let address = format!("{pod}.shop-pods.{}.svc.cluster.local:8433", self.namespace());
        let (mut stream, mut page) = (self.try_connect(&address).unwrap(), String::new());
        stream
            .write_all(b"GET /metrics HTTP/1.0\r\n\r\n")
            .and_then(|()| stream.read_to_string(&mut page))
            .unwrap();
        page
    }

    pub async fn start_writing(&self) -> Arc<Writers> {
        self.sql("shop", TABLE).await;
        let writers = Writers::start(&self.inside, self.door("shop").await);
        self.goes_on(&writers).await;
        writers
    }

    pub async fn goes_on(&self, writers: &Writers) {
        let now = Instant::now();
        self.watch("shop", async |_| writers.count_since(now) > 5).await;
    }

    /// `more` are rows that others have had acknowledged.
    pub async fn assert_nothing_lost(&self, writers: &Writers, more: &[String]) {
        self.goes_on(writers).await;
        writers.stop();
        let (acks, found) =
            (writers.acks(), BTreeSet::from_iter(self.sql("shop", "select id from acked").await));
        let lost =
            Vec::from_iter(acks.iter().map(|ack| &ack.id).chain(more).filter(|id| !found.contains(*id)));
        assert!(lost.is_empty(), "of {} commits these are lost: {lost:?}", acks.len());

        let mut first = BTreeMap::new();
        for ack in &acks {
            first.entry(&ack.timeline).or_insert(ack.answered);
            let is_deposed = first.range::<&String, _>(&ack.timeline..).skip(1).any(|(_, at)| *at < ack.sent);
            assert!(!is_deposed, "{ack:?} was sent and acknowledged after a later primary's first commit");
        }
        eprintln!(
            "all {} acknowledged commits are there, from {} timelines",
            acks.len() + more.len(),
            first.len()
        );
    }
}

pub fn message(cluster: &Postgresql) -> String {
    let ready = cluster.status.as_ref().and_then(|status| status.condition("Ready"));
    ready.map(|ready| ready.message.clone()).unwrap_or_default()
}
