//! Putting an operator's manifests into a cluster, for `windvane run` and for tests.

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
    api::{DynamicObject, Patch, PatchParams, PostParams},
    core::{ApiResource, GroupVersionKind},
};
use serde::Deserialize;
use serde_json::Value;
use tokio::time::{Instant, sleep};

use super::Manifests;
use crate::{Error, Result};

const MANAGER: &str = "windvane";
const DEADLINE: Duration = Duration::from_secs(60);
const POLL: Duration = Duration::from_millis(50);

impl Manifests {
    /// Reads what [`to_json`](Self::to_json) wrote.
    pub fn from_json(json: &str) -> Result<Self> {
        let list: Value = serde_json::from_str(json)?;
        let mut manifests = Self::default();
        for item in list["items"].as_array().ok_or_else(|| Error::invalid("the manifests are not a List"))? {
            match item["kind"].as_str() {
                Some("CustomResourceDefinition") => manifests.crds.push(Deserialize::deserialize(item)?),
                kind => {
                    let object = DynamicObject::deserialize(item)?;
                    if kind == Some("ServiceAccount") {
                        manifests.user =
                            account_user(&object.namespace().unwrap_or_default(), &object.name_any());
                    }
                    manifests.rbac.push(object);
                }
            }
        }
        Ok(manifests)
    }

    /// Applies them as an admin, and waits until the kinds are served and the roles are in force.
    pub async fn install(&self, client: &Client) -> Result<()> {
        let params = PatchParams::apply(MANAGER).force();
        let crds = Api::<CustomResourceDefinition>::all(client.clone());
        for crd in &self.crds {
            let name = crd.name_any();
            crds.patch(&name, &params, &Patch::Apply(crd))
                .await
                .map_err(|error| refused("CRD", &name, error))?;
        }
        for object in &self.rbac {
            let kind = GroupVersionKind::try_from(object.types.clone().unwrap_or_default())?;
            let (resource, name) = (ApiResource::from_gvk(&kind), object.name_any());
            let api: Api<DynamicObject> = match object.namespace() {
                Some(namespace) => Api::namespaced_with(client.clone(), &namespace, &resource),
                None => Api::all_with(client.clone(), &resource),
            };
            api.patch(&name, &params, &Patch::Apply(object))
                .await
                .map_err(|error| refused(&kind.kind, &name, error))?;
        }

        let deadline = Instant::now() + DEADLINE;
        while let Some(pending) = self.pending(client).await? {
            if Instant::now() > deadline {
                return Err(Error::failed(format_args!("after {DEADLINE:?}, {pending}")));
            }
            sleep(POLL).await;
        }
        Ok(())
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
        for role in &self.rbac {
            let Ok(rule) = PolicyRule::deserialize(&role.data["rules"][0]) else { continue };
            let first = |names: Option<Vec<String>>| names?.into_iter().next();
            let (group, resource, verb) =
                (first(rule.api_groups), first(rule.resources), first(Some(rule.verbs)));
            let access = ResourceAttributes {
                namespace: role.namespace(),
                group,
                resource,
                verb,
                ..Default::default()
            };
            let (user, resource_attributes) = (Some(self.user.clone()), Some(access));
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

pub(super) fn account_user(namespace: &str, name: &str) -> String {
    format!("system:serviceaccount:{namespace}:{name}")
}

fn refused(kind: &str, name: &str, error: kube::Error) -> Error {
    match error {
        kube::Error::Api(status) => Error::failed(status.message),
        error => error.into(),
    }
    .context(format_args!("cannot apply {kind} {name}"))
}
