//! KubePlus's `Fn::ImportValue` and `Fn::AddLabel`, which are run as their object is admitted.

use std::collections::BTreeSet;

use windvane::{
    kube::api::{Patch, PatchParams},
    prelude::*,
    serde_json::{Value, json},
};
use windvane_inspect::{Inspector, Node, Right};

use crate::admission::demand;

const MAX_CALLS: usize = 32;
const MAX_LABELLED: usize = 100;
const ANNOTATIONS: &str = "/metadata/annotations/";
/// On an object whose `Fn::AddLabel` calls have run: a digest of those calls, whose text stays in the object.
const LABELS_ADDED_ANNOTATION: &str = "discovery.windvane.dev/labels-added";
/// Velero sets this label on every object that it restores.
const VELERO_RESTORE_LABEL: &str = "velero.io/restore-name";

#[derive(Debug, PartialEq)]
pub struct Call {
    /// Where it stands, as a JSON pointer.
    place: String,
    text: String,
    /// The key and the value for `AddLabel`.
    label: Option<(String, String)>,
    selection: Selection,
}

/// `Kind:namespace.name:Part(filter=text)`.
#[derive(Debug, PartialEq)]
struct Selection {
    kind: String,
    namespace: String,
    name: String,
    part: String,
    filter: String,
}

/// The calls that this request brings. A call that was stored before is not this requester's.
///
/// Nor is a call in an object that is being restored. It would run with the rights of the admin who restores, and
/// would refuse the object, because restored descendants have no owner references to be found by.
pub fn find(new: &Value, old: &Value) -> Result<Vec<Call>> {
    let is_created = old.is_null();
    if is_created && !new["metadata"]["labels"][VELERO_RESTORE_LABEL].is_null() {
        return Ok(Vec::new());
    }
    let (mut calls, mut pending) = (Vec::new(), vec![(String::new(), new)]);
    while let Some((place, value)) = pending.pop() {
        match value {
            Value::Object(fields) => {
                let escape = |name: &str| name.replace('~', "~0").replace('/', "~1");
                pending
                    .extend(fields.iter().map(|(name, field)| (format!("{place}/{}", escape(name)), field)));
            }
            Value::Array(items) => {
                pending.extend(items.iter().enumerate().map(|(at, it)| (format!("{place}/{at}"), it)))
            }
            Value::String(text) if old.pointer(&place) != Some(value) => {
                calls.extend(parse(&place, text.trim()).map_err(|error| error.context(&place))?);
            }
            _ => {}
        }
    }
    if is_created && new["metadata"]["annotations"][LABELS_ADDED_ANNOTATION] == label_calls_digest(new) {
        calls.retain(|call| call.label.is_none());
    }
    if calls.len() > MAX_CALLS {
        return Err(Error::invalid(format_args!("an object may have {MAX_CALLS} functions")));
    }
    Ok(calls)
}

fn label_calls_digest(object: &Value) -> String {
    let annotations = object["metadata"]["annotations"].as_object().into_iter().flatten();
    let texts = annotations.filter_map(|(_, text)| Some(text.as_str()?.trim()));
    let calls = BTreeSet::from_iter(texts.filter(|text| text.starts_with("Fn::AddLabel(")));
    names::digest(json!(calls).to_string())
}

/// `None` for other text, and for the functions of others, such as CloudFormation's.
fn parse(place: &str, text: &str) -> Result<Option<Call>> {
    let Some((function @ ("Fn::ImportValue" | "Fn::AddLabel"), rest)) = text.split_once('(') else {
        return Ok(None);
    };
    let adds_label = function == "Fn::AddLabel";
    if adds_label && !place.starts_with(ANNOTATIONS) {
        return Err(Error::invalid("Fn::AddLabel belongs in an annotation of the object itself"));
    }
    let read = || {
        let (mut arguments, mut label) = (rest.strip_suffix(')')?, None);
        if adds_label {
            let (pair, selection) = arguments.split_once(',')?;
            let (key, value) = pair.trim().rsplit_once('/')?;
            (arguments, label) = (selection, Some((key.into(), value.into())));
        }
        let [kind, object, part] = Vec::from_iter(arguments.splitn(3, ':').map(str::trim)).try_into().ok()?;
        let (namespace, name) = object.split_once('.')?;
        let (part, filter) = match part.split_once('(') {
            Some((part, filter)) => (
                part.trim(),
                filter.strip_suffix(')')?.trim().strip_prefix("filter")?.trim().strip_prefix('=')?,
            ),
            None => (part, ""),
        };
        let [kind, namespace, name, part, filter] =
            [kind, namespace, name, part, filter.trim().trim_matches(['"', '\''])].map(String::from);
        Some(Call {
            place: place.into(),
            text: text.into(),
            label,
            selection: Selection { kind, namespace, name, part, filter },
        })
    };
    let label = if adds_label { "key/value, " } else { "" };
    read().map(Some).ok_or_else(|| {
        Error::invalid(format_args!("write {function}({label}Kind:namespace.name:Service(filter=text))"))
    })
}

/// Nothing is labelled unless every call can be run.
pub async fn run(
    inspector: &Inspector,
    calls: Vec<Call>,
    object: &mut Value,
    is_dry_run: bool,
) -> Result<()> {
    let mut patches = Vec::new();
    for call in &calls {
        let prepare = async {
            let (kind, parts) =
                (inspector.kind(&call.selection.part)?, select(inspector, &call.selection).await?);
            let Some((key, value)) = &call.label else {
                object.pointer_mut(&call.place).into_iter().for_each(|text| *text = json!(parts[0].name));
                return only_one(&parts);
            };
            if patches.len() + parts.len() > MAX_LABELLED {
                return Err(Error::invalid(format_args!("an object may label {MAX_LABELLED} others")));
            }
            for Node { namespace, name, uid, .. } in parts {
                let (group, resource) = (&*kind.resource.group, &*kind.resource.plural);
                demand(
                    inspector,
                    Right {
                        verb: "patch",
                        group,
                        resource,
                        namespace: namespace.as_deref(),
                        name: Some(&name),
                    },
                )
                .await?;
                let patch = Patch::Merge(json!({"metadata": {"uid": uid, "labels": {key: value}}}));
                patches.push((call, inspector.api(kind, namespace.as_deref()), name, patch));
            }
            Ok(())
        };
        prepare.await.map_err(|error: Error| error.context(&call.text))?;
    }
    for dry_run in [true].into_iter().chain((!is_dry_run).then_some(false)) {
        for (call, api, name, patch) in &patches {
            let patched =
                api.patch_metadata(name, &PatchParams { dry_run, ..PatchParams::default() }, patch).await;
            patched.map_err(|error| Error::from(error).context(&call.text))?;
        }
    }
    if !patches.is_empty() {
        object["metadata"]["annotations"][LABELS_ADDED_ANNOTATION] = json!(label_calls_digest(object));
    }
    Ok(())
}

/// At least one. The requester may read each.
async fn select(
    inspector: &Inspector,
    Selection { kind, namespace, name, part, filter }: &Selection,
) -> Result<Vec<Node>> {
    let (whole, wanted) = (inspector.kind(kind)?, &inspector.kind(part)?.resource);
    let mut forest = inspector.trees(whole, namespace, Some(name)).await?;
    if forest.unlisted.contains(&inspector.kind(part)?.qualified()) {
        return Err(Error::failed(format_args!("the server of {part} does not answer")));
    }
    let root = forest.roots.pop().ok_or_else(|| {
        Error::invalid(format_args!("there is no {kind} {namespace}/{name} that you may read"))
    })?;
    // Anyone can give an object of theirs, in another namespace, the marks of a child.
    let owned =
        root.walk().into_iter().filter(|node| (&*node.api_version, &*node.kind) == ("v1", "Namespace"));
    let near = Vec::from_iter(owned.map(|node| &node.name).chain([namespace]));
    let is_near = |node: &Node| node.namespace.iter().all(|it| near.contains(&it));
    let fits = |node: &&Node| {
        (&node.api_version, &node.kind) == (&wanted.api_version, &wanted.kind)
            && node.name.contains(filter)
            && is_near(node)
    };
    let parts = Vec::from_iter(root.walk().into_iter().skip(1).filter(fits).cloned());
    match parts.is_empty() {
        true => Err(Error::invalid(format_args!(
            "{kind} {name} has no such {part} that you may read, or not yet"
        ))),
        false => Ok(parts),
    }
}

fn only_one(parts: &[Node]) -> Result<()> {
    let names = Vec::from_iter(parts.iter().map(|part| &*part.name));
    match names[..] {
        [_] => Ok(()),
        _ => Err(Error::invalid(format_args!("it fits {}: give a filter that fits one", names.join(", ")))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn calls_are_read_as_people_type_them() {
        let selection =
            |text| parse("/metadata/annotations/a", text).unwrap().map(|call| (call.label, call.selection));
        let plain = selection("Fn::ImportValue(MysqlCluster:ns.db.v2:Service(filter=master))").unwrap();
        assert_eq!((&*plain.1.namespace, &*plain.1.name, &*plain.1.filter), ("ns", "db.v2", "master"));
        assert_eq!(
            selection("Fn::ImportValue( MysqlCluster : ns.db.v2 : Service (filter = \"master\") )"),
            Some(plain)
        );
        let label = selection("Fn::AddLabel(example.com/app/shop, Moodle:ns.m:Deployment)").unwrap().0;
        assert_eq!(label, Some(("example.com/app".into(), "shop".into())));
        assert_eq!(selection("Fn::Join(a)"), None);
        for (place, text) in
            [("/spec/a", "Fn::ImportValue(Moodle:m:Service)"), ("/spec/a", "Fn::AddLabel(a/b, M:n.m:Pod)")]
        {
            assert!(parse(place, text).is_err(), "{text}");
        }
    }

    #[test]
    fn only_what_a_request_brings_is_run() {
        let call = "Fn::ImportValue(M:n.m:Service)";
        let found = find(&json!({"a/b": [call], "c": call}), &json!({"c": call})).unwrap();
        assert!(found.iter().map(|call| &call.place).eq(["/a~1b/0"]));
    }
}
