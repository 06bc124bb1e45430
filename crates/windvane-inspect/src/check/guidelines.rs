//! KubePlus's guidelines for operators, in its order.

use windvane::serde_json::Value;

use super::{
    Finding, Judgement,
    Level::{Error, Warning},
    Rule,
    rbac::{grants, laxities},
    subject::{Form, Object, Subject, fields},
};
use crate::list;
use crate::{annotation, man::UsagePlace};

pub(super) const RULES: [Rule; 18] = [
    Rule {
        id: "declarative",
        title: "Its kinds say what should be, not what to do (guideline 1)",
        remedy: "Describe the state that is wanted, or make the request an object of its own.",
        judge: declarative,
    },
    Rule {
        id: "descriptions",
        title: "Its kinds follow the API's conventions, and are described (guideline 2)",
        remedy: "Give each field a camelCase name and a description, which `kubectl explain` shows.",
        judge: descriptions,
    },
    Rule {
        id: "kubectl",
        title: "kubectl shows the state of its objects (guideline 3)",
        remedy: "Add additionalPrinterColumns.",
        judge: |subject| {
            each_crd(subject, |crd| {
                let has_columns = [crd.stored(), &crd.value["spec"]]
                    .iter()
                    .any(|it| it["additionalPrinterColumns"][0].is_object());
                let is_bare = !has_columns && crd.schema()["properties"]["status"].is_object();
                is_bare
                    .then(|| crd.finding(Warning, "spec.versions", "`kubectl get` shows only names and ages"))
            })
        },
    },
    Rule {
        id: "usage",
        title: "Its kinds say how they are used (guideline 4)",
        remedy: "Annotate the CRD with resource/usage: NAMESPACE.CONFIGMAP.KEY, and ship that ConfigMap.",
        judge: usage,
    },
    Rule {
        id: "configurable",
        title: "The software that it runs can be configured (guideline 5)",
        remedy: "Offer the software's own settings in the spec, or by a ConfigMap.",
        judge: |_| Judgement::unknown("only somebody who knows that software can tell"),
    },
    Rule { id: "chart", title: "It has a Helm chart (guideline 6)", remedy: "Publish one.", judge: chart },
    Rule {
        id: "crds-as-manifests",
        title: "Its CRDs are installed from manifests (guideline 7)",
        remedy: "Ship the CRDs as files, and take away the right to create them.",
        judge: |subject| {
            let (grants, doubt) = grants(subject);
            let creating = grants
                .iter()
                .filter(|it| it.allows("create", "apiextensions.k8s.io", "customresourcedefinitions"));
            Judgement::from_iter(
                creating.map(|grant| grant.finding(Warning, "it may create CRDs as it runs")),
            )
            .doubting(doubt)
        },
    },
    Rule {
        id: "crds-in-chart",
        title: "Its chart installs CRDs safely (guideline 8)",
        remedy: "Move the CRD to crds/, or annotate it with helm.sh/resource-policy: keep.",
        judge: crds_in_chart,
    },
    Rule {
        id: "service-account",
        title: "It has a service account of its own (guideline 9)",
        remedy: "Set serviceAccountName.",
        judge: |subject| {
            let all = subject.pods();
            let shared = all.iter().filter(|pods| pods.account() == "default");
            Judgement::from_iter(
                shared.map(|pods| {
                    pods.object.finding(Error, &pods.path, "it runs as `default`, as other pods do")
                }),
            )
            .doubting(all.is_empty().then(|| "there is no workload".into()))
        },
    },
    Rule {
        id: "operand-account",
        title: "The pods that it makes have an account of their own, or no token (guideline 10)",
        remedy: "Give them a service account, or set automountServiceAccountToken to false.",
        judge: |subject| {
            each_operand(subject, &["serviceaccount", "serviceaccountname"], |pod| {
                let is_shared =
                    pod["serviceAccountName"] == "default" && pod["automountServiceAccountToken"] != false;
                is_shared.then(|| "it has the token of the account `default`".into())
            })
        },
    },
    Rule {
        id: "operand-security",
        title: "The pods that it makes are confined, or can be (guideline 11)",
        remedy: "Meet the `restricted` Pod Security level, or let users set a security context.",
        judge: |subject| {
            each_operand(subject, &["securitycontext"], |pod| laxities(pod).pop().map(|(_, why)| why))
        },
    },
    Rule {
        id: "owner-references",
        title: "What it makes belongs to the object that it was made for (guideline 12)",
        remedy: "Set an owner reference on each child, or list its kinds in resource/composition.",
        judge: owner_references,
    },
    Rule {
        id: "validation",
        title: "Its specs are validated (guideline 13)",
        remedy: "Give the spec's fields types in openAPIV3Schema.",
        judge: |subject| {
            each_crd(subject, |crd| {
                let (root, is_open) =
                    (crd.schema(), |it: &Value| it["x-kubernetes-preserve-unknown-fields"] == true);
                let spec = root["properties"].get("spec").unwrap_or(root);
                let takes_anything = root.is_null() || is_open(spec) && spec["properties"].is_null();
                takes_anything.then(|| {
                    crd.finding(
                        Error,
                        "spec.versions",
                        "any spec is accepted, so a typing error goes unnoticed",
                    )
                })
            })
        },
    },
    Rule {
        id: "namespaced",
        title: "Tenants can have its objects in their own namespaces (guideline 14)",
        remedy: "Make the kinds that tenants use namespaced.",
        judge: |subject| {
            let is_any = subject.crds().any(|crd| crd.value["spec"]["scope"] != "Cluster");
            each_crd(subject, |crd| {
                (!is_any)
                    .then(|| crd.finding(Warning, "spec.scope", "it is cluster-scoped, as all its kinds are"))
            })
        },
    },
    Rule {
        id: "resources",
        title: "Users can set the resources of its pods (guideline 15)",
        remedy: "Offer requests and limits in the spec.",
        judge: |subject| offers(subject, "resources", &["resources", "limits", "memory"]),
    },
    Rule {
        id: "placement",
        title: "Users can choose the nodes of its pods (guideline 16)",
        remedy: "Offer a node selector or a node affinity in the spec.",
        judge: |subject| offers(subject, "a node selector", &["nodeselector", "nodeaffinity", "affinity"]),
    },
    Rule {
        id: "co-location",
        title: "Users can put its pods beside others (guideline 17)",
        remedy: "Offer a pod affinity in the spec.",
        judge: |subject| offers(subject, "a pod affinity", &["affinity"]),
    },
    Rule {
        id: "pod-labels",
        title: "Users can label its pods, for network policies (guideline 18)",
        remedy: "Offer labels for the pods in the spec.",
        judge: |subject| offers(subject, "labels", &["labels", "podmetadata", "inheritedmetadata"]),
    },
];

pub(super) fn each_crd(subject: &Subject, judge: impl Fn(&Object) -> Option<Finding>) -> Judgement {
    match subject.crds().next() {
        Some(_) => subject.crds().filter_map(judge).collect(),
        None => Judgement::unknown("there is no CRD here"),
    }
}

fn spec_fields(crd: &Object) -> impl Iterator<Item = (&String, &Value)> {
    fields(&crd.schema()["properties"]["spec"]["properties"])
}

fn declarative(subject: &Subject) -> Judgement {
    let judgement = each_crd(subject, |crd| {
        let is_order = |name: &&String| ["action", "actions", "operation", "trigger"].contains(&&***name);
        let name = spec_fields(crd).map(|(name, _)| name).find(is_order)?;
        Some(crd.finding(Warning, format!("spec.{name}"), "by its name this field is an order"))
    });
    judgement.doubting(Some("only the names of fields were looked at".into()))
}

fn descriptions(subject: &Subject) -> Judgement {
    each_crd(subject, |crd| {
        let bare =
            spec_fields(crd).filter(|(_, field)| field["description"].as_str().is_none_or(str::is_empty));
        let odd = spec_fields(crd)
            .filter(|(name, _)| name.contains(['_', '-']) || name.starts_with(char::is_uppercase));
        let parts =
            [("no description", Vec::from_iter(bare)), ("a name that is not camelCase", odd.collect())];
        let parts = parts.iter().filter_map(|(fault, all)| {
            Some(format!("{} of its spec's fields have {fault}, such as {}", all.len(), all.first()?.0))
        });
        let reason = Vec::from_iter(parts).join("; ");
        (!reason.is_empty()).then(|| crd.finding(Warning, "spec.versions", reason))
    })
}

fn usage(subject: &Subject) -> Judgement {
    each_crd(subject, |crd| {
        let found = |level, reason: String| Some(crd.finding(level, "metadata.annotations", reason));
        let Some(value) = annotation(crd.annotations(), "usage") else {
            return found(Warning, "it names no usage text".into());
        };
        let place = match UsagePlace::parse(value) {
            Ok(place) => place,
            Err(error) => return found(Error, format!("its usage annotation {value:?}: {error}")),
        };
        let is_there = |it: &Object| it.name() == place.config_map && it.value["data"][place.key].is_string();
        let reason = format!("there is no ConfigMap {} with the key {}", place.config_map, place.key);
        found(Error, reason).filter(|_| !subject.all("ConfigMap").any(is_there))
    })
}

fn chart(subject: &Subject) -> Judgement {
    let is_helms = |it: &Object| it.annotations()["meta.helm.sh/release-name"].is_string();
    match subject.form == Form::Chart || subject.objects.iter().any(is_helms) {
        true => Judgement::default(),
        false => Judgement::unknown("this is not from a chart, though there may be one"),
    }
}

fn crds_in_chart(subject: &Subject) -> Judgement {
    if subject.form != Form::Chart {
        return Judgement::unknown("this is not a chart");
    }
    each_crd(subject, |crd| {
        let is_template = crd
            .file
            .as_ref()
            .is_some_and(|file| file.trim_start_matches(&subject.chart).contains("templates/"));
        let is_kept = crd.annotations()["helm.sh/resource-policy"] == "keep";
        (is_template && !is_kept).then(|| {
            crd.finding(Error, "metadata.annotations", "an uninstall deletes it, and all its objects")
        })
    })
}

/// `None` if its roles are not known.
fn makes_pods(subject: &Subject) -> Option<bool> {
    let workloads = [
        ("", "pods"),
        ("apps", "deployments"),
        ("apps", "statefulsets"),
        ("apps", "daemonsets"),
        ("batch", "jobs"),
    ];
    let (grants, doubt) = grants(subject);
    let does = grants
        .iter()
        .any(|grant| workloads.iter().any(|(group, resource)| grant.allows("create", group, resource)));
    (does || doubt.is_none()).then_some(does)
}

/// `names` are in lower case, and may follow `pod`. It is not known which kinds lead to pods, so any will do.
fn has_field(subject: &Subject, names: &[&str]) -> bool {
    fn within(schema: &Value, names: &[&str]) -> bool {
        let is_it = |name: &String| {
            let name = name.to_lowercase();
            names.iter().any(|wanted| name == *wanted || name.strip_prefix("pod") == Some(wanted))
        };
        fields(&schema["properties"]).any(|(name, field)| is_it(name) || within(field, names))
            || ["items", "additionalProperties"]
                .iter()
                .any(|it| schema[it].is_object() && within(&schema[it], names))
    }
    subject.crds().any(|crd| within(&crd.schema()["properties"]["spec"], names))
}

fn offers(subject: &Subject, what: &str, names: &[&str]) -> Judgement {
    let is_open = |crd: &Object| crd.schema()["properties"]["spec"]["properties"].is_null();
    match (makes_pods(subject), subject.crds().next()) {
        (Some(false), _) => Judgement::moot(),
        _ if has_field(subject, names) => Judgement::default(),
        (None, _) => Judgement::unknown("it is not known whether it makes pods"),
        (_, Some(crd)) if !subject.crds().any(is_open) => [crd.finding(
            Warning,
            "spec.versions",
            format!("it may make pods, and none of its kinds has a field for {what}"),
        )]
        .into_iter()
        .collect(),
        _ => Judgement::unknown("the fields of its kinds are not known"),
    }
}

fn each_operand(subject: &Subject, names: &[&str], judge: fn(&Value) -> Option<String>) -> Judgement {
    match () {
        () if !subject.operands.is_empty() => subject
            .operands
            .iter()
            .filter_map(|pod| Some(pod.finding(Warning, "spec", judge(&pod.value["spec"])?)))
            .collect(),
        () if makes_pods(subject) == Some(false) => Judgement::moot(),
        () if has_field(subject, names) => {
            Judgement::unknown("a kind has a field for it, but none of its pods was seen")
        }
        () => Judgement::unknown("no kind has a field for it, and none of its pods was seen"),
    }
}

fn owner_references(subject: &Subject) -> Judgement {
    if subject.instances.is_empty() {
        return Judgement::unknown(
            subject.unseen.as_deref().unwrap_or("that shows only in a cluster that has its objects"),
        );
    }
    let is_bare = |crd: &Object| {
        let mut own =
            subject.instances.iter().filter(|it| crd.value["spec"]["names"]["kind"] == it.kind).peekable();
        own.peek().is_some()
            && own.all(|instance| instance.children.is_empty() && instance.ready != Some(false))
    };
    let has_any = subject.instances.iter().any(|instance| !instance.children.is_empty());
    let judgement = each_crd(subject, |crd| {
        let declared =
            annotation(crd.annotations(), "composition").filter(|kinds| !kinds.trim().is_empty())?;
        is_bare(crd).then(|| {
            crd.finding(
                Warning,
                "metadata.annotations",
                format!("it is made of {declared}, yet its objects own nothing"),
            )
        })
    });
    judgement.doubting(
        subject.unseen.clone().or((!has_any).then(|| "its objects own nothing, and may need nothing".into())),
    )
}

pub(super) fn has_status_subresource(crd: &Object) -> bool {
    list(&crd.value["spec"]["versions"])
        .chain([&crd.value["spec"]])
        .any(|it| it["subresources"].get("status").is_some())
}
