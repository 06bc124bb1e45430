//! What counts as a failure.

use std::{collections::BTreeSet, fmt};

use serde::Serialize;

use super::{
    baseline::Baseline,
    fault::Fault,
    picture::{Fields, Likeness, Picture},
    world::Origin,
};

/// Which rule a failure breaks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Oracle {
    /// After each step, the objects are as they are with no fault.
    EndState,
    /// No object is created or deleted, and no Secret's value replaced, more often than with no fault.
    Churn,
    /// Writes stop once all is as it should be.
    Quiet,
    /// Once the user's objects are deleted, nothing of them is left.
    Leftovers,
    /// The operator neither panics nor exits.
    Crash,
    /// A check of the author's.
    Check,
}

/// One way in which a run is not as it should be.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Difference {
    /// Its kind and name.
    pub object: String,
    /// A path in it, or what was counted.
    pub field: String,
    /// With no fault.
    pub expected: String,
    /// With the fault.
    pub found: String,
}

#[derive(Clone, Debug)]
pub(super) struct Finding {
    pub oracle: Oracle,
    pub summary: String,
    pub differences: Vec<Difference>,
}

impl fmt::Display for Oracle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(serde_json::json!(self).as_str().unwrap_or_default())
    }
}

impl fmt::Display for Difference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, {}: {} in place of {}", self.object, self.field, self.found, self.expected)
    }
}

impl Finding {
    pub fn new(oracle: Oracle, summary: impl ToString) -> Self {
        Self { oracle, summary: summary.to_string(), differences: Vec::new() }
    }

    fn of(oracle: Oracle, summary: &str, differences: Vec<Difference>) -> Option<Self> {
        (!differences.is_empty()).then(|| Self { oracle, summary: summary.into(), differences })
    }
}

impl Baseline {
    /// How the objects differ from the baseline's after a step.
    pub fn compare(&self, step: usize, found: &Picture, fault: &Fault) -> Option<Finding> {
        let (expectation, nothing) = (&self.steps[step], Likeness::default());
        let (mut differences, mut has_more) = (Vec::new(), false);
        for label in BTreeSet::from_iter(expectation.picture.keys().chain(found.keys())) {
            let (expected, found) =
                (expectation.picture.get(label).unwrap_or(&nothing), found.get(label).unwrap_or(&nothing));
            // A fault gives an operator cause to touch what it otherwise leaves alone, and the other way round.
            let is_a_bystander = [(expected, found), (found, expected)]
                .iter()
                .any(|(one, other)| one.origin == Some(Origin::Touched) && other.origin.is_none());
            if self.spares(label, "end-state") || self.is_exempt_from(label, fault) || is_a_bystander {
                continue;
            }
            let allowed = found.objects.len()..=found.objects.len() + found.not_restored;
            if !allowed.contains(&expected.objects.len()) {
                has_more |= found.objects.len() > expected.objects.len();
                differences.push(count(
                    label,
                    "how many there are",
                    expected.objects.len(),
                    found.objects.len(),
                ));
                continue;
            }
            let mut unmatched = Vec::from_iter(expected.objects.iter().map(|(_, fields)| fields));
            for (_, fields) in &found.objects {
                let all =
                    unmatched.iter().map(|wanted| self.differences(label, wanted, fields, fault)).enumerate();
                if let Some((at, closest)) = all.min_by_key(|(_, differences)| differences.len()) {
                    unmatched.swap_remove(at);
                    differences.extend(closest);
                }
            }
        }
        match has_more && expectation.is_cleared {
            true => Finding::of(Oracle::Leftovers, "something is left after the deletion", differences),
            false => Finding::of(
                Oracle::EndState,
                "the objects do not become what they do with no fault",
                differences,
            ),
        }
    }

    /// `deeds` is how often a hand has deleted or edited the fault's child.
    pub fn churn(&self, step: usize, found: &Picture, fault: &Fault, deeds: usize) -> Option<Finding> {
        let child = &fault.child();
        let (mut differences, nothing) = (Vec::new(), Likeness::default());
        for (label, found) in found.iter().filter(|(label, _)| self.counts_churn(label, fault)) {
            let expected = self.steps[step].picture.get(label).unwrap_or(&nothing);
            let own = if label == child { deeds } else { 0 };
            // A password that is made anew goes into other Secrets too.
            let rewrites = if child.starts_with("Secret ") { deeds * 2 } else { 0 };
            let counts = match found.origin {
                Some(Origin::Operator) => vec![
                    ("times created", expected.created, found.created, own),
                    ("times deleted", expected.deleted, found.deleted, own),
                    ("times a value was replaced", expected.rewritten, found.rewritten, rewrites),
                ],
                _ => vec![("times the operator deleted it", expected.destroyed, found.destroyed, 0)],
            };
            let excessive =
                counts.into_iter().filter(|(_, expected, found, allowance)| *found > expected + allowance);
            differences
                .extend(excessive.map(|(what, expected, found, _)| count(label, what, expected, found)));
        }
        Finding::of(
            Oracle::Churn,
            "something was made or destroyed more often than with no fault",
            differences,
        )
    }

    /// Which of the operator's objects were deleted between two moments, with an orphaning between them.
    pub fn deleted_orphans(&self, before: &Picture, after: &Picture, fault: &Fault) -> Option<Finding> {
        let deletions = |likeness: &Likeness| {
            likeness.deleted + likeness.objects.iter().filter(|(_, fields)| is_terminating(fields)).count()
        };
        let mut differences = Vec::new();
        for (label, before) in before.iter().filter(|(label, _)| self.counts_churn(label, fault)) {
            let found = after.get(label).map_or(0, deletions);
            if before.origin == Some(Origin::Operator) && found > deletions(before) {
                differences.push(count(label, "times deleted", deletions(before), found));
            }
        }
        Finding::of(Oracle::Churn, "something was deleted although its parent was orphaned", differences)
    }

    fn counts_churn(&self, label: &str, fault: &Fault) -> bool {
        !self.spares(label, "churn") && !self.is_exempt_from(label, fault)
    }

    /// What is left after a deletion even with no fault, and in which step.
    pub fn leftovers(&self) -> Option<(usize, Finding)> {
        self.steps.iter().enumerate().filter(|(_, step)| step.is_cleared).find_map(|(at, step)| {
            let is_left = |left: &Likeness| {
                left.objects
                    .iter()
                    .any(|(_, fields)| left.origin == Some(Origin::Operator) || is_terminating(fields))
            };
            let left =
                step.picture.iter().filter(|(label, left)| is_left(left) && !self.spares(label, "leftovers"));
            let differences =
                left.map(|(label, left)| count(label, "how many there are", 0, left.objects.len())).collect();
            Some((at, Finding::of(Oracle::Leftovers, "something is left after the deletion", differences)?))
        })
    }

    fn differences(&self, label: &str, expected: &Fields, found: &Fields, fault: &Fault) -> Vec<Difference> {
        let show = |value: Option<&serde_json::Value>, path: &[String], mask: &str| match value {
            None => "nothing".to_owned(),
            Some(_) if label.starts_with("Secret ") && path[0] != "metadata" => mask.to_owned(),
            Some(value) => value.to_string(),
        };
        let paths = BTreeSet::from_iter(expected.keys().chain(found.keys()));
        let differing = paths
            .into_iter()
            .filter(|path| expected.get(*path) != found.get(*path) && !self.ignores(label, path, fault));
        let describe = |path: &Vec<String>| Difference {
            object: label.to_owned(),
            field: path.join("."),
            expected: show(expected.get(path), path, "a secret value"),
            found: show(found.get(path), path, "another secret value"),
        };
        differing.map(describe).collect()
    }
}

fn is_terminating(fields: &Fields) -> bool {
    fields.keys().any(|path| *path == ["metadata", "deletionTimestamp"])
}

fn count(label: &str, what: &str, expected: usize, found: usize) -> Difference {
    Difference {
        object: label.to_owned(),
        field: what.to_owned(),
        expected: expected.to_string(),
        found: found.to_string(),
    }
}
