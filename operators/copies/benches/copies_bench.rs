//! A benchmark: from a request to the first answered query, and the space that idle copies take.
//! `bench/operator copies` runs it, and `docs/operators/copies.md` has the method.

#![allow(clippy::unwrap_used, reason = "a benchmark that cannot go on should stop")]

use std::{
    sync::atomic::{AtomicU64, Ordering},
    time::Instant,
};

use copies_api::{DataContainer, DataImage, DataPool, DataReset};
use stateful_rig::{Figures, Lab};
use tokio::time::sleep;
use windvane::{Object, kube::Api, prelude::*, serde_json::Value};
use windvane_test::json;

const AGENT: &str = "lab.local/copies-operator:1";
const IDLE_COPIES: u64 = 20;

struct Engine {
    /// Makes `one` with one row, and `{kb}` rows of a kilobyte.
    script: &'static str,
    /// Serves a copy's files with no agent and no certificate of the operator's.
    bare: &'static str,
    /// Reads `one` at `$host`.
    query: &'static str,
    /// The client's flags for a copy, which requires TLS. The query has them as `$tls`.
    tls: &'static str,
}

fn engine(name: &str) -> Engine {
    match name {
        "postgresql" => Engine {
            script: "create table one as select 1; create table filler as select n, repeat('x', 960) from generate_series(1, {kb}) n",
            bare: "echo host all all all scram-sha-256 >/tmp/hba; exec postgres -D $data -h '*' -k /tmp --hba_file=/tmp/hba",
            query: "PGPASSWORD=bench PGCONNECT_TIMEOUT=2 psql -h $host -U postgres app -c 'table one'",
            tls: "",
        },
        "mysql" => Engine {
            script: "create table one as select 1 as n; set cte_max_recursion_depth = {kb};
                create table filler (n int primary key, pad varchar(1000)); insert into filler
                with recursive s (n) as (select 1 union all select n + 1 from s where n < {kb}) select n, repeat('x', 930) from s",
            bare: "exec mysqld --no-defaults --datadir=$data --socket=/tmp/s --mysqlx=OFF --skip-log-bin --skip-name-resolve",
            query: "mysql -h $host -uroot -pbench app -e 'table one'",
            tls: "",
        },
        "mongodb" => Engine {
            script: "db.one.insertOne({}); const pad = new Binary(require('crypto').randomBytes(102400));
                for (let n = 0; n < {kb}; n += 10000) db.filler.insertMany(Array.from({length: 100}, () => ({pad})))",
            bare: "exec mongod --dbpath $data --bind_ip_all --auth",
            // mongosh alone takes longer to start than a copy does, and a driver waits long to try again.
            query: "nc $host 27017 </dev/null && mongodump -h $host $tls -u root -p bench --authenticationDatabase admin -d app -c one --archive=/tmp/one",
            tls: "--ssl --tlsInsecure",
        },
        "valkey" => Engine {
            script: "SET one 1\nCONFIG SET rdbcompression no\nDEBUG POPULATE {kb} key 1000",
            bare: "exec valkey-server --dir $data --appendonly yes --save '' --requirepass bench",
            query: "valkey-cli -e -h $host $tls -a bench GET one",
            tls: "--tls --insecure",
        },
        _ => panic!("the engines are postgresql, mysql, mongodb and valkey"),
    }
}

struct Bench {
    lab: Lab,
    engine: Engine,
    client: String,
}

async fn make<K: Object + Managed>(lab: &Lab, name: &str, spec: Value) -> K {
    lab.try_apply::<K>(&json!({"metadata": {"name": name}, "spec": spec})).await.unwrap();
    loop {
        // A large image outlasts the harness's patience.
        let object = lab.exists::<K>(name).await;
        let stalled = object.reported().and_then(|status| status.condition("Stalled"));
        assert!(stalled.is_none_or(|it| it.status != "True"), "{stalled:?}");
        if object.is_ready() {
            return object;
        }
        sleep(Duration::from_millis(40)).await;
    }
}

async fn copy(lab: &Lab, name: &str, image: &str) -> DataContainer {
    make(lab, name, json!({"image": image, "credentialsSecret": "login"})).await
}

impl Bench {
    async fn query(&self, host: &str, tls: &str) {
        let script = format!(
            "host={host}; tls='{tls}'; until {}; do sleep 0.02; done >/dev/null 2>&1",
            self.engine.query
        );
        self.lab.exec(self.lab.namespace(), &self.client, &["sh", "-c", &script]).await.unwrap();
    }

    /// The times of a new copy, and of its reset.
    async fn operated(&self, image: &str) -> [Duration; 2] {
        let began = Instant::now();
        copy(&self.lab, "timed", image).await;
        self.query("timed", self.engine.tls).await;
        let created = began.elapsed();
        settle().await;

        let began = Instant::now();
        make::<DataReset>(&self.lab, "timed", json!({"container": "timed"})).await;
        self.query("timed", self.engine.tls).await;
        let reset = began.elapsed();
        self.lab.delete::<DataContainer>("timed").await;
        self.lab.gone::<DataContainer>("timed").await;
        self.lab.gone::<DataReset>("timed").await;
        [created, reset]
    }

    async fn bare(&self, pod: &Pod) -> Duration {
        let began = Instant::now();
        self.lab.apply(pod.clone()).await;
        let address = |pod: &Pod| pod.status.as_ref()?.pod_ip.clone();
        self.query(&address(&self.lab.until("bare", |pod| address(pod).is_some()).await).unwrap(), "").await;
        let took = began.elapsed();
        self.lab.delete::<Pod>("bare").await;
        self.lab.gone::<Pod>("bare").await;
        took
    }
}

/// A pod for the claim of a copy that has been stopped cleanly.
async fn bare_pod(lab: &Lab, engine: &Engine) -> Pod {
    let name = copy(lab, "base", "large").await.status.unwrap().fields.pod.unwrap();
    lab.patch::<DataContainer>("base", json!({"metadata": {"annotations": {"windvane.dev/paused": "true"}}}))
        .await;
    let mut spec = lab.exists::<Pod>(&name).await.spec.unwrap();
    lab.delete::<Pod>(&name).await;
    lab.gone::<Pod>(&name).await;
    spec.node_name = None;
    spec.volumes.iter_mut().for_each(|all| all.retain(|volume| volume.secret.is_none()));
    let main = &mut spec.containers[0];
    main.volume_mounts.iter_mut().for_each(|all| all.retain(|mount| mount.mount_path != "/keys"));
    let script = format!("data=/volume/live/own/data; {}", engine.bare);
    (main.command, main.readiness_probe) = (Some(vec!["sh".into(), "-c".into(), script]), None);
    Pod { metadata: build::metadata("bare"), spec: Some(spec), status: None }
}

/// So that no measurement pays for the clearing up after the one before, or keeps step with the kubelet's rounds.
async fn settle() {
    static COUNT: AtomicU64 = AtomicU64::new(0);
    sleep(Duration::from_millis(3000 + COUNT.fetch_add(618, Ordering::Relaxed) % 1000)).await;
}

async fn used_bytes(lab: &Lab, pools: &str) -> u64 {
    let agents = Api::<Pod>::namespaced(lab.client(), pools).list(&Default::default()).await.unwrap();
    let agent = agents.iter().find(|pod| pod.is_ready()).unwrap().name_any();
    let script = "cd /var/lib/windvane/pools/default/mount; btrfs filesystem sync .; btrfs subvolume sync . >&2; \
                  btrfs filesystem sync .; df -Pk . | awk 'END { print $3 }'";
    lab.exec(pools, &agent, &["sh", "-ec", script]).await.unwrap().trim().parse::<u64>().unwrap() << 10
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let name = &stateful_rig::arguments().next().unwrap_or("postgresql".into());
    let rounds: usize =
        stateful_rig::arguments().nth(1).map_or(9, |it| it.parse().expect("a number of rounds"));
    let engine = engine(name);
    let lab = Lab::new(env!("CARGO_MANIFEST_DIR"), "copies_operator", &[AGENT])
        .await
        .expect("this machine can run nodes");
    ["pool", name].into_iter().for_each(|recipe| lab.load(recipe));
    let pools = &lab.add_namespace("pools").await;
    let launch = lab.run(copies_operator::operator).all_namespaces().alone();
    let _operator = launch.flags(["--agent-image", AGENT, "--pool-namespace", pools]).await;
    make::<DataPool>(&lab, "default", json!({"size": "18Gi"})).await;
    lab.apply(build::secret("login", [("password", "bench")])).await;

    let mut images = Vec::new();
    for (image, kilobytes) in [("small", 50_000), ("large", 5_000_000)] {
        let source = json!({"script": engine.script.replace("{kb}", &kilobytes.to_string())});
        let built = make::<DataImage>(&lab, image, json!({"engine": name, "source": source})).await;
        let contents = images.push_mut(built.status.unwrap().fields.contents.unwrap());
        println!("{name} {}, {image} image: {} MB", contents.version, contents.bytes / 1_000_000);
    }
    let idle = Process::new("client", &images[1].engine_image).command(["sleep", "inf"]).scratch("/tmp");
    let (client, bare) = (lab.start_pod(idle, None).await, bare_pod(&lab, &engine).await);
    let bench = Bench { lab, engine, client };

    let mut times = <[Figures; 5]>::default();
    for turn in (0..rounds).flat_map(|round| (0..3).map(move |turn| (round + turn) % 3)) {
        settle().await;
        let taken = match turn {
            2 => vec![bench.bare(&bare).await],
            _ => bench.operated(["small", "large"][turn]).await.into(),
        };
        times[turn * 2..].iter_mut().zip(taken).for_each(|(all, took)| all.add(took.as_secs_f64()));
    }
    let [small, _, large, reset, bare] = &times;
    println!("seconds, small: {small}\nlarge: {large}\nreset of large: {reset}\nbare pod on large: {bare}");
    let [size, operator, again] =
        [(large, small), (large, bare), (reset, large)].map(|(a, b)| a.median() / b.median());
    println!("large / small: {size:.2}\nlarge / bare: {operator:.2}\nreset / create: {again:.2}");

    // Each copy of Valkey has all the data in memory.
    if name != "valkey" {
        let before = used_bytes(&bench.lab, pools).await;
        for number in 0..IDLE_COPIES {
            let idle = copy(&bench.lab, &format!("idle-{number}"), "large").await;
            bench.query(&idle.name_any(), bench.engine.tls).await;
        }
        sleep(Duration::from_secs(90)).await;
        let added = used_bytes(&bench.lab, pools).await - before;
        let share = 100.0 * added as f64 / images[1].bytes as f64;
        println!("{IDLE_COPIES} idle copies add {} MB, {share:.1}% of the image", added / 1_000_000);
    }
}
