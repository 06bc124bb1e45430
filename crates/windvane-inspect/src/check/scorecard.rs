//! What operator-sdk's scorecard asks.

use windvane::serde_json::Value;

use super::{
    Finding, Judgement,
    Level::{Error, Warning},
    Rule,
    guidelines::{each_crd, has_status_subresource},
    subject::{Form, Object, Subject, fields},
};
use crate::list;

pub(super) const RULES: [Rule; 6] = [
    Rule {
        id: "samples",
        title: "Its samples have a spec, whose fields are in the schema",
        remedy: "Bring the sample and the CRD into line. The API server drops a field that it does not know.",
        judge: samples,
    },
    Rule {
        id: "status",
        title: "A status is a subresource",
        remedy: "Add subresources.status to the CRD.",
        judge: |subject| {
            each_crd(subject, |crd| {
                let is_plain =
                    crd.schema()["properties"]["status"].is_object() && !has_status_subresource(crd);
                is_plain.then(|| {
                    crd.finding(Warning, "spec.versions", "whoever may edit an object may write its status")
                })
            })
        },
    },
    Rule {
        id: "bundle",
        title: "Its OLM bundle is whole",
        remedy: "A bundle has metadata/annotations.yaml, one ClusterServiceVersion, and each CRD that this owns.",
        judge: bundle,
    },
    Rule {
        id: "bundle-resources",
        title: "Its bundle says what each kind is made of",
        remedy: "List them in the owned CRD's `resources`.",
        judge: |subject| {
            each_owned(subject, |owned, _| {
                owned["resources"][0].is_null().then(|| "lists no resources".into())
            })
        },
    },
    Rule {
        id: "spec-descriptors",
        title: "Its bundle describes the fields that its samples set",
        remedy: "Add specDescriptors.",
        judge: |subject| {
            each_owned(subject, |owned, samples| {
                let is_described =
                    |name: &String| list(&owned["specDescriptors"]).any(|it| it["path"] == **name);
                let set = samples.iter().flat_map(|sample| fields(&sample["spec"]).map(|(name, _)| name));
                let bare = Vec::from_iter(set.filter(|name| !is_described(name)).map(String::as_str));
                (!bare.is_empty()).then(|| format!("has no descriptor for {}", bare.join(", ")))
            })
        },
    },
    Rule {
        id: "status-descriptors",
        title: "Its bundle describes each status",
        remedy: "Add statusDescriptors.",
        judge: |subject| {
            each_owned(subject, |owned, _| {
                let has_status =
                    subject.crds().any(|crd| owned["name"] == crd.name() && has_status_subresource(crd));
                (has_status && owned["statusDescriptors"][0].is_null())
                    .then(|| "has no status descriptor".into())
            })
        },
    },
];

fn samples(subject: &Subject) -> Judgement {
    let samples = subject.samples();
    let judge = |sample: &Object| {
        let crd = subject.crds().find(|crd| crd.defines(&sample.value))?;
        let (spec, asked) = (&crd.value["spec"], sample.value["apiVersion"].as_str()?.rsplit('/').next()?);
        let version = list(&spec["versions"]).find(|version| version["name"] == asked);
        // Before `apiextensions.k8s.io/v1` a CRD could have just one version, and one schema for all.
        if version.is_none() && spec["version"] != asked {
            return Some(sample.finding(Error, "apiVersion", "its CRD has no such version"));
        }
        let schema = version.and_then(|it| it.get("schema")).unwrap_or(&spec["validation"]);
        let schema = schema["openAPIV3Schema"]["properties"].get("spec")?;
        if sample.value["spec"].is_null() {
            return Some(sample.finding(Warning, "spec", "it has none"));
        }
        let path = stray(&sample.value["spec"], schema)?;
        Some(sample.finding(Error, format!("spec{path}"), "the schema has no such field"))
    };
    let foreign = samples.iter().find(|sample| !subject.crds().any(|crd| crd.defines(&sample.value)));
    let doubt = foreign.map(|sample| format!("the CRD of {} is not here", sample.kind()));
    Judgement::from_iter(samples.iter().filter_map(judge))
        .doubting(doubt.or(samples.is_empty().then(|| "there are no samples here".into())))
}

/// The path of the first field that the API server would drop.
fn stray(value: &Value, schema: &Value) -> Option<String> {
    let is_closed = schema["properties"].is_object()
        && schema["x-kubernetes-preserve-unknown-fields"] != true
        && schema["x-kubernetes-embedded-resource"] != true;
    let mut items = list(value).enumerate();
    items.find_map(|(at, item)| Some(format!("[{at}]{}", stray(item, &schema["items"])?))).or_else(|| {
        fields(value).find_map(|(name, field)| {
            let below = match schema["properties"].get(name).or(schema.get("additionalProperties")) {
                Some(schema) => stray(field, schema)?,
                None => is_closed.then(String::new)?,
            };
            Some(format!(".{name}{below}"))
        })
    })
}

fn owned(version: &Object) -> impl Iterator<Item = (String, &Value)> {
    let all = list(&version.value["spec"]["customresourcedefinitions"]["owned"]).enumerate();
    all.map(|(at, owned)| (format!("spec.customresourcedefinitions.owned[{at}]"), owned))
}

fn bundle(subject: &Subject) -> Judgement {
    if subject.form != Form::Bundle {
        return Judgement::moot();
    }
    let Some(version) = subject.versions().next() else {
        return subject
            .objects
            .iter()
            .take(1)
            .map(|it| it.finding(Error, "", "its bundle has no ClusterServiceVersion"))
            .collect();
    };
    let mut findings = Vec::from_iter(
        subject.versions().skip(1).map(|it| it.finding(Error, "", "it is the bundle's second")),
    );
    let mut lacks = |field: &str, what: String| findings.push(version.finding(Error, field, what));
    for key in ["mediatype.v1", "manifests.v1", "metadata.v1", "package.v1", "channels.v1"] {
        if subject.bundle_annotations[format!("operators.operatorframework.io.bundle.{key}")].is_null() {
            lacks("", format!("metadata/annotations.yaml gives no {key}"));
        }
    }
    if let Err(error) = version.examples() {
        lacks("metadata.annotations", format!("alm-examples is not a list in JSON: {error}"));
    }
    if !list(&version.value["spec"]["installModes"]).any(|mode| mode["supported"] == true) {
        lacks("spec.installModes", "it supports none".into());
    }
    for (path, owned) in
        owned(version).filter(|(_, owned)| !subject.crds().any(|crd| owned["name"] == crd.name()))
    {
        lacks(&path, format!("the CRD {} is not in the bundle", owned["name"]));
    }
    for crd in subject.crds().filter(|crd| !owned(version).any(|(_, owned)| owned["name"] == crd.name())) {
        lacks(
            "spec.customresourcedefinitions.owned",
            format!("it does not own the bundle's CRD {}", crd.name()),
        );
    }
    findings.into_iter().collect()
}

/// `judge` gets the samples of that kind and version too.
fn each_owned(subject: &Subject, judge: impl Fn(&Value, Vec<&Value>) -> Option<String>) -> Judgement {
    let Some(version) = subject.versions().next() else { return Judgement::moot() };
    let samples = subject.samples();
    let finding = |(path, owned): (String, &Value)| -> Option<Finding> {
        let ending = format!("/{}", owned["version"].as_str()?);
        let is_its = |it: &&Value| {
            it["kind"] == owned["kind"] && it["apiVersion"].as_str().is_some_and(|it| it.ends_with(&ending))
        };
        let fault = judge(owned, samples.iter().map(|sample| &sample.value).filter(is_its).collect())?;
        Some(version.finding(Warning, path, format!("{} {fault}", owned["kind"].as_str()?)))
    };
    owned(version).filter_map(finding).collect()
}
