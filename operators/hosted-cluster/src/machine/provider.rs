//! What a source of hosts must do.

use std::net::IpAddr;

use async_trait::async_trait;
use hosted_cluster_api::{Machine, Version};
use windvane::{Result, prelude::Error};

use super::Cx;
use crate::ssh;

/// Each method is called until it succeeds, and again if the operator dies just after. One that must wait says so
/// with [`Error::waiting`].
#[async_trait]
pub trait Provider: Send + Sync {
    /// Looks for a host that is held for a Machine of this name and cluster, and names it in the machine's
    /// status. Returns whether there is one. A Machine that is re-created from its manifest finds its host so.
    async fn find_own(&self) -> Result<bool>;

    /// The same by the addresses of the machine's Node, for when no record says which host the machine had.
    async fn find_at(&self, addresses: &[IpAddr]) -> Result<bool>;

    /// Returns the addresses of the machine's host, if the machine's kubelet is installed there already.
    async fn installed(&self) -> Result<Option<Vec<String>>>;

    /// Gets the machine a host that no other cluster has had, and names it in the machine's status.
    async fn acquire(&self) -> Result<()>;

    /// Starts a kubelet there, and returns the host's addresses.
    async fn install(&self, join: &Join) -> Result<Vec<String>>;

    /// Returns once the host is no longer the machine's.
    async fn release(&self) -> Result<()>;
}

/// All that a kubelet needs.
pub struct Join {
    pub node: String,
    pub version: Version,
    /// Below it is `v<version>/bin/linux/<architecture>/kubelet`.
    pub releases: String,
    pub authority: String,
    /// With a bootstrap token.
    pub kubeconfig: String,
    /// A KubeletConfiguration, but for what depends on the host.
    pub settings: String,
}

pub fn of<'a>(machine: &'a Machine, cx: &'a Cx) -> Result<Box<dyn Provider + 'a>> {
    match &machine.spec.worker.infrastructure.ssh {
        Some(pool) => Ok(Box::new(ssh::Pool { machine, pool, cx })),
        None => Err(Error::invalid("its infrastructure names no provider")),
    }
}
