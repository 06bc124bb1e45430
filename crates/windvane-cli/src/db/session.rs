//! The user's cluster and namespace, and waiting for the operator there.

use std::{str::FromStr, time::Duration};

use anyhow::{Context, Result, anyhow, bail};
use clap::Args;
use copies_api::{RECORD_ANNOTATION, RECORD_NEW};
use indicatif::ProgressBar;
use tokio::time::{Instant, sleep};
use windvane::{
    Managed,
    jiff::SignedDuration,
    k8s_openapi::{NamespaceResourceScope, apimachinery::pkg::apis::meta::v1::Condition},
    kube::{self, Api, Client, Resource, ResourceExt},
};

/// Waiting would not end these.
const DEAD_ENDS: [&str; 3] = ["InputMissing", "EngineFailed", "QuotaExceeded"];
/// With no terminal, what is waited for is said once it has taken this long.
const QUIET: Duration = Duration::from_secs(5);

#[derive(Args)]
pub(super) struct Connection {
    /// Stop waiting for the operator after this long, such as 5m
    #[arg(long, global = true, value_name = "TIME")]
    timeout: Option<Time>,
    #[command(flatten)]
    cluster: crate::kubectl::AsKubectl,
}

/// A length of time, as people type it.
#[derive(Clone, Copy)]
pub(super) struct Time(pub Duration);

impl FromStr for Time {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let time = text.parse::<SignedDuration>().ok().filter(|time| time.as_secs() > 0);
        time.map(|time| Self(time.unsigned_abs())).ok_or("give a time in h, m and s, such as 8h or 1h30m")
    }
}

impl std::fmt::Display for Time {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let seconds = self.0.as_secs();
        let parts = [(seconds / 3600, 'h'), (seconds / 60 % 60, 'm'), (seconds % 60, 's')];
        parts.iter().filter(|(count, _)| *count > 0).try_for_each(|(count, unit)| write!(f, "{count}{unit}"))
    }
}

pub(super) trait Kind:
    Managed + Resource<Scope = NamespaceResourceScope> + Clone + std::fmt::Debug
{
}
impl<K: Managed + Resource<Scope = NamespaceResourceScope> + Clone + std::fmt::Debug> Kind for K {}

#[derive(Clone)]
pub(super) struct Session {
    client: Client,
    timeout: Option<Time>,
}

impl Session {
    pub async fn open(Connection { cluster, timeout }: Connection) -> Result<Self> {
        Ok(Self { client: cluster.connect().await?, timeout })
    }

    pub fn api<K: Resource<DynamicType = (), Scope = NamespaceResourceScope>>(&self) -> Api<K> {
        Api::default_namespaced(self.client.clone())
    }

    pub async fn get<K: Kind>(&self, name: &str) -> Result<K> {
        let (found, namespace) =
            (self.api().get_opt(name).await.map_err(plain)?, self.client.default_namespace());
        found.with_context(|| format!("there is no {} {name} in namespace {namespace}", K::kind(&())))
    }

    pub async fn list<K: Kind>(&self) -> Result<Vec<K>> {
        Ok(self.api().list(&Default::default()).await.map_err(plain)?.items)
    }

    /// Creates the object, marked as new. Otherwise `db save` could take over an orphaned save of the same name, and
    /// report success without saving.
    pub async fn create<K: Kind>(&self, object: &K) -> Result<K> {
        let mut object = object.clone();
        object.annotations_mut().insert(RECORD_ANNOTATION.into(), RECORD_NEW.into());
        self.api().create(&Default::default(), &object).await.map_err(plain)
    }

    /// Creates it, and waits until it is ready.
    pub async fn make<K: Kind>(&self, object: &K) -> Result<K> {
        self.see_through(&self.create(object).await?, &spinner()).await
    }

    /// Waits until a new object is ready. One that fails is deleted, so that its name can be tried again.
    pub async fn see_through<K: Kind>(&self, object: &K, bar: &ProgressBar) -> Result<K> {
        let name = &object.name_any();
        let outcome = self.until::<K, _>(name, bar, |found| match found {
            Some(found) if found.is_ready() => Some(Ok(found)),
            Some(found) => {
                let ready = condition(&found, "Ready")?;
                let is_stalled = condition(&found, "Stalled").is_some_and(|stalled| stalled.status == "True");
                (is_stalled || DEAD_ENDS.contains(&&*ready.reason)).then(|| Err(ready.message.clone()))
            }
            None => Some(Err("it has been deleted".into())),
        });
        match outcome.await? {
            Ok(ready) => Ok(ready),
            Err(why) => {
                self.discard::<K>(name).await?;
                self.until::<K, _>(name, bar, |found| found.is_none().then_some(())).await?;
                bail!("{} {name}: {why}", K::kind(&()))
            }
        }
    }

    /// Asks for it to go, if it is there.
    pub async fn discard<K: Kind>(&self, name: &str) -> Result<()> {
        match self.api::<K>().delete(name, &Default::default()).await {
            Err(kube::Error::Api(refusal)) if refusal.code == 404 => Ok(()),
            answer => answer.map(drop).map_err(plain),
        }
    }

    /// Waits until it is gone, or until it says that it is still needed.
    pub async fn delete<K: Kind>(&self, name: &str) -> Result<()> {
        self.get::<K>(name).await?;
        self.discard::<K>(name).await?;
        let is_over = |found: Option<K>| match found {
            Some(found) => {
                condition(&found, "Ready").filter(|it| it.reason == "InUse").map(|it| it.message.clone())
            }
            None => Some("it is deleted".into()),
        };
        eprintln!("{} {name}: {}", K::kind(&()), self.until(name, &spinner(), is_over).await?);
        Ok(())
    }

    async fn until<K: Kind, T>(
        &self,
        name: &str,
        bar: &ProgressBar,
        check: impl Fn(Option<K>) -> Option<T>,
    ) -> Result<T> {
        let (began, mut said) = (Instant::now(), String::new());
        loop {
            let found = self.api::<K>().get_opt(name).await.map_err(plain)?;
            let ready = found.as_ref().and_then(|found| condition(found, "Ready"));
            let why = ready.map_or("the operator has not seen it yet", |ready| &ready.message);
            let why = format!("{} {name}: {why}", K::kind(&()));
            if let Some(outcome) = check(found) {
                return Ok(outcome);
            }
            if let Some(limit) = self.timeout.filter(|limit| began.elapsed() > limit.0) {
                bail!("stopped waiting after {limit} for {why}");
            }
            bar.set_message(why.clone());
            if bar.is_hidden() && began.elapsed() > QUIET && why != said {
                eprintln!("{why}");
                said = why;
            }
            sleep((began.elapsed() / 40).clamp(Duration::from_millis(40), Duration::from_secs(2))).await;
        }
    }
}

pub(super) fn spinner() -> ProgressBar {
    let spinner = ProgressBar::new_spinner().with_finish(indicatif::ProgressFinish::AndClear);
    spinner.enable_steady_tick(Duration::from_millis(100));
    spinner
}

pub(super) fn condition<'a>(object: &'a impl Managed, type_: &str) -> Option<&'a Condition> {
    object.reported()?.condition(type_)
}

/// The server's own sentence.
pub(super) fn plain(error: kube::Error) -> anyhow::Error {
    match error {
        kube::Error::Api(refusal)
            if refusal.code == 404 && refusal.details.iter().all(|it| it.name.is_empty()) =>
        {
            anyhow!("this cluster has no operator for database copies")
        }
        kube::Error::Api(refusal) => anyhow!(refusal.message),
        other => other.into(),
    }
}
