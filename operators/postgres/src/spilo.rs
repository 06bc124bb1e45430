//! Requests for backups and restores that only Zalando's operator, or its image Spilo, would serve.
//!
//! Ignoring one would leave a cluster with no backup, or create an empty database in place of a restore.

use std::collections::BTreeSet;

use postgres_api::{CONTROLLER, CONTROLLER_ANNOTATION, Postgresql};
use windvane::{
    k8s_openapi::api::{
        admissionregistration::v1::{
            MatchCondition, MatchResources, NamedRuleWithOperations, ParamKind, ParamRef,
            ValidatingAdmissionPolicy, ValidatingAdmissionPolicyBinding,
            ValidatingAdmissionPolicyBindingSpec, ValidatingAdmissionPolicySpec, Validation, Variable,
        },
        core::v1::EnvFromSource,
    },
    prelude::*,
    serde_json::json,
};

use crate::cluster::Cx;

/// The starts of the names of Spilo's variables for WAL-G and WAL-E.
const BACKUP_VARIABLES: [&str; 7] =
    ["BACKUP_NUM_TO_RETAIN", "BACKUP_SCHEDULE", "USE_WALE", "USE_WALG_BACKUP", "WALE_", "WALG_", "WAL_"];
/// The same for restoring or following an archive.
const ORIGIN_VARIABLES: [&str; 6] =
    ["CLONE_METHOD", "CLONE_SCOPE", "CLONE_WAL", "STANDBY_METHOD", "STANDBY_SCOPE", "STANDBY_WAL"];
const BACKUP_PARAMETERS: [&str; 2] = ["archive_command", "archive_library"];
/// A variable with one of these values asks for nothing.
const SWITCHED_OFF: [&str; 2] = ["", "false"];
const REMEDY: &str = "only a PostgresArchive with the cluster's name has backups taken";
const POLICY: &str = "backups.postgres.windvane.dev";

/// The names of the variables that a manifest sets.
pub struct Requests(BTreeSet<String>);

impl Requests {
    pub async fn read(cx: &Cx, cluster: &Postgresql) -> Result<Self> {
        let mut names = BTreeSet::new();
        for variable in cluster.spec.env.iter().flatten() {
            if variable.value.as_ref().is_none_or(|value| !SWITCHED_OFF.contains(&value.as_str())) {
                names.insert(variable.name.clone());
            }
        }
        for source in cluster.spec.env_from.iter().flatten() {
            let prefix = source.prefix.as_deref().unwrap_or_default();
            names.extend(keys(cx, source).await?.iter().map(|key| format!("{prefix}{key}")));
        }
        Ok(Self(names))
    }

    /// Spilo's variables among them, as they are listed in the condition `AllFieldsActedOn`.
    pub fn variables(&self) -> Vec<String> {
        let names = [self.starting_with(&BACKUP_VARIABLES), self.starting_with(&ORIGIN_VARIABLES)].concat();
        names.iter().map(|name| format!("the variable {name}")).collect()
    }

    /// For a cluster with no PostgresArchive: fails if its manifest asks for backups in another way.
    pub fn check_backups(&self, cluster: &Postgresql) -> Result<()> {
        let mut requests = self.starting_with(&BACKUP_VARIABLES);
        if cluster.spec.unheeded.get("enableLogicalBackup") == Some(&json!(true)) {
            requests.push("enableLogicalBackup");
        }
        let parameters = cluster.spec.postgresql.parameters.iter().flat_map(|parameters| parameters.keys());
        let is_for_backups = |name: &&str| BACKUP_PARAMETERS.contains(&&*name.to_ascii_lowercase());
        requests.extend(parameters.map(String::as_str).filter(is_for_backups));
        if requests.is_empty() {
            return Ok(());
        }
        let message = format!("no backup is taken for {}: {REMEDY}", requests.join(", "));
        Err(Error::invalid(message).with_reason("BackupsNotServed"))
    }

    /// For a new cluster: fails if only Spilo's variables say where its data is to come from.
    pub fn check_origin(&self, cluster: &Postgresql) -> Result<()> {
        let requests = self.starting_with(&ORIGIN_VARIABLES);
        if requests.is_empty() || cluster.spec.clone.is_some() || cluster.spec.standby.is_some() {
            return Ok(());
        }
        Err(Error::invalid(format_args!(
            "{} would have Spilo restore a WAL-G archive, which this operator cannot read: use clone or standby",
            requests.join(", ")
        )))
    }

    fn starting_with(&self, starts: &[&str]) -> Vec<&str> {
        self.0
            .iter()
            .map(String::as_str)
            .filter(|name| starts.iter().any(|start| name.starts_with(start)))
            .collect()
    }
}

/// The keys of a ConfigMap or Secret, without those that are switched off.
async fn keys(cx: &Cx, source: &EnvFromSource) -> Result<Vec<String>> {
    let mut entries = Vec::new();
    if let Some(reference) = source.config_map_ref.as_ref().filter(|reference| !reference.name.is_empty()) {
        let data = cx.get::<ConfigMap>(&reference.name).await?.and_then(|config_map| config_map.data);
        entries.extend(data.into_iter().flatten().map(|(key, value)| (key, value.into_bytes())));
    }
    if let Some(reference) = source.secret_ref.as_ref().filter(|reference| !reference.name.is_empty()) {
        let data = cx.get::<Secret>(&reference.name).await?.and_then(|secret| secret.data);
        entries.extend(data.into_iter().flatten().map(|(key, value)| (key, value.0)));
    }
    entries.retain(|(_, value)| SWITCHED_OFF.iter().all(|off| off.as_bytes() != value));
    Ok(entries.into_iter().map(|(key, _)| key).collect())
}

/// Warns at `kubectl apply`. Unlike a webhook, it works while the operator is down and never refuses a request.
///
/// Its parameter is the CRD. Under Zalando's, a manifest that does not name this operator is theirs, and gets no warning.
pub fn policy() -> ValidatingAdmissionPolicy {
    let is_served = format!(
        "object.metadata.?annotations[?'{CONTROLLER_ANNOTATION}'].orValue('') == '{CONTROLLER}' || \
         params.spec.versions.exists(version, \
             version.?schema.?openAPIV3Schema.?properties.?status.?properties.?observedGeneration.hasValue())"
    );
    let requests = format!(
        "object.spec.?env.orValue([]).filter(variable, {}.exists(start, variable.name.startsWith(start)) && \
             !(variable.?value.orValue('true') in {})).map(variable, string(variable.name)) + \
         (object.spec.?enableLogicalBackup.orValue(false) == true ? ['enableLogicalBackup'] : []) + \
         object.spec.postgresql.?parameters.orValue({{}}).filter(name, name.lowerAscii() in {})",
        json!(BACKUP_VARIABLES),
        json!(SWITCHED_OFF),
        json!(BACKUP_PARAMETERS),
    );
    let rule = NamedRuleWithOperations {
        api_groups: Some(vec!["acid.zalan.do".into()]),
        api_versions: Some(vec!["v1".into()]),
        resources: Some(vec!["postgresqls".into()]),
        operations: Some(vec!["CREATE".into(), "UPDATE".into()]),
        ..NamedRuleWithOperations::default()
    };
    let warning = Validation {
        expression: "size(variables.requests) == 0".into(),
        message_expression: Some(format!(
            "'no backup is taken for ' + variables.requests.join(', ') + {}",
            json!(format!(": {REMEDY}"))
        )),
        ..Validation::default()
    };
    let spec = ValidatingAdmissionPolicySpec {
        failure_policy: Some("Ignore".into()),
        param_kind: Some(ParamKind {
            api_version: Some("apiextensions.k8s.io/v1".into()),
            kind: Some("CustomResourceDefinition".into()),
        }),
        match_constraints: Some(MatchResources {
            resource_rules: Some(vec![rule]),
            ..MatchResources::default()
        }),
        match_conditions: Some(vec![MatchCondition { name: "served".into(), expression: is_served }]),
        variables: Some(vec![Variable { name: "requests".into(), expression: requests }]),
        validations: Some(vec![warning]),
        ..ValidatingAdmissionPolicySpec::default()
    };
    ValidatingAdmissionPolicy { metadata: build::metadata(POLICY), spec: Some(spec), status: None }
}

pub fn policy_binding() -> ValidatingAdmissionPolicyBinding {
    let crd = ParamRef {
        name: Some("postgresqls.acid.zalan.do".into()),
        parameter_not_found_action: Some("Allow".into()),
        ..ParamRef::default()
    };
    let spec = ValidatingAdmissionPolicyBindingSpec {
        policy_name: Some(POLICY.into()),
        param_ref: Some(crd),
        validation_actions: Some(vec!["Warn".into()]),
        match_resources: None,
    };
    ValidatingAdmissionPolicyBinding { metadata: build::metadata(POLICY), spec: Some(spec) }
}
