//! Who may make, change or delete a Binding: only somebody who could have done its work by hand.

use serde::Deserialize;
use windvane::{
    k8s_openapi::api::admissionregistration::v1::ValidatingWebhookConfiguration, prelude::*,
    serde_json::Value,
};
use windvane_inspect::{Inspector, Right};

use crate::{
    admission::{Hook, demand},
    api::{Admission, Binding, Child, ChildKind},
    binding::Bindings,
};

/// On a Binding whose spec no webhook has checked. The webhook checks a restore with the rights of the admin who runs
/// it, and the status is not restored, so without this annotation a restore would admit such a Binding.
const NOT_ADMITTED_ANNOTATION: &str = "discovery.windvane.dev/not-admitted";

/// Fails for a spec that may have been written while the webhook was not installed. The CRD is there before it,
/// and stays after it.
pub async fn ensure_judged(cx: &Context<Bindings>, binding: &Binding) -> Result<()> {
    let guard = cx.require::<ValidatingWebhookConfiguration>(Hook::Guard.name()).await?;
    let (generation, webhook) =
        (binding.metadata.generation.unwrap_or_default(), guard.uid().unwrap_or_default());
    let checked = match cx.status(|status| status.admission.take()) {
        Some(last) if last.generation == generation => last.checked,
        Some(last) if last.generation < generation => last.webhook == webhook,
        // The Binding is new, or has been restored.
        _ => {
            !binding.annotations().contains_key(NOT_ADMITTED_ANNOTATION)
                && binding.creation_timestamp() >= guard.creation_timestamp()
        }
    };
    if checked {
        cx.forget(NOT_ADMITTED_ANNOTATION).await?;
    } else {
        cx.remember(NOT_ADMITTED_ANNOTATION, "true").await?;
    }
    cx.status(|status| status.admission = Some(Admission { generation, webhook, checked }));
    let why =
        "it was written while the operator was not installed, so nobody's rights were checked: make it again";
    if checked { Ok(()) } else { Err(Error::invalid(why).with_reason("NotAdmitted")) }
}

/// `new` is null for a deletion.
pub async fn judge(inspector: &Inspector, new: &Value, old: &Value) -> Result<()> {
    let binding = Binding::deserialize(if new.is_null() { old } else { new })?;
    let (spec, namespace) = (&binding.spec, binding.metadata.namespace.as_deref());
    let (group, resource) = spec.workload.kind.resource();
    demand(inspector, Right { verb: "patch", group, resource, namespace, name: Some(&spec.workload.name) })
        .await?;
    let is_marked = |binding: &Value| !binding["metadata"]["annotations"][NOT_ADMITTED_ANNOTATION].is_null();
    let removes_mark = is_marked(old) && !is_marked(new);
    if new.is_null() || new["spec"] == old["spec"] && !removes_mark {
        return Ok(());
    }

    let child = spec.child.clone().or(spec.source.as_child());
    let get = |group, resource, name| Right { verb: "get", group, resource, namespace, name };
    let group = spec.source.group();
    let kind = inspector
        .kind(&format!("{}.{}", spec.source.kind, if group.is_empty() { "core" } else { group }))
        .ok();
    if kind.is_some_and(|kind| !kind.is_namespaced) {
        return Err(Error::invalid(format_args!(
            "a {} is in no namespace, so it cannot be a source",
            spec.source.kind
        )));
    }
    // A kind that is not installed yet could come to have any plural.
    let plural = kind.map_or("*", |kind| &kind.resource.plural);
    let unknown =
        |error: Error| error.context(format_args!("the cluster has no kind {} yet", spec.source.kind));
    let verdict = demand(inspector, get(group, plural, Some(&spec.source.name))).await;
    verdict.map_err(|error| if kind.is_none() { unknown(error) } else { error })?;

    match &child {
        Some(Child { kind: ChildKind::Secret, name }) => {
            demand(inspector, get("", "secrets", Some(name))).await
        }
        Some(Child { kind: ChildKind::Service, name }) => {
            demand(inspector, get("", "services", Some(name))).await
        }
        // Its status may come to name any of them.
        None => demand(inspector, get("", "secrets", None)).await,
    }
}
