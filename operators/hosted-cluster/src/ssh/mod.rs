//! The first provider: a pool of hosts that are reached by SSH.
//!
//! A Machine asks for a host in its own status. The host's own pass grants that to one of those who ask, and
//! later cleans the host, so that one object decides about each host, and goes on trying when the Machine is gone.

mod shell;

use async_trait::async_trait;
use hosted_cluster_api::{Machine, MachinePhase, Reference, SshHost, SshHostStatus, SshPool};
use shell::Shell;
use windvane::prelude::*;

use crate::machine::{Cx, Join, Provider};

const BY_HOST: Index<Machine> =
    Index::new("host", |machine| machine.status.iter().filter_map(|it| it.host.clone()).collect());
const CHECK_AGAIN: Duration = Duration::from_secs(60);
const TRY_AGAIN: Duration = Duration::from_secs(10);

/// A Machine's side.
pub struct Pool<'a> {
    pub machine: &'a Machine,
    pub pool: &'a SshPool,
    pub cx: &'a Cx,
}

#[async_trait]
impl Provider for Pool<'_> {
    async fn acquire(&self) -> Result<()> {
        let (cx, wanted) = (self.cx, self.pool.match_labels.iter().flatten());
        let (asked, cluster) = cx.status(|status| (status.host.clone(), status.cluster.clone()));
        let mut hosts = cx.list(Query::<SshHost>::all()).await?;
        if let Some(own) = hosts.iter().find(|host| self.has(host)) {
            cx.status(|status| status.host = Some(own.name_any()));
            return Ok(());
        }
        hosts.retain(|host| {
            wanted.clone().all(|(key, value)| host.labels().get(key) == Some(value)) && !host.is_deleted()
        });
        let (all, status) = (hosts.len(), |host: &SshHost| host.status.clone().unwrap_or_default().fields);
        hosts.retain(|host| status(host).machine.is_none());
        let idle = hosts.len();
        hosts.retain(|host| is_open_to(&status(host), cluster.as_ref()));
        // A tenant who has a machine replaced should not gain another host by that.
        let rank = |it: &&SshHost| {
            (status(it).used_by.is_none(), Some(it.name_any()) != asked, status(it).uses, it.name_any())
        };
        let best = hosts.iter().filter(|host| host.is_ready()).min_by_key(rank);
        cx.status(|status| status.host = best.map(ResourceExt::name_any));
        let why = match (best, hosts.first()) {
            (Some(host), _) => {
                return Err(Error::waiting(format_args!("it asks for SshHost {}", host.name_any())));
            }
            (None, Some(unfit)) => unfit.why_not_ready(),
            (None, None) => {
                format!("of {all} that match, {} are in use, and {idle} must be made fresh", all - idle)
            }
        };
        Err(Error::waiting(format_args!("no host is free: {why}")).with_reason("NoHost"))
    }

    async fn install(&self, join: &Join) -> Result<Vec<String>> {
        let host = self.host().await?.ok_or_else(|| Error::failed("it has lost its host"))?;
        let variables = [
            ("node", &*join.node),
            ("release", &format!("{}/v{}", join.releases, join.version)),
            ("authority", &join.authority),
            ("kubeconfig", &join.kubeconfig),
            ("settings", &join.settings),
        ];
        let printed =
            async { Shell::open(&host, self.cx).await?.run(include_str!("join.sh"), &variables).await };
        let printed =
            printed.await.map_err(|error| error.context(format_args!("SshHost {}", host.name_any())))?;
        let addresses = printed.split_whitespace().filter(|word| word.parse::<std::net::IpAddr>().is_ok());
        Ok(addresses.take(64).map(Into::into).collect())
    }

    async fn release(&self) -> Result<()> {
        self.host().await?.map_or(Ok(()), |host| {
            Err(Error::waiting(format_args!("SshHost {} is being cleaned", host.name_any())))
        })
    }
}

impl Pool<'_> {
    fn has(&self, host: &SshHost) -> bool {
        host.status.iter().any(|status| status.machine == Some(Reference::to(self.machine)))
    }

    async fn host(&self) -> Result<Option<SshHost>> {
        let Some(name) = self.cx.status(|status| status.host.clone()) else { return Ok(None) };
        Ok(self.cx.get(name).await?.filter(|host| self.has(host)))
    }
}

/// A tenant has had root on a host that it has used.
fn is_open_to(host: &SshHostStatus, cluster: Option<&Reference>) -> bool {
    host.used_by.is_none() || host.used_by.as_ref() == cluster
}

/// A host's side.
pub struct Hosts;

#[windvane::reconciler(reads(Machine, Secret))]
impl Reconciler for Hosts {
    type Resource = SshHost;

    async fn reconcile(&self, host: &SshHost, cx: &Context<Self>) -> Result<Next> {
        let is_held = is_held(cx).await?;
        let visited = visit(host, is_held, cx).await;
        if is_held {
            return visited.map(|()| Next::After(CHECK_AGAIN));
        }
        take_back(host, cx);
        visited?;

        let mut asking = cx.list(Query::all().indexed(&BY_HOST, &host.name_any())).await?;
        asking.sort_by_key(|machine| (machine.creation_timestamp(), machine.name_any()));
        let asking = asking
            .iter()
            .filter(|machine| !machine.is_deleted())
            .filter_map(|machine| Some((machine, machine.status.as_ref()?)));
        cx.status(|status| {
            let mut asking =
                asking.filter(|(_, asker)| asker.phase == MachinePhase::Pending && asker.cluster.is_some());
            if let Some((machine, asker)) =
                asking.find(|(_, asker)| is_open_to(status, asker.cluster.as_ref()))
            {
                (status.machine, status.used_by, status.dirty) =
                    (Some(Reference::to(machine)), asker.cluster.clone(), true);
            }
        });
        Ok(Next::After(CHECK_AGAIN))
    }

    /// One that does not answer is given up.
    async fn cleanup(&self, host: &SshHost, cx: &Context<Self>) -> Result<Next> {
        if is_held(cx).await? {
            return Err(Error::waiting("it stays until its Machine is deleted").with_reason("InUse"));
        }
        take_back(host, cx);
        if cx.status(|status| status.dirty)
            && let Err(error) = visit(host, false, cx).await
        {
            cx.warning("NotCleaned", error);
        }
        // Made again, it would pass for fresh.
        match cx.status(|status| status.used_by.is_some()) {
            true => {
                Err(Error::waiting("it stays until `freshAfter` is its `status.lastUse`")
                    .with_reason("InUse"))
            }
            false => Ok(Next::Done),
        }
    }
}

fn take_back(host: &SshHost, cx: &Context<Hosts>) {
    cx.status(|status| {
        if let Some(machine) = status.machine.take() {
            (status.uses, status.last_use) =
                (status.uses + 1, Some(format!("use-{}", &names::digest(machine.uid)[..8])));
        }
        status.used_by.take_if(|_| status.last_use.is_some() && host.spec.fresh_after == status.last_use);
    });
}

/// Whether a Machine has it, and may still have pods on it.
async fn is_held(cx: &Context<Hosts>) -> Result<bool> {
    let Some(holder) = cx.status(|status| status.machine.clone()) else { return Ok(false) };
    let holds = |machine: Option<Machine>| {
        let machine =
            machine.filter(|machine| Reference::to(machine) == holder).and_then(|machine| machine.status);
        machine.is_some_and(|status| status.phase != MachinePhase::Releasing)
    };
    Ok(holds(cx.get(&holder.name).await?) || holds(cx.fetch(&holder.name).await?))
}

/// Cleans it if it is due, and sees whether it is fit.
async fn visit(host: &SshHost, is_held: bool, cx: &Context<Hosts>) -> Result<()> {
    let work = async {
        let shell = Shell::open(host, cx).await?;
        if is_held {
            return Ok(());
        }
        if cx.status(|status| status.dirty) {
            shell.run(include_str!("clean.sh"), &[]).await?;
            cx.status(|status| status.dirty = false);
        }
        shell.run(include_str!("check.sh"), &[]).await.map(drop)
    };
    work.await.map_err(|error: Error| error.retry_after(TRY_AGAIN))
}
