//! The first provider: a pool of hosts that are reached by SSH.
//!
//! A Machine asks for a host in its own status. The host's own pass grants that to one of those who ask, and
//! later cleans the host, so that one object decides about each host, and goes on trying when the Machine is gone.

mod host;
mod plan;
mod record;
mod shell;

use std::net::IpAddr;

use async_trait::async_trait;
pub use host::Hosts;
use hosted_cluster_api::{Machine, Reference, SshHost, SshPool};
use plan::{Found, is_open_to, unknown_tenant};
use shell::Shell;
use windvane::prelude::*;

use crate::machine::{Cx, Join, Provider};

/// How many of a host's addresses are read.
const MAX_ADDRESSES: usize = 64;

/// A Machine's side.
pub struct Pool<'a> {
    pub machine: &'a Machine,
    pub pool: &'a SshPool,
    pub cx: &'a Cx,
}

#[async_trait]
impl Provider for Pool<'_> {
    async fn find_own(&self) -> Result<bool> {
        let cluster = self.cx.status(|status| status.cluster.clone());
        let is_of_cluster = |tenant: &Reference| match &cluster {
            Some(cluster) => tenant == cluster,
            None => tenant.name == self.machine.spec.cluster_name,
        };
        for host in self.cx.list(Query::<SshHost>::all()).await? {
            let tenant = host.status.as_ref().and_then(|status| status.used_by.clone()).filter(is_of_cluster);
            if (self.has(&host) || tenant.is_some()) && self.take_over(&host) {
                self.cx.status(|status| status.cluster = cluster.or(tenant));
                return Ok(true);
            }
        }
        Ok(false)
    }

    async fn find_at(&self, addresses: &[IpAddr]) -> Result<bool> {
        for host in self.cx.list(Query::<SshHost>::all()).await? {
            if host.status.iter().all(|status| status.used_by != Some(unknown_tenant())) {
                continue;
            }
            let resolved = tokio::net::lookup_host((host.spec.address.trim(), host.spec.port)).await;
            if resolved.into_iter().flatten().any(|own| addresses.contains(&own.ip())) {
                // The host's own reconciler decides, by the name of the node that is installed there.
                self.cx.status(|status| status.host = Some(host.name_any()));
                return Ok(self.take_over(&host));
            }
        }
        self.cx.status(|status| status.host = None);
        Ok(false)
    }

    async fn installed(&self) -> Result<Option<Vec<String>>> {
        let host = self.require_host().await?;
        let found = async { inspect(&Shell::open(&host, self.cx).await?).await };
        let found =
            found.await.map_err(|error| error.context(format_args!("SshHost {}", host.name_any())))?;
        Ok((found.node == Some(self.machine.name_any())).then_some(found.addresses))
    }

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
        let host = self.require_host().await?;
        let cluster = self.cx.status(|status| status.cluster.clone());
        if host.status.iter().any(|status| status.used_by != cluster) {
            return Err(Error::failed(format_args!(
                "another tenant may have had root on SshHost {}, so it is given no token",
                host.name_any()
            )));
        }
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
        Ok(addresses(&printed))
    }

    async fn release(&self) -> Result<()> {
        let Some(host) = self.named_host().await? else { return Ok(()) };
        // A restored SshHost does not name its Machine until it has been reconciled.
        let is_reported = host.status.iter().any(|status| status.condition("Ready").is_some());
        if self.has(&host) || !is_reported {
            return Err(Error::waiting(format_args!("SshHost {} is being cleaned", host.name_any())));
        }
        Ok(())
    }
}

impl Pool<'_> {
    fn has(&self, host: &SshHost) -> bool {
        let id = self.cx.status(|status| status.id.clone());
        self.namesake_on(host).is_some_and(|holder| Some(&holder.uid) == id.as_ref())
    }

    /// The Machine that has a host, if it is this Machine or an earlier one of the same name.
    fn namesake_on<'h>(&self, host: &'h SshHost) -> Option<&'h Reference> {
        host.status.as_ref()?.machine.as_ref().filter(|holder| holder.name == self.machine.name_any())
    }

    /// Takes the place of the Machine of this name that has a host. Returns whether there is one.
    fn take_over(&self, host: &SshHost) -> bool {
        let Some(holder) = self.namesake_on(host) else { return false };
        self.cx.status(|status| {
            status.id = Some(holder.uid.clone());
            status.host = Some(host.name_any());
        });
        true
    }

    async fn named_host(&self) -> Result<Option<SshHost>> {
        match self.cx.status(|status| status.host.clone()) {
            Some(name) => self.cx.get(name).await,
            None => Ok(None),
        }
    }

    async fn require_host(&self) -> Result<SshHost> {
        let host = self.named_host().await?.filter(|host| self.has(host));
        host.ok_or_else(|| Error::failed("it has lost its host"))
    }
}

async fn inspect(shell: &Shell) -> Result<Found> {
    let printed = shell.run(include_str!("inspect.sh"), &[]).await?;
    let value = |prefix: &str| {
        let value = printed.lines().find_map(|line| line.strip_prefix(prefix))?;
        (!value.is_empty()).then(|| value.to_owned())
    };
    let addresses = addresses(&value("addresses=").unwrap_or_default());
    Ok(Found { marker: value("marker="), node: value("node="), addresses })
}

fn addresses(printed: &str) -> Vec<String> {
    let addresses = printed.split_whitespace().filter(|word| word.parse::<IpAddr>().is_ok());
    addresses.take(MAX_ADDRESSES).map(Into::into).collect()
}
