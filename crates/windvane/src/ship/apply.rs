//! Putting manifests into a cluster, and taking them out.

use std::time::Duration;

use k8s_openapi::{
    api::{
        authorization::v1::{ResourceAttributes, SubjectAccessReview, SubjectAccessReviewSpec},
        rbac::v1::PolicyRule,
    },
    apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition,
};
use kube::{
    Api, Client, ResourceExt,
    api::{DeleteParams, DynamicObject, ListParams, Patch, PatchParams, PostParams, Preconditions},
    core::{ApiResource, GroupVersionKind},
};
use serde::Deserialize;
use serde_json::json;
use tokio::time::{Instant, sleep};

use super::{INSTALLED_IN_LABEL, Manifests, PART_OF_LABEL, Part};
use crate::{
    Error, Result,
    kind::gvk,
    webhook::{CONFIGURATION_ANNOTATION, configuration_name},
};

const MANAGER: &str = "windvane";
const DEADLINE: Duration = Duration::from_secs(60);
const POLL: Duration = Duration::from_millis(50);
const HELM_RELEASE: &str = "meta.helm.sh/release-name";
const RBAC: &str = "rbac.authorization.k8s.io/v1";

/// Every kind that an install can have but CRDs and its namespace, in the order in which to remove
/// them: the webhooks while they can still be served, and the roles once the pods have no use for them.
const KINDS: [(Part, &str, &str); 17] = [
    (Part::Admin, "admissionregistration.k8s.io/v1", "MutatingWebhookConfiguration"),
    (Part::Admin, "admissionregistration.k8s.io/v1", "ValidatingWebhookConfiguration"),
    (Part::Admin, "admissionregistration.k8s.io/v1", "ValidatingAdmissionPolicyBinding"),
    (Part::Admin, "admissionregistration.k8s.io/v1", "ValidatingAdmissionPolicy"),
    (Part::Admin, "apiregistration.k8s.io/v1", "APIService"),
    (Part::Operator, "apps/v1", "Deployment"),
    (Part::Operator, "policy/v1", "PodDisruptionBudget"),
    (Part::Operator, "monitoring.coreos.com/v1", "ServiceMonitor"),
    (Part::Operator, "cert-manager.io/v1", "Certificate"),
    (Part::Operator, "cert-manager.io/v1", "Issuer"),
    (Part::Operator, "v1", "Service"),
    (Part::Operator, "v1", "ServiceAccount"),
    (Part::Admin, "v1", "ConfigMap"),
    (Part::Admin, RBAC, "RoleBinding"),
    (Part::Admin, RBAC, "Role"),
    (Part::Admin, RBAC, "ClusterRoleBinding"),
    (Part::Admin, RBAC, "ClusterRole"),
];

/// What the operator makes for itself as it runs.
const LEFT_BY_PODS: [(&str, &str); 2] = [("v1", "Secret"), ("coordination.k8s.io/v1", "Lease")];

impl Manifests {
    /// Applies them, and waits until the kinds are served and the roles are in force.
    ///
    /// A CRD that somebody else has installed is left as it is. Returns a line about each.
    pub async fn install(&self, client: &Client) -> Result<Vec<String>> {
        let (params, mut notes) = (PatchParams::apply(MANAGER).force().validation_strict(), Vec::new());
        let crds = Api::<CustomResourceDefinition>::all(client.clone());
        for crd in &self.crds {
            let name = crd.name_any();
            let live = crds.get_opt(&name).await.map_err(|error| refused("read CRD", &name, error))?;
            if let Some(why) = live.as_ref().and_then(|live| why_not_ours(live, crd)) {
                notes.push(format!("CRD {name} is somebody else's, and was left as it is: {why}"));
                continue;
            }
            if crd.spec.conversion.is_none() && live.is_some_and(|live| converter(&live).is_some()) {
                // An apply would leave the `caBundle`, which is not its own, and be refused for that.
                let retired = json!({"spec": {"conversion": null, "versions": crd.spec.versions}});
                let patched = crds.patch(&name, &PatchParams::default(), &Patch::Merge(retired)).await;
                patched.map_err(|error| refused("retire a version of CRD", &name, error))?;
            }
            crds.patch(&name, &params, &Patch::Apply(crd))
                .await
                .map_err(|error| refused("apply CRD", &name, error))?;
        }
        for object in &self.objects {
            let (kind, name) =
                (GroupVersionKind::try_from(object.types.clone().unwrap_or_default())?, object.name_any());
            let api = api(client, &kind, object.namespace().as_deref());
            let applied = api.patch(&name, &params, &Patch::Apply(object)).await;
            applied.map_err(|error| refused(&format!("apply {}", kind.kind), &name, error))?;
        }
        settle(async || self.pending(client).await).await.map(|()| notes)
    }

    /// Deletes what an earlier [`install`](Self::install) of this part made, and these manifests
    /// lack. Returns the names.
    #[doc(hidden)]
    pub async fn prune(&self, client: &Client, part: Part) -> Result<Vec<String>> {
        let is_stale = |kind: &str, live: &DynamicObject| {
            !self.objects.iter().any(|wanted| {
                wanted.types.as_ref().is_some_and(|types| types.kind == kind)
                    && (wanted.name_any(), wanted.namespace()) == (live.name_any(), live.namespace())
            })
        };
        self.remove(client, part, is_stale).await
    }

    /// Deletes all that [`install`](Self::install) made of this part, except CRDs and the namespace.
    /// Returns the names.
    #[doc(hidden)]
    pub async fn uninstall(&self, client: &Client, part: Part) -> Result<Vec<String>> {
        if part.includes(Part::Admin) {
            self.stop_converting(client).await?;
        }
        let mut removed = self.remove(client, part, |_, _| true).await?;
        if removed.iter().any(|name| name.starts_with("ServiceAccount ")) {
            for (api_version, kind) in LEFT_BY_PODS {
                let kind = gvk(api_version, kind);
                for live in self.find(client, &kind, Some(self.namespace())).await? {
                    removed.push(delete(client, &kind, &live).await?);
                }
            }
        }
        Ok(removed)
    }

    /// Undoes the webhooks of an operator outside the cluster, for when it has ended.
    #[doc(hidden)]
    pub async fn unhook(&self, client: &Client) -> Result<Vec<String>> {
        self.stop_converting(client).await?;
        self.remove(client, Part::Admin, |_, live| {
            live.data["webhooks"][0]["clientConfig"]["url"].is_string()
        })
        .await
    }

    /// Serves only the stored version of each kind that this install converts. With another served
    /// and nobody to convert it, kubectl, the garbage collector and namespace deletion would all fail.
    async fn stop_converting(&self, client: &Client) -> Result<()> {
        let crds = Api::<CustomResourceDefinition>::all(client.clone());
        for name in self.crds.iter().map(ResourceExt::name_any) {
            let Some(mut live) =
                crds.get_opt(&name).await?.filter(|live| !live.annotations().contains_key(HELM_RELEASE))
            else {
                continue;
            };
            let injected = format!("{}/{}", self.namespace(), super::workload_name(self.operator()));
            if converter(&live).is_some_and(|name| {
                [&configuration_name(self.operator(), self.namespace()), &injected].contains(&name)
            }) {
                live.spec.versions.iter_mut().for_each(|version| version.served = version.storage);
                let patch = json!({"metadata": {"resourceVersion": live.resource_version()}, "spec": {"versions": live.spec.versions}});
                let patched = crds.patch(&name, &PatchParams::default(), &Patch::Merge(patch)).await;
                patched.map_err(|error| refused("stop the conversion of CRD", &name, error))?;
            }
        }
        Ok(())
    }

    async fn remove(
        &self,
        client: &Client,
        part: Part,
        goes: impl Fn(&str, &DynamicObject) -> bool,
    ) -> Result<Vec<String>> {
        let mut removed = Vec::new();
        for (its_part, api_version, kind) in KINDS.into_iter().filter(|(its, ..)| part.includes(*its)) {
            let (kind, namespace) =
                (gvk(api_version, kind), (its_part == Part::Operator).then(|| self.namespace()));
            for live in self.find(client, &kind, namespace).await? {
                let is_ours =
                    live.managed_fields().iter().any(|entry| entry.manager.as_deref() == Some(MANAGER));
                if is_ours && goes(&kind.kind, &live) {
                    removed.push(delete(client, &kind, &live).await?);
                }
            }
        }
        Ok(removed)
    }

    /// The objects of a kind that have this install's labels, whoever applied them.
    pub(super) async fn find(
        &self,
        client: &Client,
        kind: &GroupVersionKind,
        namespace: Option<&str>,
    ) -> Result<Vec<DynamicObject>> {
        let selector =
            format!("{PART_OF_LABEL}={},{INSTALLED_IN_LABEL}={}", self.operator(), self.namespace());
        let is_optional = ["Lease", "ServiceMonitor", "Certificate", "Issuer"].contains(&&*kind.kind);
        match api(client, kind, namespace).list(&ListParams::default().labels(&selector)).await {
            Ok(list) => Ok(list.items),
            // A kind that is not installed is refused as well, to a user with no role for it.
            Err(kube::Error::Api(status)) if is_optional && matches!(status.code, 403 | 404) => {
                Ok(Vec::new())
            }
            Err(error) => Err(refused("list each", &kind.kind, error)),
        }
    }

    /// What is not yet in force.
    async fn pending(&self, client: &Client) -> Result<Option<String>> {
        for name in self.crds.iter().map(ResourceExt::name_any) {
            let crd = Api::<CustomResourceDefinition>::all(client.clone()).get(&name).await?;
            let conditions = crd.status.and_then(|status| status.conditions).unwrap_or_default();
            if !conditions
                .iter()
                .any(|condition| condition.type_ == "Established" && condition.status == "True")
            {
                let causes =
                    conditions.into_iter().filter_map(|condition| condition.message).collect::<Vec<_>>();
                return Ok(Some(format!("CRD {name} is not established: {}", causes.join("; "))));
            }
        }
        // The authorizer learns of roles by a watch of its own. One rule of each role tells.
        let is_bound = |role: &&DynamicObject| {
            let mut bindings =
                self.objects.iter().filter(|it| it.data["subjects"][0]["kind"] == "ServiceAccount");
            bindings.any(|it| it.data["roleRef"]["name"] == role.name_any())
        };
        for role in self.objects.iter().filter(is_bound) {
            let Ok(rule) = PolicyRule::deserialize(&role.data["rules"][0]) else { continue };
            let first = |names: Option<Vec<String>>| names?.into_iter().next();
            let access = ResourceAttributes {
                namespace: role.namespace(),
                group: first(rule.api_groups),
                resource: first(rule.resources),
                name: first(rule.resource_names),
                verb: first(Some(rule.verbs)),
                ..Default::default()
            };
            let (user, resource_attributes) = (Some(self.user()), Some(access));
            let spec = SubjectAccessReviewSpec { user, resource_attributes, ..Default::default() };
            let review = SubjectAccessReview { spec, ..Default::default() };
            let answer = Api::all(client.clone()).create(&PostParams::default(), &review).await?;
            if !answer.status.is_some_and(|status| status.allowed) {
                return Ok(Some(format!("role {} is not in force", role.name_any())));
            }
        }
        Ok(None)
    }
}

/// The install that a CRD names as its converter.
fn converter(crd: &CustomResourceDefinition) -> Option<&String> {
    [CONFIGURATION_ANNOTATION, super::webhooks::INJECT_CA]
        .iter()
        .find_map(|name| crd.annotations().get(*name))
}

fn why_not_ours(live: &CustomResourceDefinition, wanted: &CustomResourceDefinition) -> Option<String> {
    let operator = wanted.labels().get(PART_OF_LABEL)?;
    let is_converting = live.spec.versions.iter().filter(|version| version.served).count() > 1;
    let other_converter = converter(live)
        .filter(|theirs| is_converting && converter(wanted).is_some_and(|ours| ours != *theirs));
    match (live.annotations().get(HELM_RELEASE), other_converter) {
        _ if live.labels().get(PART_OF_LABEL) != Some(operator) => {
            Some(format!("the label {PART_OF_LABEL}={operator} hands it over"))
        }
        (Some(release), _) => Some(format!(
            "it is of the Helm release {release}, until its annotation {HELM_RELEASE} is removed"
        )),
        (None, other) => other.map(|other| format!("the install {other} converts its objects")),
    }
}

/// A Deployment is waited for, with its pods, unless they are stuck on a node that is gone.
async fn delete(client: &Client, kind: &GroupVersionKind, live: &DynamicObject) -> Result<String> {
    let (api, name) = (api(client, kind, live.namespace().as_deref()), live.name_any());
    let params =
        if kind.kind == "Deployment" { DeleteParams::foreground() } else { DeleteParams::background() };
    match api
        .delete(&name, &params.preconditions(Preconditions { uid: live.uid(), resource_version: None }))
        .await
    {
        Err(kube::Error::Api(status)) if status.code == 404 => {}
        answer => drop(answer.map_err(|error| refused(&format!("delete {}", kind.kind), &name, error))?),
    }
    let _ = settle(async || Ok(api.get_opt(&name).await?.map(|_| String::new()))).await;
    Ok(format!("{} {}", kind.kind, crate::Key::of(live)))
}

/// Polls until nothing is pending.
async fn settle(pending: impl AsyncFn() -> Result<Option<String>>) -> Result<()> {
    let deadline = Instant::now() + DEADLINE;
    while let Some(pending) = pending().await? {
        if Instant::now() > deadline {
            return Err(Error::failed(format_args!("after {DEADLINE:?}, {pending}")));
        }
        sleep(POLL).await;
    }
    Ok(())
}

fn api(client: &Client, kind: &GroupVersionKind, namespace: Option<&str>) -> Api<DynamicObject> {
    let resource = ApiResource::from_gvk(kind);
    match namespace {
        Some(namespace) => Api::namespaced_with(client.clone(), namespace, &resource),
        None => Api::all_with(client.clone(), &resource),
    }
}

fn refused(action: &str, name: &str, error: kube::Error) -> Error {
    match error {
        kube::Error::Api(status)
            if status.code == 404 && status.details.as_ref().is_none_or(|about| about.name.is_empty()) =>
        {
            Error::failed("the cluster does not have that kind")
        }
        kube::Error::Api(status) => Error::failed(status.message),
        error => error.into(),
    }
    .context(format_args!("cannot {action} {name}"))
}
