//! One pass of a MachineDeployment: make or delete one Machine.

mod plan;

use hosted_cluster_api::{HostedCluster, Machine, MachineDeployment, MachinePhase, MachineSpec, Worker};
use plan::{Health, Member, Step, Wish};
use serde::{Deserialize, Serialize};
use windvane::{k8s_openapi::apimachinery::pkg::util::intstr::IntOrString, prelude::*, tracing};

use crate::{
    machine,
    record::{self, ANNOTATION},
};

/// How long a restored MachineDeployment waits for its Machines, which a backup tool restores after it.
const RESTORE_GRACE: Duration = Duration::from_secs(300);

#[derive(Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct DeploymentRecord {
    last_number: u32,
    /// How many Machines it has that are not being deleted.
    machines: usize,
}

pub struct Deployments;

#[windvane::reconciler(owns(Machine), reads(HostedCluster))]
impl Reconciler for Deployments {
    type Resource = MachineDeployment;

    async fn reconcile(&self, deployment: &MachineDeployment, cx: &Context<Self>) -> Result<Next> {
        let (spec, machines) = (&deployment.spec, cx.children::<Machine>().await?);
        let cluster = cx.require::<HostedCluster>(&spec.cluster_name).await?;
        let members =
            Vec::from_iter(machines.iter().map(|machine| member(deployment, &cluster, machine, cx)));
        let last = update_record(deployment, &members, cx).await?;
        let count =
            |is: fn(&&Member) -> bool| members.iter().filter(is).count().try_into().unwrap_or(u16::MAX);
        let is_done = cx.status(|status| {
            (status.replicas, status.ready_replicas) =
                (count(|_| true), count(|it| it.health == Health::Ready));
            status.up_to_date_replicas = count(|it| it.is_current && it.health != Health::Leaving);
            [status.replicas, status.ready_replicas, status.up_to_date_replicas] == [spec.replicas; 3]
        });
        if cluster.spec.hibernate || cluster.is_deleted() {
            return Ok(Next::wait(format_args!(
                "HostedCluster {} hibernates, or is being deleted",
                spec.cluster_name
            )));
        }
        // No old machine goes for one that could not join.
        machine::admit(&cluster, spec.template.spec.version)?;

        let make = |name: &str, worker: Worker| {
            Machine::new(name, MachineSpec { cluster_name: spec.cluster_name.clone(), worker })
        };
        for machine in machines.iter().filter(|machine| !machine.is_deleted()) {
            let Worker { version, infrastructure, .. } = machine.spec.worker.clone();
            cx.apply(make(
                &machine.name_any(),
                Worker { version, infrastructure, ..spec.template.spec.clone() },
            ))
            .await?;
        }
        let limits = &spec.strategy.rolling_update;
        let replicas = usize::from(spec.replicas);
        let wish = Wish {
            replicas,
            max_surge: limits
                .max_surge
                .as_ref()
                .map_or(Ok(1), |limit| share(limit, replicas, usize::div_ceil))?,
            max_unavailable: limits
                .max_unavailable
                .as_ref()
                .map_or(Ok(0), |limit| share(limit, replicas, |a, b| a / b))?,
        };
        match plan::next(wish, &members) {
            Step::Create => {
                let name = format!("{}-{}", names::child(&deployment.name_any(), ""), last + 1);
                cx.apply(make(&name, spec.template.spec.clone())).await?;
            }
            Step::Delete(number) => {
                tracing::info!(number, ?wish, ?members, "deleting a machine");
                for (machine, _) in
                    machines.iter().zip(&members).filter(|(_, member)| member.number == number)
                {
                    cx.delete(machine).await?;
                    cx.event("MachineDeleted", machine.name_any());
                }
            }
            Step::Rest if is_done => return Ok(Next::Done),
            Step::Rest => {
                let late = machines
                    .iter()
                    .find(|machine| machine.is_deleted())
                    .or(machines.iter().rfind(|machine| !machine.is_ready()));
                return Ok(Next::wait(
                    late.map_or("its machines are being replaced".into(), Managed::why_not_ready),
                ));
            }
        }
        Ok(Next::poll("its machines are changing", Duration::ZERO))
    }
}

/// Returns the highest number that a Machine has had. After a restore it first waits for the Machines that the
/// deployment had, since each one that it created in their place would use up a fresh host.
async fn update_record(
    deployment: &MachineDeployment,
    members: &[Member],
    cx: &Context<Deployments>,
) -> Result<u32> {
    let recorded: DeploymentRecord = record::read(deployment).unwrap_or_default();
    let reported = cx.status(|status| status.last_number);
    let machines = members.iter().filter(|member| member.health != Health::Leaving).count();
    let deadline = deployment.creation_timestamp().map_or(cx.now(), |created| created.0 + RESTORE_GRACE);
    // A restored object has a record and no status.
    if reported == 0 && members.len() < recorded.machines && cx.now() < deadline {
        cx.wake_by(deadline);
        return Err(Error::waiting(format_args!(
            "{} of its {} Machines have been restored, and it waits for the rest until {deadline}",
            members.len(),
            recorded.machines
        ))
        .with_reason("MachinesMissing"));
    }
    let last_number =
        members.iter().map(|member| member.number).fold(reported.max(recorded.last_number), u32::max);
    let record = DeploymentRecord { last_number, machines };
    cx.remember(ANNOTATION, &record::encode(&deployment.name_any(), &record)?).await?;
    cx.status(|status| status.last_number = last_number);
    Ok(last_number)
}

fn member(
    deployment: &MachineDeployment,
    cluster: &HostedCluster,
    machine: &Machine,
    cx: &Context<Deployments>,
) -> Member {
    let (wanted, own, status) =
        (&deployment.spec.template.spec, &machine.spec.worker, machine::state(machine));
    let endpoint = cluster.status.as_ref().and_then(|status| status.endpoint.as_ref());
    let has_moved = status.endpoint.as_ref().zip(endpoint).is_some_and(|(given, now)| given != now);
    let patience = Duration::from_secs(deployment.spec.replace_after_seconds.into());
    let deadline = status.not_ready_since.map(|since| since.0 + patience);
    deadline.into_iter().filter(|deadline| *deadline > cx.now()).for_each(|deadline| cx.wake_by(deadline));
    let health = match () {
        () if machine.is_deleted() => Health::Leaving,
        () if status.phase == MachinePhase::Pending => Health::Pending,
        () if deadline.is_some_and(|deadline| deadline <= cx.now()) => Health::Failed,
        () if machine.is_ready() => Health::Ready,
        () => Health::Unready,
    };
    Member {
        number: machine
            .name_any()
            .rsplit('-')
            .next()
            .and_then(|number| number.parse().ok())
            .unwrap_or_default(),
        is_current: (own.version, &own.infrastructure) == (wanted.version, &wanted.infrastructure)
            && !has_moved,
        health,
    }
}

fn share(limit: &IntOrString, replicas: usize, divide: fn(usize, usize) -> usize) -> Result<usize> {
    Ok(match limit {
        IntOrString::Int(count) => (*count).try_into()?,
        IntOrString::String(percent) => {
            divide(percent.trim_end_matches('%').parse::<usize>()? * replicas, 100)
        }
    })
}
