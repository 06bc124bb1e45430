//! One pass of a Binding: find the entries, copy them to a Secret, and point the workload at that.

use std::collections::BTreeMap;

use windvane::{
    Object, PARENT_ANNOTATION,
    access::Edits,
    k8s_openapi::api::{
        admissionregistration::v1::ValidatingWebhookConfiguration, apps::v1::DaemonSet, batch::v1::CronJob,
    },
    kube::core::{DynamicObject, ObjectMeta},
    prelude::*,
    serde_json::json,
};

use crate::{
    api::{Binding, Child, ChildKind, WorkloadKind},
    projection::{Projection, SALT_ANNOTATION, salt},
};

/// How many owners a child may be from its source.
const MAX_ANCESTORS: usize = 32;

type Entries = BTreeMap<String, Vec<u8>>;
type Cx = Context<Bindings>;

pub struct Bindings;

#[windvane::reconciler(
    owns(Secret),
    reads(Service, ValidatingWebhookConfiguration, any("*")),
    edits(Deployment, StatefulSet, DaemonSet, CronJob)
)]
impl Reconciler for Bindings {
    type Resource = Binding;

    async fn reconcile(&self, binding: &Binding, cx: &Context<Self>) -> Result<Next> {
        crate::guard::ensure_judged(cx, binding).await?;
        let spec = &binding.spec;
        let mut entries = entries(cx, binding).await?;
        entries.entry("type".into()).or_insert(spec.source.kind.to_lowercase().into());
        entries.extend(spec.type_.iter().map(|type_| ("type".into(), type_.clone().into())));
        let names = Vec::from_iter(entries.keys().cloned());
        // No pod could start.
        if let Some((variable, entry)) = spec.env.iter().flatten().find(|(_, entry)| !names.contains(entry)) {
            return Ok(Next::wait(format_args!(
                "{variable} needs the entry {entry:?}, and the source has {}",
                names.join(", ")
            )));
        }

        let mut secret = build::secret(&names::child(&binding.name_any(), "bound"), entries);
        if let Some(existing) = cx.child::<Secret>(secret.name_any()).await? {
            secret.annotations_mut().insert(SALT_ANNOTATION.into(), salt(&existing));
        }
        let secret = cx.apply(secret).await?;
        cx.status(|status| (status.secret, status.entries) = (Some(secret.name_any()), names));
        let projection = &Projection { binding, secret: &secret };
        match spec.workload.kind {
            WorkloadKind::Deployment => project::<Deployment>(cx, projection).await?,
            WorkloadKind::StatefulSet => project::<StatefulSet>(cx, projection).await?,
            WorkloadKind::DaemonSet => project::<DaemonSet>(cx, projection).await?,
            WorkloadKind::CronJob => project::<CronJob>(cx, projection).await?,
        }
        // A new Secret's UID is known only now. The next reconcile records it as the salt.
        let has_salt = secret.annotations().contains_key(SALT_ANNOTATION);
        Ok(if has_salt { Next::Done } else { Next::After(Duration::ZERO) })
    }

    async fn cleanup(&self, binding: &Binding, cx: &Context<Self>) -> Result<Next> {
        // The bound Secret stays, so the workload goes on using it.
        if cx.deletion_policy() == Some(PropagationPolicy::Orphan) {
            return Ok(Next::Done);
        }
        let name = &binding.spec.workload.name;
        match binding.spec.workload.kind {
            WorkloadKind::Deployment => cx.withdraw::<Deployment>(name).await?,
            WorkloadKind::StatefulSet => cx.withdraw::<StatefulSet>(name).await?,
            WorkloadKind::DaemonSet => cx.withdraw::<DaemonSet>(name).await?,
            WorkloadKind::CronJob => cx.withdraw::<CronJob>(name).await?,
        }
        Ok(Next::Done)
    }
}

async fn project<K: Object>(cx: &Cx, projection: &Projection<'_>) -> Result<()>
where
    Bindings: Edits<K> + windvane::access::Reads<K>,
{
    let name = &projection.binding.spec.workload.name;
    projection.check(&json!(cx.require::<K>(name).await?))?;
    cx.edit::<K>(name, |workload| projection.fields(&json!(workload))).await?;
    Ok(())
}

async fn entries(cx: &Cx, binding: &Binding) -> Result<Entries> {
    let (spec, source) = (&binding.spec, &binding.spec.source);
    let Child { kind, name } = match (&spec.child, source.as_child()) {
        (None, Some(itself)) => itself,
        (child, _) => {
            let kind = cx.kind(&source.api_version, &source.kind).await?;
            if !kind.is_namespaced() {
                return Err(Error::invalid(format_args!(
                    "a {kind} is in no namespace, so it cannot be a source"
                )));
            }
            let object = cx.get_dynamic(&kind, &source.name).await?;
            let object = object
                .ok_or_else(|| Error::waiting(format_args!("there is no {kind} {} yet", source.name)))?;
            match child {
                Some(child) => verify(cx, child, &object, source.group()).await.map(|()| child.clone())?,
                None => {
                    let name = object.data["status"]["binding"]["name"].as_str();
                    let unset =
                        || Error::waiting(format_args!("{kind} {} has no status.binding yet", source.name));
                    Child { kind: ChildKind::Secret, name: name.ok_or_else(unset)?.into() }
                }
            }
        }
    };
    Ok(match kind {
        ChildKind::Secret => cx
            .require::<Secret>(name)
            .await?
            .data
            .into_iter()
            .flatten()
            .map(|(key, value)| (key, value.0))
            .collect(),
        ChildKind::Service => {
            let ports =
                cx.require::<Service>(&name).await?.spec.and_then(|spec| spec.ports).unwrap_or_default();
            let named =
                ports.iter().filter_map(|port| Some((format!("port-{}", port.name.as_ref()?), port.port)));
            let ports = ports.first().map(|port| ("port".into(), port.port)).into_iter().chain(named);
            let host = names::service_host(&name, binding);
            ports
                .map(|(key, port)| (key, port.to_string().into()))
                .chain([("host".into(), host.into())])
                .collect()
        }
    })
}

/// Walks up from the child, which costs less than searching down from the source.
async fn verify(cx: &Cx, child: &Child, source: &DynamicObject, group: &str) -> Result<()> {
    let kind = source.types.as_ref().map_or("", |types| &types.kind);
    let identity = [group, kind, &source.namespace().unwrap_or_default(), &source.name_any()].join("/");
    let mut pending: Vec<ObjectMeta> = vec![match child.kind {
        ChildKind::Secret => cx.require::<Secret>(&child.name).await?.metadata,
        ChildKind::Service => cx.require::<Service>(&child.name).await?.metadata,
    }];
    for _ in 0..MAX_ANCESTORS {
        let Some(ObjectMeta { annotations, owner_references, .. }) = pending.pop() else { break };
        // The SDK's retained children have no owner.
        if annotations.is_some_and(|all| all.get(PARENT_ANNOTATION) == Some(&identity)) {
            return Ok(());
        }
        for owner in owner_references.into_iter().flatten() {
            if source.metadata.uid.as_ref() == Some(&owner.uid) {
                return Ok(());
            }
            let above = cx.get_dynamic(&cx.kind(&owner.api_version, &owner.kind).await?, &owner.name).await?;
            pending.extend(
                above.map(|above| above.metadata).filter(|above| above.uid.as_ref() == Some(&owner.uid)),
            );
        }
    }
    let why =
        format!("{:?} {} is not among the children of {kind} {}", child.kind, child.name, source.name_any());
    Err(Error::invalid(why).with_reason("NotAChild"))
}
