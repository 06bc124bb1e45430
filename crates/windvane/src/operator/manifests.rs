//! The CRDs and RBAC that follow from an operator's types.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::{
    api::{
        coordination::v1::Lease,
        core::v1::{Namespace, ServiceAccount},
        events::v1::Event,
        rbac::v1::{ClusterRole, ClusterRoleBinding, PolicyRule, Role, RoleBinding, RoleRef, Subject},
    },
    apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition,
};
use kube::core::{DynamicObject, ObjectMeta};
use serde::Serialize;
use serde_json::{Value, json};

use super::{Operator, install::account_user};
use crate::{Kind, Result, access::Permission, build::metadata, names, reconciler::Outline, schema};

/// Where an operator is installed, and what it watches.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Install {
    /// The namespace of its service account and its lease. Default: `<operator>-system`, which is
    /// then among the manifests.
    pub namespace: Option<String>,
    /// The namespaces that it watches, each with a Role. Default: all, with a ClusterRole.
    pub namespaces: Vec<String>,
}

/// All that a cluster needs before an operator can run.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Manifests {
    /// Its kinds.
    pub crds: Vec<CustomResourceDefinition>,
    /// Its service account, roles and bindings, in the order in which to apply them.
    pub rbac: Vec<DynamicObject>,
    /// The name by which the API server knows that service account.
    pub user: String,
}

impl Manifests {
    /// As YAML documents, for `kubectl apply -f -`.
    pub fn to_yaml(&self) -> Result<String> {
        let document = |object: &Value| Ok(format!("---\n{}", serde_saphyr::to_string(object)?));
        self.objects()?.iter().map(document).collect()
    }

    /// As a JSON `List`.
    pub fn to_json(&self) -> Result<String> {
        Ok(format!("{:#}\n", json!({"apiVersion": "v1", "kind": "List", "items": self.objects()?})))
    }

    fn objects(&self) -> serde_json::Result<Vec<Value>> {
        let objects =
            self.crds.iter().map(serde_json::to_value).chain(self.rbac.iter().map(serde_json::to_value));
        // The same text whichever features of serde_json another crate has turned on.
        let sort = |mut object: Value| {
            object.sort_all_objects();
            object
        };
        objects.map(|object| object.map(sort)).collect()
    }
}

impl Operator {
    /// The CRDs, and roles with just the permissions that were declared.
    pub fn manifests(&self, install: &Install) -> Result<Manifests> {
        self.check()?;
        let mut crds: Vec<CustomResourceDefinition> =
            self.crds.iter().map(|crd| schema::fit(crd())).collect::<Result<_>>()?;
        crds.sort_by(|one, other| one.metadata.name.cmp(&other.metadata.name));
        crds.dedup();

        let default_home = format!("{}-system", self.name);
        let default_home = if names::is_dns_label(&default_home) {
            default_home
        } else {
            names::child(&self.name, "system")
        };
        let home = install.namespace.as_ref().unwrap_or(&default_home);
        let mut rbac = Rbac { account: &self.name, home, objects: Vec::new() };
        if install.namespace.is_none() {
            rbac.push(&Namespace { metadata: metadata(home), ..Namespace::default() })?;
        }
        rbac.push(&ServiceAccount { metadata: in_namespace(&self.name, home), ..ServiceAccount::default() })?;

        let declared = self.accesses().flat_map(|access| access.permissions.clone());
        let permissions = declared.chain(self.reconcilers.iter().flat_map(|(outline, _)| on_parent(outline)));
        let (by_role, by_cluster_role): (Vec<_>, Vec<_>) =
            permissions.partition(|permission| permission.namespaced && !install.namespaces.is_empty());
        // Two installs must not share a role, and an operator called `admin` must not get that one.
        let name = if *home == default_home {
            format!("windvane:{}", self.name)
        } else {
            format!("windvane:{}:{home}", self.name)
        };
        rbac.grant(&name, None, &by_cluster_role)?;
        for namespace in BTreeSet::from_iter(&install.namespaces) {
            rbac.grant(&name, Some(namespace), &by_role)?;
        }
        let lease = Permission::on(&Kind::of::<Lease>(), None, &["get", "create", "update"]);
        rbac.grant(&format!("windvane:{}:leader-election", self.name), Some(home), &[lease])?;
        Ok(Manifests { crds, user: account_user(home, &self.name), rbac: rbac.objects })
    }

    /// The kinds that it reconciles.
    pub fn kinds(&self) -> impl Iterator<Item = &Kind> {
        self.reconcilers.iter().map(|(outline, _)| &outline.kind)
    }
}

/// What the SDK itself does to a reconciler's parents.
fn on_parent(outline: &Outline) -> impl Iterator<Item = Permission> {
    let (kind, access) = (&outline.kind, &outline.access);
    let has_children = access.owned().next().is_some() || access.owns_run_time_kinds();
    let events = Permission::on(&Kind::of::<Event>(), None, &["create", "patch"]);
    [
        Some(Permission::on(kind, None, &["get", "list", "watch"])),
        (outline.has_cleanup || has_children && outline.may_mark_parent())
            .then(|| Permission::on(kind, None, &["patch"])),
        outline.own.map(|_| Permission::on(kind, Some("status"), &["patch"])),
        // Admission asks this of whoever sets `blockOwnerDeletion`.
        has_children.then(|| Permission::on(kind, Some("finalizers"), &["update"])),
        Some(Permission { namespaced: kind.is_namespaced(), ..events }),
    ]
    .into_iter()
    .flatten()
}

struct Rbac<'a> {
    account: &'a str,
    home: &'a str,
    objects: Vec<DynamicObject>,
}

impl Rbac<'_> {
    fn grant(&mut self, name: &str, namespace: Option<&str>, permissions: &[Permission]) -> Result<()> {
        if permissions.is_empty() {
            return Ok(());
        }
        let (account, home) = (self.account.to_owned(), Some(self.home.to_owned()));
        let subjects = Some(vec![Subject {
            kind: "ServiceAccount".into(),
            name: account,
            namespace: home,
            api_group: None,
        }]);
        let role_ref = |kind: &str| RoleRef {
            api_group: "rbac.authorization.k8s.io".to_owned(),
            kind: kind.into(),
            name: name.into(),
        };
        let rules = Some(rules(permissions));
        match namespace.map(|namespace| in_namespace(name, namespace)) {
            Some(metadata) => {
                self.push(&Role { metadata: metadata.clone(), rules })?;
                self.push(&RoleBinding { metadata, role_ref: role_ref("Role"), subjects })
            }
            None => {
                self.push(&ClusterRole { metadata: metadata(name), rules, aggregation_rule: None })?;
                self.push(&ClusterRoleBinding {
                    metadata: metadata(name),
                    role_ref: role_ref("ClusterRole"),
                    subjects,
                })
            }
        }
    }

    fn push(&mut self, object: &impl Serialize) -> Result<()> {
        self.objects.push(serde_json::from_value(serde_json::to_value(object)?)?);
        Ok(())
    }
}

/// One rule for each resource, in a fixed order.
fn rules(permissions: &[Permission]) -> Vec<PolicyRule> {
    let mut verbs: BTreeMap<(&str, &str), BTreeSet<&str>> = BTreeMap::new();
    for permission in permissions {
        verbs.entry((&permission.group, &permission.resource)).or_default().extend(permission.verbs);
    }
    let rule = |((group, resource), verbs): ((&str, &str), BTreeSet<&str>)| PolicyRule {
        api_groups: Some(vec![group.into()]),
        resources: Some(vec![resource.into()]),
        verbs: verbs.into_iter().map(Into::into).collect(),
        ..PolicyRule::default()
    };
    verbs.into_iter().map(rule).collect()
}

fn in_namespace(name: &str, namespace: &str) -> ObjectMeta {
    ObjectMeta { namespace: Some(namespace.to_owned()), ..metadata(name) }
}
