//! When clients are let in.

use windvane::names;

use super::{Duty, Instance};
use crate::agent::{
    lease::{self, Basis},
    protocol::{Closed, Report, Standing},
};

impl Instance {
    /// PostgreSQL starts closed unless it has served this data with the same image and `pg_hba` before. A new image may
    /// have other collations, and a `pg_hba` that cannot be loaded would keep it from starting.
    pub(super) fn why_closed(&self, standing: &Standing, duty: Duty) -> Option<Closed> {
        let has_served = self.disk.memo().served_with.as_ref() == Some(&self.image_and_hba(standing));
        let verdict = self.running.as_ref().and_then(|running| running.collations.clone());
        let has_expired =
            |basis: Basis| basis.lease_end(&self.inbox.borrow()).is_none_or(|end| end < lease::clock());
        let lacks_lease = self.lease_basis(standing, duty).is_some_and(has_expired);
        verdict
            .unwrap_or((!has_served).then_some(Closed::Starting))
            .or(lacks_lease.then_some(Closed::NoLease))
    }

    /// Records whether the next start may let clients in at once.
    pub(super) fn remember_access(&mut self, standing: &Standing, report: &Report) {
        let served_with = match report.closed {
            None if report.needs_restart.is_some() && !report.is_hba_rejected => {
                Some(self.image_and_hba(standing))
            }
            Some(Closed::Collations(_) | Closed::Reindexing(_)) => None,
            _ => return,
        };
        // On a full volume, it is tried again at the next turn.
        let _ = self.disk.note(|memo| memo.served_with = served_with);
    }

    fn image_and_hba(&self, standing: &Standing) -> String {
        names::digest(format!("{}\n{}", self.image, standing.settings.hba.join("\n")))
    }

    pub(super) fn arm_watchdog(&self, standing: &Standing, duty: Duty) {
        if let Some(running) = &self.running {
            running.watchdog.guard(self.lease_basis(standing, duty).filter(|_| running.may_have_clients));
        }
    }

    /// `None` if this instance needs no lease.
    fn lease_basis(&self, standing: &Standing, duty: Duty) -> Option<Basis> {
        let leading = self.running.as_ref().and_then(|running| running.leading.as_ref());
        let replies = leading.into_iter().flat_map(|leading| leading.lease_replies.clone());
        (duty == Duty::Lead && standing.needs_lease)
            .then(|| Basis { ledger: standing.ledger.clone(), replies: replies.collect() })
    }
}
