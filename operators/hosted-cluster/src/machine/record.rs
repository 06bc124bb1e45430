//! A Machine's cluster, host and phase, which are kept in its record as well as in its status.

use hosted_cluster_api::{Machine, MachinePhase, MachineStatus};
use windvane::prelude::*;

use super::Cx;
use crate::record::{self, ANNOTATION};

/// The state of a Machine, also of one that was restored and has not been reconciled since.
pub fn state(machine: &Machine) -> MachineStatus {
    let reported = machine.status.clone().unwrap_or_default().fields;
    // Phases only advance, so the later phase is the newer state.
    let recorded = record::read::<MachineStatus>(machine).filter(|recorded| recorded.phase > reported.phase);
    let mut state = recorded.unwrap_or(reported);
    state.id = state.id.or(machine.uid());
    state
}

/// Copies the status to the record, while the Machine has a host. `Releasing` is not recorded, since a restore
/// does not bring back the deletion that caused it.
pub async fn save(machine: &Machine, cx: &Cx) -> Result<()> {
    let state = cx.status(|status| MachineStatus { not_ready_since: None, ..status.clone() });
    if matches!(state.phase, MachinePhase::Pending | MachinePhase::Releasing) {
        return Ok(());
    }
    cx.remember(ANNOTATION, &record::encode(&machine.name_any(), &state)?).await
}
