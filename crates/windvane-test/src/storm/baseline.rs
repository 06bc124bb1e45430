//! What two runs with no fault teach: what should be there after each step, and what is mere chance.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use serde_json::{Value, json};
use windvane::{Error, Result};

use super::{
    fault::{Fault, Sort},
    picture::{Fields, Naming, Path, Picture, Snapshot},
    run::Record,
    scenario::{Action, Exemption},
    stage::Stage,
    world::Origin,
};

/// The annotations and labels by which a Windvane operator's object is exempt: where, which, from what, and why.
const DECLARED: [(&str, &str, &[&str], &str); 3] = [
    ("annotations", "windvane.dev/retained", &["leftovers", "child-deleted"], "it is retained"),
    ("annotations", "windvane.dev/run-once", &["child-deleted", "child-edited"], "it is made once"),
    (
        "labels",
        "windvane.dev/deletion-marker",
        &["churn", "child-deleted", "child-edited"],
        "it only tells the SDK how its parent was deleted",
    ),
];

/// The SDK notes a parent's history in annotations that begin so. A parent that is applied anew has none.
const HISTORY_ANNOTATIONS: [&str; 2] = ["ran-once.windvane.dev/", "adopted.windvane.dev/"];

pub(super) struct Baseline {
    pub steps: Vec<Expectation>,
    pub naming: Naming,
    /// By label, the fields that differed between the two runs.
    pub chance: BTreeMap<String, BTreeSet<Path>>,
    pub exemptions: Vec<Exemption>,
    /// In any one step.
    pub most_writes: usize,
    pub most_reads: usize,
    /// Before the first step.
    pub first_reads: usize,
    pub watched: BTreeSet<String>,
    pub listed_loosely: BTreeSet<String>,
}

pub(super) struct Expectation {
    /// With the higher of the two runs' counts.
    pub picture: Picture,
    pub took: Duration,
    /// Whether the operator accepts the step, and so answers for its children after it.
    pub is_sound: bool,
    /// An object that is not ready after it.
    pub troubled: Option<String>,
    /// Whether the user has deleted all the objects that the operator serves.
    pub is_cleared: bool,
    /// Whether the step is a `delete`.
    pub is_deletion: bool,
}

impl Baseline {
    pub fn learn(stage: &Stage, one: &Record, other: &Record) -> Result<Self> {
        let ends = one.steps.last().zip(other.steps.last());
        let naming =
            ends.map(|(one, other)| Naming::learn(&one.snapshot, &other.snapshot)).unwrap_or_default();
        let (mut steps, mut chance) = (Vec::new(), BTreeMap::<_, BTreeSet<_>>::new());
        for (at, (one, other)) in one.steps.iter().zip(&other.steps).enumerate() {
            let (mut picture, twins) = (naming.picture(&one.snapshot), naming.picture(&other.snapshot));
            for label in BTreeSet::from_iter(picture.keys().chain(twins.keys()).cloned()) {
                let (likeness, twin) = (
                    picture.entry(label.clone()).or_default(),
                    twins.get(&label).cloned().unwrap_or_default(),
                );
                let is_exempt =
                    stage.scenario.exemptions.iter().any(|exemption| exemption.spares(&label, "end-state"));
                if likeness.objects.len() != twin.objects.len() && !is_exempt {
                    let (first, second) = (likeness.objects.len(), twin.objects.len());
                    return Err(Error::invalid(format_args!(
                        "two runs with no fault disagree after step {}: one has {first} of {label}, and the other {second}. \
                         Add a `wait`, or exempt it from end-state",
                        at + 1
                    )));
                }
                likeness.created = likeness.created.max(twin.created);
                likeness.deleted = likeness.deleted.max(twin.deleted);
                likeness.destroyed = likeness.destroyed.max(twin.destroyed);
                likeness.rewritten = likeness.rewritten.max(twin.rewritten);
                for (_, fields) in &likeness.objects {
                    let closest =
                        twin.objects.iter().map(|(_, twin)| disagreements(fields, twin)).min_by_key(Vec::len);
                    chance.entry(label.clone()).or_default().extend(closest.into_iter().flatten());
                }
            }
            let troubled = one.snapshot.world.troubled();
            let is_sound = !stage.scenario.steps[at].is_invalid && troubled.is_none();
            steps.push(Expectation {
                picture,
                took: one.took.max(other.took),
                is_sound,
                troubled,
                is_cleared: is_cleared(stage, &one.snapshot),
                is_deletion: matches!(stage.scenario.steps[at].action, Action::Delete(_)),
            });
        }
        chance.retain(|_, paths| !paths.is_empty());
        let both = || one.steps.iter().chain(&other.steps);
        Ok(Self {
            exemptions: [stage.scenario.exemptions.clone(), declared(&steps)].concat(),
            most_writes: both().map(|step| step.writes).max().unwrap_or(0),
            most_reads: both().map(|step| step.reads).max().unwrap_or(0),
            first_reads: one.first_reads,
            watched: one.watched.clone(),
            listed_loosely: one.listed_loosely.clone(),
            steps,
            naming,
            chance,
        })
    }

    pub fn spares(&self, label: &str, from: &str) -> bool {
        self.exemptions.iter().any(|exemption| exemption.spares(label, from))
    }

    /// Whether the scenario exempts an object from this fault, which is `restore`, `orphan` or `foreground`.
    pub fn is_exempt_from(&self, label: &str, fault: &Fault) -> bool {
        let is_exempt = |exemption: &Exemption| {
            exemption.field.is_none() && exemption.names(fault) && exemption.covers(label)
        };
        fault.sort.is_lifecycle() && self.exemptions.iter().any(is_exempt)
    }

    /// Whether a field is not to be compared in a run with this fault.
    pub fn ignores(&self, label: &str, path: &Path, fault: &Fault) -> bool {
        let applies = |exemption: &Exemption| {
            exemption.covers(label) && (exemption.from.is_empty() || exemption.names(fault))
        };
        let within = |field: &String| format!("{}.", path.join(".")).starts_with(&format!("{field}."));
        let is_history = |name: &String| HISTORY_ANNOTATIONS.iter().any(|prefix| name.starts_with(prefix));
        if fault.sort == Sort::Orphan && path.last().is_some_and(is_history) {
            return true;
        }
        self.chance.get(label).is_some_and(|paths| paths.iter().any(|chancy| path.starts_with(chancy)))
            || self
                .exemptions
                .iter()
                .any(|exemption| exemption.field.iter().any(within) && applies(exemption))
    }

    /// The children that a fault by hand can be done to, with the steps after which.
    pub fn children(&self, sort: Sort) -> BTreeMap<&String, Vec<usize>> {
        let mut children: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for (at, step) in self.steps.iter().enumerate().filter(|(_, step)| step.is_sound && !step.is_cleared)
        {
            let made = step
                .picture
                .iter()
                .filter(|(_, child)| child.origin == Some(Origin::Operator) && !child.objects.is_empty());
            for (label, _) in made.filter(|(label, _)| !self.spares(label, sort.name())) {
                children.entry(label).or_default().push(at);
            }
        }
        children
    }

    /// Edits to a child after a step, as paths and values, of fields that are plainly the operator's:
    /// those that it changes itself in the scenario, data, and numbers that it has `sent`.
    pub fn edits(&self, label: &str, step: usize, sent: &Value) -> Vec<(Path, Value)> {
        let fields = |step: &'_ Expectation| {
            step.picture.get(label).and_then(|child| Some(child.objects.first()?.1.clone()))
        };
        let (mut varied, mut plain) = (Vec::new(), Vec::new());
        for (path, value) in fields(&self.steps[step]).unwrap_or_default() {
            if ["metadata", "status"].contains(&&*path[0]) || self.ignores(label, &path, &Fault::NONE) {
                continue;
            }
            let is_real = |other: &Value| {
                *other != value && !other.as_str().is_some_and(|text| text.contains(['<', '{']))
            };
            let mut others =
                self.steps.iter().filter(|step| step.is_sound).filter_map(|step| fields(step)?.remove(&path));
            let was_sent = sent.pointer(&pointer(&path)).is_some();
            match (others.find(is_real), value.as_i64()) {
                (Some(other), _) => varied.push((path, other)),
                // `edit`, in base64.
                _ if path[0] == "data" => plain.push((path, json!("ZWRpdA=="))),
                (_, Some(number)) if was_sent => plain.push((path, json!(number.saturating_add(1)))),
                _ => {}
            }
        }
        [varied, plain].concat()
    }
}

pub(super) fn pointer(path: &Path) -> String {
    path.iter().map(|step| format!("/{}", step.replace('~', "~0").replace('/', "~1"))).collect()
}

/// Where each has a key that the other lacks, the keys themselves are chance, and so their whole map is.
fn disagreements(one: &Fields, other: &Fields) -> Vec<Path> {
    let only_in = |one: &Fields, other: &Fields| {
        Vec::from_iter(one.keys().filter(|path| !other.contains_key(*path)).cloned())
    };
    let (ones, others) = (only_in(one, other), only_in(other, one));
    let widen = |path: &Path, counterparts: &[Path]| {
        let parent = &path[..path.len() - 1];
        let has_twin = counterparts.iter().any(|twin| twin[..twin.len() - 1] == *parent);
        if has_twin && !parent.is_empty() { parent.to_vec() } else { path.clone() }
    };
    let changed = one
        .iter()
        .filter(|(path, value)| other.get(*path).is_some_and(|twin| twin != *value))
        .map(|(path, _)| path.clone());
    changed
        .chain(ones.iter().map(|path| widen(path, &others)))
        .chain(others.iter().map(|path| widen(path, &ones)))
        .collect()
}

fn is_cleared(stage: &Stage, snapshot: &Snapshot) -> bool {
    let parents = snapshot.world.parents(stage);
    !parents.is_empty()
        && parents
            .iter()
            .all(|(_, entry)| !entry.exists || entry.object["metadata"]["deletionTimestamp"].is_string())
}

fn declared(steps: &[Expectation]) -> Vec<Exemption> {
    let mut found = BTreeMap::new();
    for (label, child) in steps.iter().flat_map(|step| &step.picture) {
        for (section, key, from, why) in DECLARED {
            let path = ["metadata", section, key].map(String::from);
            if let Some((kind, name)) = label
                .split_once(' ')
                .filter(|_| child.objects.iter().any(|(_, fields)| fields.contains_key(&path[..])))
            {
                let from = from.iter().map(|name| (*name).to_owned()).collect();
                found.insert(
                    (label, why),
                    Exemption {
                        kind: Some(kind.into()),
                        name: Some(name.into()),
                        field: None,
                        from,
                        why: why.into(),
                    },
                );
            }
        }
    }
    found.into_values().collect()
}
