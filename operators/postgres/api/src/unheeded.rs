//! The fields of Zalando's schema that are accepted, and not acted on.

use std::collections::BTreeMap;

use windvane::{
    schemars::Schema,
    serde_json::{Value, json},
};

use crate::PostgresqlSpec;

/// Fields that are not acted on. Under Zalando's own CRD they include whatever it has gained since.
pub type Unheeded = BTreeMap<String, Value>;

pub(crate) const SPEC: &[&str] = &[
    "connectionPooler",
    "enableConnectionPooler",
    "enableLogicalBackup",
    "enableMasterNodePort",
    "enableMasterPoolerLoadBalancer",
    "enableMasterPoolerNodePort",
    "enableReplicaConnectionPooler",
    "enableReplicaNodePort",
    "enableReplicaPoolerLoadBalancer",
    "enableReplicaPoolerNodePort",
    "init_containers",
    "livenessProbe",
    "logicalBackupRetention",
    "logicalBackupSchedule",
    "maintenanceWindows",
    "masterNodePort",
    "masterPoolerNodePort",
    "pod_priority_class_name",
    "replicaLoadBalancer",
    "replicaNodePort",
    "replicaPoolerNodePort",
    "streams",
    "useLoadBalancer",
    "usersIgnoringSecretRotation",
    "usersWithInPlaceSecretRotation",
    "usersWithSecretRotation",
];
pub(crate) const VOLUME: &[&str] = &["iops", "throughput", "type"];
pub(crate) const PATRONI: &[&str] = &["failsafe_mode", "loop_wait", "retry_timeout", "slots", "ttl"];
pub(crate) const PREPARED: &[&str] = &["secretNamespace"];
pub(crate) const CLONE: &[&str] = &["s3_force_path_style"];
pub(crate) const STANDBY: &[&str] = &["gs_wal_path", "s3_wal_path"];

/// Lets an object have these fields, with any value. A misspelt field is still refused.
pub(crate) fn accept(names: &'static [&str]) -> impl Fn(&mut Schema) {
    move |schema| {
        let fields = schema.ensure_object().entry("properties").or_insert_with(|| json!({}));
        for name in names {
            fields[name] = json!({
                "description": "Accepted, and not acted on.",
                "x-kubernetes-preserve-unknown-fields": true,
            });
        }
    }
}

/// Zalando's schema checks no more than this, and manifests that it accepts must apply here.
pub(crate) fn any_object(_: &mut windvane::schemars::SchemaGenerator) -> Schema {
    windvane::schemars::json_schema!({"type": "object", "x-kubernetes-preserve-unknown-fields": true})
}

impl PostgresqlSpec {
    /// The paths of the fields that are set and not acted on.
    pub fn unheeded(&self) -> Vec<String> {
        let prepared = self.prepared_databases.iter().flatten().filter_map(|(name, database)| {
            Some((format!("preparedDatabases.{name}."), &database.as_ref()?.unheeded))
        });
        let parts = [
            ("", Some(&self.unheeded)),
            ("volume.", Some(&self.volume.unheeded)),
            ("patroni.", self.patroni.as_ref().map(|it| &it.unheeded)),
            ("clone.", self.clone.as_ref().map(|it| &it.unheeded)),
            ("standby.", self.standby.as_ref().map(|it| &it.unheeded)),
        ];
        let parts = parts.into_iter().filter_map(|(path, fields)| Some((path.to_owned(), fields?)));
        let paths = |(path, fields): (String, &Unheeded)| {
            Vec::from_iter(fields.keys().map(|name| format!("{path}{name}")))
        };
        parts.chain(prepared).flat_map(paths).collect()
    }
}
