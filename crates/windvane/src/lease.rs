//! Whether somebody else's Lease still holds. No clock is compared with another machine's: a Lease has
//! run out once it has been *seen* to stay the same for its whole duration.

use std::time::Duration;

use k8s_openapi::api::coordination::v1::Lease;
use tokio::time::Instant;

/// The version of a Lease as it was last read, and since when it has been that.
#[derive(Default)]
pub(crate) struct Sighting(Option<(Option<String>, Instant)>);

impl Sighting {
    /// Whether the Lease has ever been read.
    pub fn is_new(&self) -> bool {
        self.0.is_none()
    }

    /// Notes a reading. `usual` is the duration of a Lease that states none, as one that is absent.
    pub fn has_run_out(&mut self, lease: &Lease, usual: Duration) -> bool {
        let version = &lease.metadata.resource_version;
        self.0.take_if(|(seen, _)| seen != version);
        let (_, since) = self.0.get_or_insert_with(|| (version.clone(), Instant::now()));
        let theirs = lease.spec.as_ref().and_then(|spec| u64::try_from(spec.lease_duration_seconds?).ok());
        since.elapsed() >= theirs.map_or(usual, Duration::from_secs)
    }
}

pub(crate) fn holder(lease: &Lease) -> Option<&str> {
    lease.spec.as_ref()?.holder_identity.as_deref().filter(|holder| !holder.is_empty())
}
