//! What an operator is, wherever it is installed.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::{
    api::{core::v1::Namespace, events::v1::Event},
    apiextensions_apiserver::pkg::apis::apiextensions::v1::{CustomResourceDefinition, JSON},
};
use kube::{ResourceExt, core::ObjectMeta};
use serde_json::{Value, json};

use super::{Install, guard, labels, usage};
use crate::{
    Error, Kind, Managed, Operator, PreviousOperator, Result, access::Permission, controller::marker_kind,
    extension::Served, names, reconciler::Outline, schema, webhook::Admission,
};

/// One version of a kind of the operator's own.
#[derive(Clone)]
pub(crate) struct Definition {
    kind: Kind,
    crd: fn() -> CustomResourceDefinition,
    open_to: &'static [&'static str],
}

impl Definition {
    pub fn of<K: Managed>() -> Self {
        Self { kind: Kind::of::<K>(), crd: K::crd, open_to: K::OPEN_TO }
    }
}

pub(super) struct Blueprint<'a> {
    pub name: &'a str,
    /// By name. One with several versions is converted, and is not yet told by whom.
    pub crds: Vec<CustomResourceDefinition>,
    /// The names of those that it reconciles, and so reports on.
    pub reconciled: BTreeSet<String>,
    /// With who needs each.
    pub permissions: Vec<(String, Permission)>,
    /// What the built-in `view` and `edit` roles gain.
    pub shared: BTreeMap<&'static str, Vec<Permission>>,
    /// Roles that are bound to nobody, by whom they are for.
    pub offered: BTreeMap<&'static str, &'a [Permission]>,
    pub admissions: &'a [Admission],
    pub extension: Option<&'a Served>,
    pub extras: &'a [Value],
    /// Annotations for the service account.
    pub exceptions: &'a BTreeMap<String, String>,
}

/// A blueprint, with the choices of one install.
#[derive(Clone, Copy)]
pub(super) struct Site<'a> {
    pub blueprint: &'a Blueprint<'a>,
    pub install: &'a Install,
    /// The operator's own namespace.
    pub home: &'a str,
}

impl<'a> Blueprint<'a> {
    pub fn of(operator: &'a Operator) -> Result<Self> {
        operator.check()?;
        let mut permissions = Vec::new();
        for outline in operator.outlines() {
            let user = outline.access.user();
            permissions
                .extend(on_parent(outline, &operator.previous).map(|permission| (user.clone(), permission)));
        }
        for access in operator.accesses() {
            permissions
                .extend(access.permissions.iter().map(|permission| (access.user(), permission.clone())));
        }
        let mut shared: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for Definition { kind, open_to, .. } in &operator.definitions {
            for &role in *open_to {
                shared.entry(role).or_default().extend(for_users(kind, role));
            }
        }
        let admissions = &operator.webhooks.admissions;
        let reconciled = operator.kinds().map(Kind::qualified).collect();
        Ok(Self {
            name: operator.name(),
            crds: crds(operator, &reconciled)?,
            reconciled,
            permissions,
            shared,
            offered: operator.offered.iter().map(|(users, access)| (*users, &*access.permissions)).collect(),
            admissions,
            extension: operator.webhooks.extension.as_ref(),
            extras: &operator.extras,
            exceptions: &operator.exceptions,
        })
    }

    /// The CRDs whose objects it converts.
    pub fn converted(&self) -> impl Iterator<Item = &CustomResourceDefinition> {
        self.crds.iter().filter(|crd| crd.spec.versions.len() > 1)
    }

    pub fn has_webhooks(&self) -> bool {
        !self.admissions.is_empty() || self.converted().next().is_some() || self.extension.is_some()
    }

    pub fn defines(&self, kind: &Kind) -> bool {
        self.crds.iter().any(|crd| crd.name_any() == kind.qualified())
    }

    pub fn default_home(&self) -> String {
        Some(format!("{}-system", self.name))
            .filter(|home| names::is_dns_label(home))
            .unwrap_or_else(|| names::child(self.name, "system"))
    }

    pub fn workload(&self) -> String {
        super::workload_name(self.name)
    }

    /// While the only replica restarts, its webhooks would refuse every request.
    pub fn default_replicas(&self) -> u16 {
        if self.has_webhooks() { 2 } else { 1 }
    }
}

impl Site<'_> {
    pub fn metadata(&self, name: &str, namespace: Option<&str>) -> ObjectMeta {
        ObjectMeta {
            namespace: namespace.map(str::to_owned),
            labels: Some(labels(self.blueprint.name, Some(self.home))),
            ..crate::build::metadata(name)
        }
    }

    /// The namespaces that it watches, each once.
    pub fn watched(&self) -> BTreeSet<&str> {
        self.install.namespaces.iter().map(String::as_str).collect()
    }

    pub fn uses_cert_manager(&self) -> bool {
        self.install.cert_manager && self.blueprint.has_webhooks()
    }
}

fn crds(operator: &Operator, reconciled: &BTreeSet<String>) -> Result<Vec<CustomResourceDefinition>> {
    let mut versions: BTreeMap<String, BTreeMap<&str, &Definition>> = BTreeMap::new();
    for definition in &operator.definitions {
        let kind = &definition.kind;
        versions.entry(kind.qualified()).or_default().insert(&kind.resource().version, definition);
    }
    let conversions = &operator.webhooks.conversions;
    if let Some(odd) = conversions
        .iter()
        .find(|way| way.stored.qualified() != way.other.qualified() || way.stored == way.other)
    {
        let name = |kind: &Kind| format!("{} {}", kind.qualified(), kind.resource().version);
        let (stored, other) = (name(&odd.stored), name(&odd.other));
        return Err(Error::invalid(format_args!(
            "cannot convert {stored} to {other}: they must be two versions of one kind"
        )));
    }
    let merge = |(name, versions): (String, BTreeMap<&str, &Definition>)| {
        let converts = |stored: &Kind, other: &Kind| {
            conversions.iter().any(|way| (&way.stored, &way.other) == (stored, other))
        };
        let is_stored = |stored: &&&Definition| {
            versions.values().all(|other| other.kind == stored.kind || converts(&stored.kind, &other.kind))
        };
        let stored = versions.values().find(is_stored).ok_or_else(|| {
            let all = Vec::from_iter(versions.keys().copied()).join(", ");
            Error::invalid(format_args!(
                "{name} has the versions {all}: call `convert` for each, from the one that is to be stored"
            ))
        })?;
        let all = versions.values().map(|version| (version.crd)()).collect();
        let mut crd = kube::core::crd::merge_crds(all, &stored.kind.resource().version).map_err(|error| {
            Error::invalid(error).context(format_args!("the versions of {name} disagree"))
        })?;
        crd.labels_mut().extend(labels(operator.name(), None));
        guard(&mut crd.metadata);
        let kinds =
            operator.outlines().find(|outline| outline.kind.qualified() == name).and_then(usage::composition);
        crd.annotations_mut().extend(kinds.map(|kinds| (usage::COMPOSITION_ANNOTATION.into(), kinds)));
        let roots = crd
            .spec
            .versions
            .iter_mut()
            .filter_map(|version| version.schema.as_mut()?.open_api_v3_schema.as_mut());
        for status in roots.filter_map(|root| root.properties.as_mut()?.get_mut("status")) {
            // kstatus, and so Flux, takes an object with no status at all for ready.
            status.default = reconciled.contains(&name).then(|| JSON(json!({"observedGeneration": -1})));
        }
        schema::fit(crd)
    };
    versions.into_iter().map(merge).collect()
}

/// What the SDK itself does to a reconciler's parents.
fn on_parent(outline: &Outline, previous: &PreviousOperator) -> impl Iterator<Item = Permission> {
    let (kind, access) = (&outline.kind, &outline.access);
    let has_children = access.owned().next().is_some() || access.owns_run_time_kinds();
    let may_have_finalizer = outline.may_mark_parent() || !previous.finalizers.is_empty();
    // For a cluster-scoped parent these are in the namespace `default`, where the operator has no Role.
    let beside_parent =
        |of: Kind, verbs| Permission { namespaced: kind.is_namespaced(), ..Permission::on(&of, None, verbs) };
    [
        Some(Permission::on(kind, None, &["get", "list", "watch"])),
        // For a finalizer, or a shard's claim.
        may_have_finalizer.then(|| Permission::on(kind, None, &["patch"])),
        outline.own.map(|_| Permission::on(kind, Some("status"), &["patch"])),
        // Admission asks this of whoever sets `blockOwnerDeletion`.
        (has_children || may_have_finalizer).then(|| Permission::on(kind, Some("finalizers"), &["update"])),
        Some(beside_parent(Kind::of::<Event>(), &["create", "patch"])),
        Some(beside_parent(Kind::of::<Namespace>(), &["get"])),
        may_have_finalizer
            .then(|| beside_parent(marker_kind(), &["get", "list", "watch", "create", "patch", "delete"])),
    ]
    .into_iter()
    .flatten()
}

/// Neither role may write a status, which the operator trusts.
fn for_users(kind: &Kind, role: &str) -> Vec<Permission> {
    let mut permissions = vec![
        Permission::on(kind, None, &["get", "list", "watch"]),
        Permission::on(kind, Some("status"), &["get"]),
        Permission::on(kind, Some("scale"), &["get"]),
    ];
    if role == "edit" {
        permissions.push(Permission::on(
            kind,
            None,
            &["create", "update", "patch", "delete", "deletecollection"],
        ));
        permissions.push(Permission::on(kind, Some("scale"), &["update", "patch"]));
    }
    permissions
}
