//! Which settings the whole cluster is known to run with.

use super::{Place, Report, View};
use crate::agent::protocol::Settings;

/// The new last good settings, once every instance runs with `wanted`, apart from what it has rejected.
pub fn good_settings(view: &View, wanted: &Settings, good: Option<&Settings>) -> Option<Settings> {
    let has_applied = |report: &Report| {
        let hides_what_it_rejects = report.is_from_release_0_1_0() && report.refusal.is_some();
        report.needs_restart == Some(false) && report.closed.is_none() && !hides_what_it_rejects
    };
    let is_settled = |place: &Place| place.is_informed && place.report.as_ref().is_some_and(has_applied);
    if view.places.is_empty() || !view.places.values().all(is_settled) {
        return None;
    }
    let good = good.cloned().unwrap_or_default();
    let mut next = wanted.clone();
    for report in view.reports() {
        for name in &report.rejected_parameters {
            next.parameters.remove(name);
            next.parameters.extend(good.parameters.get(name).map(|value| (name.clone(), value.clone())));
        }
        if report.is_hba_rejected {
            next.hba.clone_from(&good.hba);
        }
    }
    Some(next)
}
