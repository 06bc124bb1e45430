//! The Binding kind.

use std::collections::BTreeMap;

/// A Binding gives a workload the connection details of another object in the same namespace, and keeps those details
/// up to date.
#[windvane::resource(
    group = "discovery.windvane.dev",
    version = "v1alpha1",
    status = BindingStatus,
    shortname = "bind",
    column("Source", string, ".spec.source.name"),
    column("Workload", string, ".spec.workload.name"),
    open_to(view, edit)
)]
#[rule("self.files || has(self.env) && size(self.env) > 0", "with no files, give env")]
pub struct BindingSpec {
    /// The object that provides the connection details: a Secret, a Service, or any object whose `status.binding.name`
    /// names a Secret.
    pub source: Source,
    /// A Secret or Service that the source owns, directly or indirectly. If set, the connection details come from this
    /// child instead of the Secret that the source's `status.binding.name` names.
    pub child: Option<Child>,
    /// The workload that receives the connection details.
    pub workload: Target,
    /// Whether each entry of the connection details is mounted as a file in
    /// `$SERVICE_BINDING_ROOT/<the Binding's name>`.
    #[default(true)]
    pub files: bool,
    /// Environment variables to set in the workload, as a map from a variable's name to an entry of the connection
    /// details, such as `DATABASE_URL: uri`. The pods are replaced when one of these entries changes.
    #[schemars(extend("maxProperties" = 64))]
    pub env: Option<BTreeMap<String, String>>,
    /// The value of the `type` entry in the connection details, such as `postgresql`. Default: the source's own `type`
    /// entry, or else the source's kind in lower case.
    #[serde(rename = "type")]
    #[schemars(length(min = 1, max = 253))]
    pub type_: Option<String>,
}

/// A reference to the object that provides the connection details, in the Binding's namespace.
#[windvane::schema]
pub struct Source {
    /// The `apiVersion` of the source object.
    #[schemars(length(max = 317), regex(pattern = r"^([a-z0-9.-]+/)?[a-z0-9]+$"))]
    pub api_version: String,
    /// The `kind` of the source object.
    #[schemars(length(max = 63), regex(pattern = r"^[A-Za-z][A-Za-z0-9-]*$"))]
    pub kind: String,
    /// The name of the source object.
    #[schemars(length(max = 253), regex(pattern = r"^[a-z0-9][a-z0-9.-]*$"))]
    pub name: String,
}

/// A reference to a Secret or Service that the source owns, directly or indirectly.
#[windvane::schema]
pub struct Child {
    /// The kind of the child object. A Service provides the entries `host` and `port`, and `port-<name>` for each named
    /// port.
    pub kind: ChildKind,
    /// The name of the child object.
    #[schemars(length(max = 253), regex(pattern = r"^[a-z0-9][a-z0-9.-]*$"))]
    pub name: String,
}

/// The kind of the child object that provides the connection details.
#[windvane::schema]
#[derive(Copy)]
pub enum ChildKind {
    /// The child object is a Secret.
    Secret,
    /// The child object is a Service.
    Service,
}

/// A reference to the workload that receives the connection details, in the Binding's namespace.
#[windvane::schema]
pub struct Target {
    /// The kind of the workload. This field cannot be changed.
    #[default(WorkloadKind::Deployment)]
    #[rule("self == oldSelf", "the workload cannot be changed: make another Binding")]
    pub kind: WorkloadKind,
    /// The name of the workload. This field cannot be changed.
    #[schemars(length(max = 253), regex(pattern = r"^[a-z0-9][a-z0-9.-]*$"))]
    #[rule("self == oldSelf", "the workload cannot be changed: make another Binding")]
    pub name: String,
    /// The names of the containers that receive the connection details. Default: all containers, including init
    /// containers.
    #[schemars(length(min = 1, max = 64))]
    pub containers: Option<Vec<String>>,
}

/// The kind of the workload that receives the connection details.
#[windvane::schema]
#[derive(Copy)]
pub enum WorkloadKind {
    /// The workload is a Deployment.
    Deployment,
    /// The workload is a StatefulSet.
    StatefulSet,
    /// The workload is a DaemonSet.
    DaemonSet,
    /// The workload is a CronJob.
    CronJob,
}

/// The observed state of a Binding.
#[windvane::status]
pub struct BindingStatus {
    /// The name of the Secret from which the workload's pods read the connection details.
    pub secret: Option<String>,
    /// The names of the entries in the Secret that `status.secret` names.
    pub entries: Vec<String>,
    /// Whether the operator's admission webhook checked the permissions of the user who wrote the spec.
    pub admission: Option<Admission>,
}

/// The record of whether the admission webhook checked a Binding's spec.
#[windvane::schema]
pub struct Admission {
    /// The `metadata.generation` of the Binding that this admission record applies to.
    pub generation: i64,
    /// The UID of the ValidatingWebhookConfiguration that the operator last observed.
    pub webhook: String,
    /// Whether the admission webhook was installed when the spec was written. If false, the Binding has no effect and
    /// reports `NotAdmitted`.
    pub checked: bool,
}

impl Source {
    pub(crate) fn group(&self) -> &str {
        self.api_version.rsplit_once('/').map_or("", |(group, _)| group)
    }

    /// The source itself, if it is of a kind that can be projected.
    pub(crate) fn as_child(&self) -> Option<Child> {
        let kind = match (self.group(), &*self.kind) {
            ("", "Secret") => ChildKind::Secret,
            ("", "Service") => ChildKind::Service,
            _ => return None,
        };
        Some(Child { kind, name: self.name.clone() })
    }
}

impl WorkloadKind {
    /// Its API group and its plural.
    pub(crate) fn resource(self) -> (&'static str, &'static str) {
        match self {
            Self::Deployment => ("apps", "deployments"),
            Self::StatefulSet => ("apps", "statefulsets"),
            Self::DaemonSet => ("apps", "daemonsets"),
            Self::CronJob => ("batch", "cronjobs"),
        }
    }
}
