//! The order of a copy's saves and resets, and their steps. Nothing here does I/O.

#[cfg(test)]
mod tests;

use copies_api::{DataContainerStatus, Operation, Reference, Stage};

use crate::protocol::EngineState;

/// The part of a container's status that says which data it has.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Ledger {
    pub epoch: u32,
    pub revision: Option<Reference>,
    pub operation: Option<Operation>,
}

/// What is asked of a container. Nothing in it is being deleted.
#[derive(Clone, Debug, Default)]
pub struct Queue {
    /// Those that have not been told of their end.
    pub requests: Vec<Request>,
    /// Its finished saves.
    pub revisions: Vec<Reference>,
}

#[derive(Clone, Debug)]
pub struct Request {
    pub object: Reference,
    /// In whole seconds, as the API has it.
    pub created: i64,
    pub wish: Wish,
    /// Whether the pool has its record. Only then will it clear up after itself, and run only once.
    pub is_accepted: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Wish {
    Save,
    /// To what was last saved or loaded.
    Reset,
    ToImage,
    Load(String),
}

#[derive(Debug, PartialEq)]
pub enum Step {
    /// Save this in the status.
    Record(Ledger),
    /// Take the snapshot of this name, and then record.
    Save(String, Ledger),
    /// Have the ledger's data served, and see how the engine is.
    Start,
    Rest,
}

impl Ledger {
    pub fn of(status: &DataContainerStatus) -> Self {
        Self { epoch: status.epoch, revision: status.revision.clone(), operation: status.operation.clone() }
    }

    /// Whether the snapshot of this revision is needed, or may yet be taken.
    pub fn pins(&self, uid: &str) -> bool {
        let is_it = |revision: &Option<Reference>| revision.iter().any(|revision| revision.uid == uid);
        is_it(&self.revision)
            || self.operation.iter().any(|operation| match operation.stage {
                Stage::Saving => operation.uid == uid,
                Stage::Holding => is_it(&operation.revision),
                Stage::Loading | Stage::Ended => false,
            })
    }
}

/// `engine` is what the pod has said of the ledger's epoch, if it has been asked.
pub fn next(ledger: &Ledger, queue: &Queue, engine: Option<&EngineState>) -> Step {
    let rest = if engine.is_some() { Step::Rest } else { Step::Start };
    let Some(operation) = &ledger.operation else { return begin(ledger, queue).unwrap_or(rest) };
    let with = |stage, failure| Ledger {
        operation: Some(Operation { stage, failure, ..operation.clone() }),
        ..ledger.clone()
    };
    let fail = |why: &str| Step::Record(with(Stage::Ended, Some(why.into())));
    let request = queue.requests.iter().find(|request| request.object.uid == operation.uid);
    // A request that is missing has been deleted, or has been orphaned or backed up and may return.
    if request.is_none() {
        match operation.stage {
            Stage::Ended => return begin(ledger, queue).unwrap_or(rest),
            // The data is unchanged, so the request can begin again if it returns.
            Stage::Saving | Stage::Holding => {
                return Step::Record(Ledger { operation: None, ..ledger.clone() });
            }
            // An engine that never starts must not hold up the next request.
            Stage::Loading if queue.requests.iter().any(|request| request.is_accepted) => {
                return fail("it was withdrawn while its data was being loaded");
            }
            Stage::Loading => {}
        }
    }
    match (operation.stage, engine) {
        // The next one would replace the record, of which this one has yet to hear.
        (Stage::Ended, _) => rest,
        (Stage::Holding, _) => match &operation.revision {
            Some(target) if operation.revision != ledger.revision && !queue.revisions.contains(target) => {
                fail(&format!("DataRevision {} has been deleted", target.name))
            }
            target => Step::Record(Ledger {
                epoch: ledger.epoch + 1,
                revision: target.clone(),
                ..with(Stage::Loading, None)
            }),
        },
        (_, None | Some(EngineState::Starting)) => Step::Start,
        (Stage::Saving, _) => Step::Save(
            operation.uid.clone(),
            Ledger { revision: request.map(|request| request.object.clone()), ..with(Stage::Ended, None) },
        ),
        (Stage::Loading, Some(EngineState::Serving)) => Step::Record(with(Stage::Ended, None)),
        (Stage::Loading, Some(EngineState::Failed(why))) => {
            fail(&format!("it is loaded, and does not start: {why}"))
        }
    }
}

/// Ends the ledger's operation with a failure, and leaves the data as it is.
pub fn refuse(ledger: &Ledger, why: String) -> Ledger {
    let operation = ledger.operation.clone();
    let operation =
        operation.map(|operation| Operation { stage: Stage::Ended, failure: Some(why), ..operation });
    Ledger { operation, ..ledger.clone() }
}

/// Within one second the API keeps no order. Saves then go first, which loses nothing.
///
/// Nothing begins until every request is accepted. One that is not may have been restored, and turn out to be older,
/// or to be the save that another loads.
fn begin(ledger: &Ledger, queue: &Queue) -> Option<Step> {
    let first = queue.requests.iter().min_by_key(|it| (it.created, it.wish != Wish::Save, &it.object.name));
    let request = first.filter(|_| queue.requests.iter().all(|request| request.is_accepted))?;
    let (stage, revision, failure) = match &request.wish {
        Wish::Save => (Stage::Saving, ledger.revision.clone(), None),
        Wish::Reset => (Stage::Holding, ledger.revision.clone(), None),
        Wish::ToImage => (Stage::Holding, None, None),
        Wish::Load(name) => {
            match queue.revisions.iter().chain(&ledger.revision).find(|it| it.name == *name) {
                Some(revision) => (Stage::Holding, Some(revision.clone()), None),
                None => (Stage::Ended, None, Some(format!("this copy has no saved revision {name}"))),
            }
        }
    };
    let operation = Some(Operation { uid: request.object.uid.clone(), stage, revision, failure });
    Some(Step::Record(Ledger { operation, ..ledger.clone() }))
}
