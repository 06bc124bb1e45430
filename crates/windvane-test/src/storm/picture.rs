//! A world as it can be compared with another run's: no UIDs, times, namespaces or random names.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};
use windvane::jiff::Timestamp;

use super::{
    proxy::TOUCH,
    stage::Place,
    world::{Entry, Origin, World},
};
use crate::backup::PVC_BINDING_ANNOTATIONS;

/// What tells the story of an object, and not its state.
const HISTORY: [&str; 4] = [
    TOUCH,
    "deployment.kubernetes.io/revision",
    "deprecated.daemonset.template.generation",
    "kubectl.kubernetes.io/last-applied-configuration",
];

/// One run's world at one moment.
#[derive(Clone)]
pub(super) struct Snapshot {
    pub namespace: String,
    pub world: World,
}

pub(super) type Path = Vec<String>;
/// The leaves of an object. An empty map or list has none.
pub(super) type Fields = BTreeMap<Path, Value>;

/// By label, which is `Kind name`. Objects whose names are random share one.
pub(super) type Picture = BTreeMap<String, Likeness>;

#[derive(Clone, Default)]
pub(super) struct Likeness {
    pub origin: Option<Origin>,
    /// Those that exist.
    pub objects: Vec<(Place, Fields)>,
    pub created: usize,
    pub deleted: usize,
    pub rewritten: usize,
    /// How many are missing because they had completed before a restore.
    pub not_restored: usize,
    /// By the operator, of objects that it did not make.
    pub destroyed: usize,
}

/// How to tell a name that differs by chance.
#[derive(Default)]
pub(super) struct Naming {
    /// Labels that both runs of the baseline had.
    stable: BTreeSet<String>,
    /// How the others begin.
    stems: BTreeSet<String>,
}

impl Naming {
    pub fn learn(one: &Snapshot, other: &Snapshot) -> Self {
        let labels = |snapshot: &Snapshot| BTreeSet::from_iter(Self::default().picture(snapshot).into_keys());
        let (one, other) = (labels(one), labels(other));
        let stem = |label: &String, others: &BTreeSet<String>, own: &BTreeSet<String>| {
            let shared = |twin: &String| label.bytes().zip(twin.bytes()).take_while(|(a, b)| a == b).count();
            let common = &label[..label.floor_char_boundary(others.difference(own).map(shared).max()?)];
            common.rfind([' ', '-', '.', '/']).map(|end| common[..=end].to_owned())
        };
        let ones = one.difference(&other).filter_map(|label| stem(label, &other, &one));
        let stems =
            ones.chain(other.difference(&one).filter_map(|label| stem(label, &one, &other))).collect();
        Self { stable: one.intersection(&other).cloned().collect(), stems }
    }

    pub fn label(&self, namespace: &str, place: &Place, entry: &Entry) -> String {
        let (kind, metadata) = (entry.object["kind"].as_str().unwrap_or_default(), &entry.object["metadata"]);
        let elsewhere = place
            .namespace
            .as_ref()
            .filter(|its| *its != namespace)
            .map(|its| format!("{its}/"))
            .unwrap_or_default();
        let name =
            metadata["generateName"].as_str().map_or_else(|| place.name.clone(), |stem| format!("{stem}*"));
        let label = timeless(&format!("{kind} {elsewhere}{name}").replace(namespace, "{namespace}"));
        let stem = self
            .stems
            .iter()
            .rfind(|stem| label.starts_with(*stem))
            .filter(|_| !self.stable.contains(&label));
        stem.map_or(label, |stem| format!("{stem}*"))
    }

    pub fn picture(&self, snapshot: &Snapshot) -> Picture {
        let Snapshot { namespace, world } = snapshot;
        let mut aliases = Vec::new();
        for (place, entry) in world.ours() {
            let label = self.label(namespace, place, entry);
            let alias = |uid: &String| {
                (
                    uid.clone(),
                    format!("<the UID of {}{label}>", if entry.lives_on(uid) { "" } else { "a deleted " }),
                )
            };
            aliases.extend(entry.uids.iter().map(alias));
            aliases
                .extend(label.ends_with('*').then(|| (place.name.clone(), format!("<the name of {label}>"))));
        }
        aliases.push((namespace.clone(), "{namespace}".to_owned()));

        let mut picture = Picture::new();
        for (place, entry) in world.ours() {
            let likeness = picture.entry(self.label(namespace, place, entry)).or_default();
            likeness.origin = entry.origin;
            likeness.created += entry.times_created();
            likeness.deleted += entry.times_deleted();
            likeness.not_restored += usize::from(entry.is_not_restored);
            likeness.rewritten += entry.rewrites;
            likeness.destroyed +=
                if entry.origin == Some(Origin::Operator) { 0 } else { entry.destroyed.len() };
            if entry.exists && !entry.is_chancy() {
                let mut flattener = Flattener {
                    aliases: &aliases,
                    generation: &entry.object["metadata"]["generation"],
                    fields: Fields::new(),
                };
                flattener.value(&mut Vec::new(), &substance(entry));
                likeness.objects.push((place.clone(), flattener.fields));
            }
        }
        picture
    }
}

fn substance(entry: &Entry) -> Value {
    let mut object = Value::clone(&entry.object);
    // The scheduler's choice has no manager. Two baselines often agree on it by chance.
    if object["kind"] == "Pod" && !object["metadata"]["managedFields"].to_string().contains("f:nodeName") {
        object["spec"]["nodeName"].take();
    }
    // Kubernetes notes this when it binds a volume anew, as after a restore.
    if let Some(Value::Object(claim)) = object.pointer_mut("/spec/claimRef") {
        claim.remove("resourceVersion");
    }
    let kept = ["labels", "annotations", "ownerReferences", "finalizers", "deletionTimestamp"];
    object["metadata"] = Value::from_iter(kept.map(|field| (field, object["metadata"][field].take())));
    object["apiVersion"].take();
    object["kind"].take();
    if !entry.has_our_status {
        object["status"].take();
    }
    object
}

struct Flattener<'a> {
    aliases: &'a [(String, String)],
    generation: &'a Value,
    fields: Fields,
}

impl Flattener<'_> {
    fn value(&mut self, path: &mut Path, value: &Value) {
        let last = path.last().map(String::as_str);
        let leaf = match value {
            Value::Null => return,
            Value::Object(members) => {
                return members
                    .iter()
                    .filter(|(name, _)| !HISTORY.contains(&name.as_str()))
                    .filter(|(name, _)| !PVC_BINDING_ANNOTATIONS.contains(&name.as_str()))
                    .for_each(|(name, member)| self.enter(path, name, member));
            }
            // Their order tells only which came first.
            Value::Array(items) if matches!(last, Some("conditions" | "finalizers")) => {
                return items.iter().for_each(|item| {
                    self.enter(path, item.as_str().or(item["type"].as_str()).unwrap_or("?"), item)
                });
            }
            Value::Array(owners) if last == Some("ownerReferences") => {
                for owner in owners {
                    let name = ["kind", "name"].map(|field| owner[field].as_str().unwrap_or_default());
                    self.enter(path, &name.join("/"), owner);
                }
                return;
            }
            Value::Array(items) => {
                return items
                    .iter()
                    .enumerate()
                    .for_each(|(at, item)| self.enter(path, &at.to_string(), item));
            }
            Value::String(text) if text.parse::<Timestamp>().is_ok() => json!("<a time>"),
            Value::String(text) => json!(self.aliased(text)),
            Value::Number(number) if number.as_i64().is_some_and(is_now) => json!("<a time>"),
            _ if last == Some("observedGeneration") => {
                json!(if value == self.generation { "<the latest>" } else { "<an earlier one>" })
            }
            _ => value.clone(),
        };
        self.fields.insert(path.clone(), leaf);
    }

    fn enter(&mut self, path: &mut Path, step: &str, value: &Value) {
        path.push(self.aliased(step));
        self.value(path, value);
        path.pop();
    }

    fn aliased(&self, text: &str) -> String {
        let found = self.aliases.iter().filter(|(real, _)| text.contains(real));
        timeless(&found.fold(text.to_owned(), |text, (real, alias)| text.replace(real, alias)))
    }
}

/// With `*` for each number that is a time of today. Two runs in one minute would not show it as chance.
fn timeless(text: &str) -> String {
    let words = text.split_inclusive(|c: char| !c.is_ascii_digit());
    let mask = |word: &str| {
        let end = word.trim_start_matches(|c: char| c.is_ascii_digit());
        let is_time = word[..word.len() - end.len()].parse().is_ok_and(is_now);
        if is_time { format!("*{end}") } else { word.to_owned() }
    };
    if text.contains(|c: char| c.is_ascii_digit()) { words.map(mask).collect() } else { text.to_owned() }
}

/// In minutes, seconds or milliseconds since 1970.
fn is_now(number: i64) -> bool {
    const DAY: u64 = 24 * 3600;
    [number.saturating_mul(60), number, number / 1000]
        .iter()
        .any(|seconds| seconds.abs_diff(Timestamp::now().as_second()) < DAY)
}

/// Whether a condition holds for the object's latest spec, if it has that condition.
pub(super) fn condition(object: &Value, type_: &str) -> Option<bool> {
    let found =
        object["status"]["conditions"].as_array()?.iter().find(|condition| condition["type"] == type_)?;
    let is_current =
        found.get("observedGeneration").is_none_or(|seen| *seen == object["metadata"]["generation"]);
    Some(is_current && found["status"] == "True")
}

impl World {
    /// Whether anything says that it is still on its way.
    pub fn is_busy(&self) -> bool {
        let is_gone = |owner: &Value| {
            self.ours().any(|(_, entry)| !entry.exists && entry.object["metadata"]["uid"] == owner["uid"])
        };
        self.ours().filter(|(_, entry)| entry.exists).any(|(_, entry)| {
            let (object, metadata, status) =
                (&entry.object, &entry.object["metadata"], &entry.object["status"]);
            let is_workload =
                ["Deployment", "StatefulSet", "ReplicaSet"].iter().any(|kind| object["kind"] == *kind);
            let counts = ["replicas", "readyReplicas"].map(|count| status[count].as_i64().unwrap_or(0));
            metadata["deletionTimestamp"].is_string()
                || metadata["ownerReferences"].as_array().into_iter().flatten().any(is_gone)
                || (is_workload || status["observedGeneration"].is_number())
                    && status["observedGeneration"] != metadata["generation"]
                || is_workload && counts.iter().any(|count| object["spec"]["replicas"] != *count)
                || object["kind"] == "Pod"
                    && ["Pending", "Running"].iter().any(|phase| status["phase"] == *phase)
                    && condition(object, "Ready") != Some(true)
                || condition(object, "Reconciling") == Some(true)
        })
    }

    /// A user's object of which the operator says that it cannot make it so.
    pub fn troubled(&self) -> Option<String> {
        let theirs = self
            .ours()
            .filter(|(_, entry)| entry.exists && entry.origin == Some(Origin::User) && entry.has_our_status);
        let object = theirs.map(|(_, entry)| &entry.object).find(|object| {
            condition(object, "Ready") == Some(false) || condition(object, "Stalled") == Some(true)
        })?;
        Some(
            [&object["kind"], &object["metadata"]["name"]]
                .map(|word| word.as_str().unwrap_or_default())
                .join(" "),
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_time_of_today_is_masked() {
        let now = Timestamp::now().as_second();
        assert_eq!(timeless(&format!("job-{now}-é{}.v2", now / 60)), "job-*-é*.v2");
        assert_eq!(timeless("1073741824 of 8080"), "1073741824 of 8080");
    }
}
