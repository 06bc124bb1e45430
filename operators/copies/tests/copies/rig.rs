//! The operator on three nodes with a small pool, and the ways in which the tests look into that.

use std::{cell::RefCell, collections::BTreeSet, ops::Deref};

use copies_api::{DataContainer, DataImage, DataPool, DataReset, DataRevision, Recorded};
use stateful_rig::Lab;
use windvane::{
    Clock, Object,
    k8s_openapi::api::core::v1::Event,
    kube::{Api, api::ListParams},
    prelude::*,
    serde_json::Value,
};
use windvane_test::{RunningOperator, json};

pub const AGENT: &str = "lab.local/copies-operator:1";
pub const POOLS_NODE: &str = "node-1";

pub struct Rig {
    pub operator: RefCell<RunningOperator>,
    /// The namespace of the pools' agents. The test's own is `restricted`.
    pub pools: String,
    lab: Lab,
}

pub async fn lab() -> Option<Lab> {
    let lab = Lab::new(env!("CARGO_MANIFEST_DIR"), "copies_operator", &[AGENT]).await?;
    lab.load("pool");
    // What an earlier test has left has lost its pool's agent.
    tokio::join!(
        lab.forget::<DataReset>(),
        lab.forget::<DataRevision>(),
        lab.forget::<DataContainer>(),
        lab.forget::<DataImage>(),
        lab.forget::<DataPool>()
    );
    Some(lab)
}

impl Deref for Rig {
    type Target = Lab;

    fn deref(&self) -> &Lab {
        &self.lab
    }
}

impl Rig {
    pub async fn new() -> Option<Self> {
        let rig = Self::without_pool(&Clock::default()).await?;
        let pods = json!({"nodeSelector": {"kubernetes.io/hostname": POOLS_NODE}});
        rig.make::<DataPool>("default", json!({"size": "4Gi", "pods": pods})).await;
        Some(rig)
    }

    pub async fn without_pool(clock: &Clock) -> Option<Self> {
        let lab = lab().await?;
        let pools = lab.add_namespace("pools").await;
        let launch = lab.run(copies_operator::operator).all_namespaces().alone().clock(clock);
        let operator = launch.flags(["--agent-image", AGENT, "--pool-namespace", &pools]).await;
        Some(Self { operator: operator.into(), pools, lab })
    }

    pub async fn make<K: Object>(&self, name: &str, spec: Value) -> K {
        self.try_apply(&json!({"metadata": {"name": name}, "spec": spec})).await.unwrap()
    }

    pub async fn made<K: Object>(&self, name: &str, spec: Value) -> K {
        self.make::<K>(name, spec).await;
        self.ready(name).await
    }

    pub async fn copy(&self, name: &str, image: &str) -> DataContainer {
        self.made(name, json!({"image": image})).await
    }

    pub async fn save(&self, container: &str, name: &str) -> DataRevision {
        self.made(name, json!({"container": container})).await
    }

    pub async fn reset(&self, container: &str, revision: Option<&str>) {
        self.made::<DataReset>("back", json!({"container": container, "revision": revision})).await;
        self.remove::<DataReset>("back").await;
    }

    pub async fn remove<K: Object>(&self, name: &str) {
        self.delete::<K>(name).await;
        self.gone::<K>(name).await;
    }

    /// Waits until an object is not ready, with these words in its message.
    pub async fn says<K: Object + Managed>(&self, key: impl Into<windvane::Key>, words: &str) {
        let says = |object: &K| {
            let ready = object.reported().and_then(|status| status.condition("Ready"));
            ready.is_some_and(|ready| ready.status == "False" && ready.message.contains(words))
        };
        self.until(key, says).await;
    }

    /// Waits for an event with this reason about a DataPool, which has no namespace of its own.
    pub async fn event_of_pool(&self, reason: &str) {
        let events = Api::<Event>::all(self.client());
        let params = ListParams::default().fields(&format!("involvedObject.kind=DataPool,reason={reason}"));
        let uid = self.exists::<DataPool>("default").await.uid();
        self.eventually("the pool's event", async || {
            events.list(&params).await.unwrap().iter().any(|event| event.involved_object.uid == uid)
        })
        .await;
    }

    pub async fn pod_of(&self, container: &str) -> String {
        self.get::<DataContainer>(container).await.unwrap().status.unwrap().fields.pod.unwrap()
    }

    /// The running pod of a pool's agent.
    pub async fn agent(&self, pool: &str) -> Pod {
        let (pods, mut found) = (Api::<Pod>::namespaced(self.client(), &self.pools), None);
        self.eventually("the pool's agent", async || {
            found = pods.list(&Default::default()).await.unwrap().into_iter().find(|pod| {
                pod.name_any().starts_with(&format!("pool-{pool}-"))
                    && pod.is_ready()
                    && pod.metadata.deletion_timestamp.is_none()
            });
            found.is_some()
        })
        .await;
        found.unwrap()
    }

    /// Runs a shell's command at the root of a pool.
    pub async fn in_pool(&self, pool: &str, script: &str) -> Result<String, String> {
        let (script, mut answer) =
            (format!("cd /var/lib/windvane/pools/{pool}/mount; echo; {script}"), Ok(String::new()));
        // After a power cut its status is of a container that is gone.
        self.eventually("the agent's shell", async || {
            answer =
                self.exec(&self.pools, &self.agent(pool).await.name_any(), &["sh", "-ec", &script]).await;
            matches!(&answer, Ok(text) | Err(text) if text.starts_with('\n'))
        })
        .await;
        answer.map(|text| text.trim().to_owned())
    }

    /// As the kernel lists them.
    pub async fn subvolumes(&self, pool: &str) -> BTreeSet<String> {
        let listed = self.in_pool(pool, "/sbin/btrfs subvolume list .").await.unwrap();
        listed.lines().map(|line| line.rsplit(' ').next().unwrap().to_owned()).collect()
    }

    /// The default pool has one subvolume for each object, and no other.
    pub async fn assert_no_leak(&self) {
        let named = |shelf: &str, id: String| format!("{shelf}/{id}");
        let mut wanted = BTreeSet::new();
        for image in self.list::<DataImage>().await {
            // A copy of it can be ready before its build is cleared up.
            let image = self
                .until::<DataImage>(image.name_any(), |it| it.status.as_ref().unwrap().pod.is_none())
                .await;
            wanted.extend(
                image
                    .status
                    .iter()
                    .filter(|it| it.failure.is_none())
                    .map(|_| named("snapshots", image.record_id())),
            );
        }
        wanted.extend(self.list::<DataRevision>().await.iter().map(|it| named("snapshots", it.record_id())));
        wanted.extend(
            self.list::<DataContainer>().await.iter().map(|it| named("volumes", it.record_id()) + "/live"),
        );
        assert_eq!(self.subvolumes("default").await, wanted);

        // A DataReset has a record and no subvolume, and one that the test has just deleted may still have it.
        self.eventually("the pool to have one record for each object", async || {
            let mut ids = self.record_ids::<DataImage>().await;
            ids.extend(self.record_ids::<DataContainer>().await);
            ids.extend(self.record_ids::<DataRevision>().await);
            ids.extend(self.record_ids::<DataReset>().await);
            self.in_pool("default", "ls records").await.unwrap().lines().eq(&ids)
        })
        .await;
    }

    async fn record_ids<K: Recorded>(&self) -> BTreeSet<String> {
        self.list::<K>().await.iter().filter_map(|object| Some(object.record()?.id.clone())).collect()
    }

    /// What a copy's files take that no other file has too.
    pub async fn unshared_bytes(&self, container: &str) -> u64 {
        let uid = self.get::<DataContainer>(container).await.unwrap().uid().unwrap();
        let script = format!(
            "/sbin/btrfs filesystem sync .; /sbin/btrfs filesystem du -s --raw volumes/{uid}/live | awk 'END {{ print $2 }}'"
        );
        self.in_pool("default", &script).await.unwrap().parse().unwrap()
    }

    /// Whether any file of an image has this text.
    pub async fn holds(&self, image: &str, text: &str) -> bool {
        let uid = self.get::<DataImage>(image).await.unwrap().uid().unwrap();
        // grep would stop at a zero byte.
        let search = format!(
            "find snapshots/{uid}/own -type f -exec cat {{}} + | tr -d '\\0' | grep -c -F {text} || :"
        );
        self.in_pool("default", &search).await.unwrap().trim().parse::<u32>().unwrap() > 0
    }
}
