//! The reconciler of SshHosts: it gives a host to a Machine, and cleans the host when the Machine has left.

use hosted_cluster_api::{Machine, MachinePhase, Reference, SshHost};
use windvane::{kube::api::PropagationPolicy, prelude::*, tracing};

use super::{
    inspect,
    plan::{self, Candidate, Found, HostRecord},
    record,
    shell::Shell,
};
use crate::{
    keys, machine,
    teardown::{HostStep, ObservedHost, plan_host},
};

const BY_HOST: Index<Machine> = Index::new("host", |machine| Vec::from_iter(machine::state(machine).host));
const CHECK_AGAIN: Duration = Duration::from_secs(60);
const TRY_AGAIN: Duration = Duration::from_secs(10);

pub struct Hosts;

pub type Cx = Context<Hosts>;

/// What has become of the Machine that a host's record names.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Holder {
    /// The record names none.
    Nobody,
    /// It may have pods on the host.
    Present,
    /// Its node has been drained.
    Releasing,
    /// It was orphaned, or has not been restored yet. Its node may well have pods.
    Missing,
}

#[windvane::reconciler(owns(ConfigMap), reads(Machine, Secret))]
impl Reconciler for Hosts {
    type Resource = SshHost;

    async fn reconcile(&self, host: &SshHost, cx: &Context<Self>) -> Result<Next> {
        let mut state = HostState::load(host, cx).await?;
        if state.holder == Holder::Releasing {
            state.release()?;
        }
        state.save().await?;
        let visited = async {
            let shell = Shell::open(host, cx).await?;
            state.maintain(&shell).await?;
            state.grant(&shell).await
        };
        visited
            .await
            .map_err(|error| if error.is_outdated() { error } else { error.retry_after(TRY_AGAIN) })?;

        match &state.record.status.machine {
            Some(machine) if state.holder == Holder::Missing => Err(Error::poll(
                format_args!(
                    "the host still runs the node of Machine {}, which does not exist: restore that Machine or \
                     apply it again, or delete this SshHost to have the host wiped",
                    machine.name
                ),
                CHECK_AGAIN,
            )
            .with_reason("MachineMissing")),
            _ => Ok(Next::After(CHECK_AGAIN)),
        }
    }

    async fn cleanup(&self, host: &SshHost, cx: &Context<Self>) -> Result<Next> {
        let mut state = HostState::load(host, cx).await?;
        let in_use = |why| Err(Error::waiting(why).with_reason("InUse"));
        let mut was_visited = false;
        loop {
            state.save().await?;
            let status = &state.record.status;
            let observed = ObservedHost {
                is_orphaned: cx.deletion_policy() == Some(PropagationPolicy::Orphan),
                is_held: status.machine.is_some(),
                is_machine_present: state.holder == Holder::Present,
                is_dirty: status.dirty,
                has_tenant: status.used_by.is_some(),
                was_visited,
            };
            match plan_host(observed) {
                HostStep::Keep => return Ok(Next::Done),
                HostStep::WaitForMachine => return in_use("it stays until its Machine is deleted"),
                HostStep::Release => state.release()?,
                HostStep::Visit => {
                    was_visited = true;
                    match async { state.maintain(&Shell::open(host, cx).await?).await }.await {
                        Err(error) if error.is_outdated() => return Err(error),
                        Err(error) if state.record.status.dirty => cx.warning("NotCleaned", error),
                        _ => {}
                    }
                }
                HostStep::WaitForReinstall => {
                    return in_use("it stays until `freshAfter` is its `status.lastUse`");
                }
                HostStep::DeleteRecord => return record::delete(host, cx).await.map(|()| Next::Done),
            }
        }
    }
}

/// One host, during one reconcile.
struct HostState<'a> {
    host: &'a SshHost,
    cx: &'a Cx,
    record: HostRecord,
    holder: Holder,
    /// The oldest Machine comes first.
    candidates: Vec<Candidate>,
}

impl<'a> HostState<'a> {
    async fn load(host: &'a SshHost, cx: &'a Cx) -> Result<Self> {
        let mut machines = cx.list(Query::all().indexed(&BY_HOST, &host.name_any())).await?;
        machines.sort_by_key(|machine| (machine.creation_timestamp(), machine.name_any()));
        let candidates = Vec::from_iter(machines.iter().filter_map(candidate));
        let record = record::load(host, &candidates, cx).await?;
        let holder = match &record.status.machine {
            Some(machine) => holder(machine, cx).await?,
            None => Holder::Nobody,
        };
        Ok(Self { host, cx, record, holder, candidates })
    }

    async fn save(&mut self) -> Result<()> {
        self.record.confirm_reinstall(self.host.spec.fresh_after.as_deref());
        record::save(self.host, &self.record, self.cx).await
    }

    fn release(&mut self) -> Result<()> {
        if self.holder != Holder::Nobody {
            tracing::info!(holder = ?self.holder, status = ?self.record.status, "the host is released");
        }
        self.record.release(new_word()?);
        self.holder = Holder::Nobody;
        Ok(())
    }

    /// Checks the record against the host, cleans the host if that is due, and keeps its marker up to date.
    /// Fails if a host that no Machine has is unfit to become a node.
    async fn maintain(&mut self, shell: &Shell) -> Result<()> {
        let is_verified = self.record.verified_for == self.host.uid();
        let is_marked = self.record.marker_digest.is_some() || self.record.is_tenant_unknown();
        if self.holder == Holder::Present && is_verified && is_marked {
            return Ok(());
        }
        let found = inspect(shell).await?;
        if !is_verified {
            self.verify(&found)?;
        }
        if self.record.status.machine.is_none() {
            self.record.rejoin(&found, &self.candidates);
            self.holder = if self.record.status.machine.is_some() { Holder::Present } else { Holder::Nobody };
        }
        // The Machine was deleted just as it was given the host, so there is no node to keep.
        if self.holder == Holder::Missing && found.node.is_none() {
            self.release()?;
        }
        self.save().await?;

        if self.holder == Holder::Nobody {
            if self.record.status.dirty {
                tracing::info!(status = ?self.record.status, "wiping the host");
                shell.run(include_str!("clean.sh"), &[]).await?;
                self.record.status.dirty = false;
                self.save().await?;
            }
            shell.run(include_str!("check.sh"), &[]).await?;
        }
        if self.record.needs_marker(&found) {
            self.write_marker(shell).await?;
        }
        Ok(())
    }

    fn verify(&mut self, found: &Found) -> Result<()> {
        if !self.record.is_current(found) {
            tracing::warn!(
                status = ?self.record.status,
                has_marker = found.marker.is_some(),
                node = ?found.node,
                "the host does not match its record"
            );
            self.record.quarantine(found, new_word()?);
            self.cx.warning(
                "TenantUnknown",
                "a tenant may have had root on this host: reinstall it, and set `freshAfter` to `status.lastUse`",
            );
        }
        self.record.verified_for = self.host.uid();
        Ok(())
    }

    /// Gives a free host to the oldest Machine that asks for it and may have it.
    async fn grant(&mut self, shell: &Shell) -> Result<()> {
        let status = &self.record.status;
        let may_have = |candidate: &&Candidate| {
            candidate.phase == MachinePhase::Pending && plan::is_open_to(status, Some(&candidate.cluster))
        };
        match self.candidates.iter().find(may_have) {
            Some(candidate) if status.machine.is_none() => self.record.grant(candidate),
            _ => return Ok(()),
        }
        self.holder = Holder::Present;
        self.write_marker(shell).await
    }

    async fn write_marker(&mut self, shell: &Shell) -> Result<()> {
        let label = plan::marker_label(self.record.status.used_by.as_ref());
        // All markers have one length, so that each overwrites the whole of the last.
        let marker = format!("{label:32} {}", hex::encode(keys::random::<16>()?));
        shell.run(include_str!("mark.sh"), &[("marker", &marker)]).await?;
        self.record.marker_digest = Some(names::digest(&marker));
        self.save().await
    }
}

fn candidate(machine: &Machine) -> Option<Candidate> {
    let state = machine::state(machine);
    if state.phase == MachinePhase::Pending && machine.is_deleted() {
        return None;
    }
    let reference = Reference { name: machine.name_any(), uid: state.id? };
    Some(Candidate { machine: reference, cluster: state.cluster?, phase: state.phase })
}

async fn holder(recorded: &Reference, cx: &Cx) -> Result<Holder> {
    let holder_in = |machine: Option<Machine>| {
        let state = machine.as_ref().map(machine::state);
        match state.filter(|state| state.id.as_ref() == Some(&recorded.uid)) {
            None => Holder::Missing,
            Some(state) if state.phase == MachinePhase::Releasing => Holder::Releasing,
            Some(_) => Holder::Present,
        }
    };
    match holder_in(cx.get(&recorded.name).await?) {
        Holder::Present => Ok(Holder::Present),
        _ => Ok(holder_in(cx.fetch(&recorded.name).await?)),
    }
}

/// A value for `status.lastUse` that no `freshAfter` has yet.
pub fn new_word() -> Result<String> {
    Ok(format!("use-{}", hex::encode(keys::random::<4>()?)))
}
