//! An operator's objects, and the questions that several rules ask of them.

use serde::Serialize;
use windvane::serde_json::{self, Value};

use super::{Finding, Level};
use crate::{Node, list};

/// What an operator was read from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Form {
    /// Plain files.
    #[default]
    Manifests,
    /// What Helm has made of a chart.
    Chart,
    /// An OLM bundle.
    Bundle,
    /// A cluster.
    Live,
}

/// Where a finding is.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Place {
    /// Unless it is in a cluster.
    pub file: Option<String>,
    /// Where the object's document begins.
    pub line: Option<u64>,
    /// As `Kind/name`.
    pub object: String,
    /// The path within it.
    pub field: String,
}

/// An operator to judge.
#[derive(Default)]
pub struct Subject {
    pub(super) form: Form,
    pub(super) objects: Vec<Object>,
    /// A bundle's `metadata/annotations.yaml`.
    pub(super) bundle_annotations: Value,
    /// In a cluster: the trees of some of its objects.
    pub(super) instances: Vec<Node>,
    /// And the pods in those.
    pub(super) operands: Vec<Object>,
    /// Why some of those trees are missing, or not whole.
    pub(super) unseen: Option<String>,
    /// For a chart: its folder, as findings name it.
    pub(super) chart: String,
}

#[derive(Clone)]
pub(super) struct Object {
    pub value: Value,
    pub file: Option<String>,
    pub line: Option<u64>,
}

/// The pods of one of the operator's workloads.
pub(super) struct Pods<'a> {
    pub object: &'a Object,
    pub path: String,
    pub spec: &'a Value,
}

pub(super) fn words(value: &Value) -> Vec<&str> {
    list(value).filter_map(Value::as_str).collect()
}

pub(super) fn fields(value: &Value) -> impl Iterator<Item = (&String, &Value)> {
    value.as_object().into_iter().flatten()
}

impl Object {
    pub fn kind(&self) -> &str {
        self.value["kind"].as_str().unwrap_or_default()
    }

    pub fn name(&self) -> &str {
        self.value["metadata"]["name"].as_str().unwrap_or_default()
    }

    pub fn namespace(&self) -> Option<&str> {
        self.value["metadata"]["namespace"].as_str()
    }

    pub fn annotations(&self) -> &Value {
        &self.value["metadata"]["annotations"]
    }

    pub fn finding(&self, level: Level, field: impl Into<String>, reason: impl Into<String>) -> Finding {
        let object = format!("{}/{}", self.kind(), self.name());
        let place = Place { file: self.file.clone(), line: self.line, object, field: field.into() };
        Finding { level, place, reason: reason.into() }
    }

    /// Of a CRD: the version that is stored.
    pub fn stored(&self) -> &Value {
        list(&self.value["spec"]["versions"])
            .find(|version| version["storage"] == true)
            .unwrap_or(&Value::Null)
    }

    /// Of a CRD. Before `apiextensions.k8s.io/v1` all versions could share one.
    pub fn schema(&self) -> &Value {
        self.stored()["schema"]
            .get("openAPIV3Schema")
            .unwrap_or(&self.value["spec"]["validation"]["openAPIV3Schema"])
    }

    /// Of a ClusterServiceVersion.
    pub fn examples(&self) -> serde_json::Result<Vec<Value>> {
        serde_json::from_str(self.annotations()["alm-examples"].as_str().unwrap_or("[]"))
    }

    /// Of a CRD.
    pub fn defines(&self, object: &Value) -> bool {
        let (spec, group) =
            (&self.value["spec"], object["apiVersion"].as_str().and_then(|it| it.split_once('/')));
        spec["names"]["kind"] == object["kind"] && group.is_some_and(|(group, _)| spec["group"] == group)
    }
}

impl Pods<'_> {
    pub fn account(&self) -> &str {
        let named =
            ["serviceAccountName", "serviceAccount"].into_iter().find_map(|field| self.spec[field].as_str());
        named.filter(|name| !name.is_empty()).unwrap_or("default")
    }

    pub fn containers(&self) -> impl Iterator<Item = &Value> + Clone {
        list(&self.spec["initContainers"]).chain(list(&self.spec["containers"]))
    }
}

impl Subject {
    pub(super) fn all<'a>(&'a self, kind: &'a str) -> impl Iterator<Item = &'a Object> + Clone {
        self.objects.iter().filter(move |object| object.kind() == kind)
    }

    pub(super) fn crds(&self) -> impl Iterator<Item = &Object> + Clone {
        self.all("CustomResourceDefinition")
    }

    pub(super) fn versions(&self) -> impl Iterator<Item = &Object> + Clone {
        self.all("ClusterServiceVersion")
    }

    /// Whether it has what runs the operator. Most rules cannot be judged without that.
    pub fn has_workload(&self) -> bool {
        !self.pods().is_empty()
    }

    pub(super) fn pods(&self) -> Vec<Pods<'_>> {
        let workloads =
            ["Deployment", "StatefulSet", "DaemonSet"].into_iter().flat_map(|kind| self.all(kind));
        let plain = workloads.map(|object| Pods {
            object,
            path: "spec.template.spec".into(),
            spec: &object.value["spec"]["template"]["spec"],
        });
        let bundled = self.versions().flat_map(|object| {
            list(&object.value["spec"]["install"]["spec"]["deployments"]).enumerate().map(move |(at, it)| {
                Pods {
                    object,
                    path: format!("spec.install.spec.deployments[{at}].spec.template.spec"),
                    spec: &it["spec"]["template"]["spec"],
                }
            })
        });
        plain.chain(bundled).collect()
    }

    /// Objects of its own kinds, among its files or in a bundle's `alm-examples`.
    pub(super) fn samples(&self) -> Vec<Object> {
        let examples = self.versions().flat_map(|version| {
            let all = version.examples().unwrap_or_default();
            all.into_iter().map(|value| Object { value, file: version.file.clone(), line: version.line })
        });
        let is_sample =
            |object: &&Object| self.form != Form::Live && self.crds().any(|crd| crd.defines(&object.value));
        self.objects.iter().filter(is_sample).cloned().chain(examples).collect()
    }

    pub(super) fn exception(&self, rule: &str) -> Option<&str> {
        let key = format!("check.windvane.dev/{rule}");
        self.objects
            .iter()
            .find_map(|object| object.annotations()[&key].as_str().filter(|why| !why.trim().is_empty()))
    }
}
