//! The faults, their names, and which to run. Each is something that a real cluster does.

use std::{fmt, str::FromStr};

use windvane::{Error, Result};

use super::baseline::{Baseline, Expectation};

/// A step with more requests than this has faults at a seeded choice of them.
const MAX_PLACES: usize = 40;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Sort {
    None,
    Kill,
    LostReply,
    Conflict,
    Throttle,
    ServerError,
    ReadError,
    RolesDeleted,
    StartError,
    Outage,
    StaleRestart,
    WatchLag,
    WatchSkip,
    WatchGone,
    Slow,
    ChildDeleted,
    ChildEdited,
    Restore,
    Orphan,
    Foreground,
}

/// In each meaning, `{}` is the fault's target.
const SORTS: [(Sort, &str, &str); 20] = [
    (Sort::None, "none", "no fault"),
    (Sort::Kill, "kill", "the operator is killed once write {} of a step has landed"),
    (Sort::LostReply, "lost-reply", "write {} of a step lands, and its reply is lost"),
    (Sort::Conflict, "conflict", "somebody else changes the object just before write {} of a step"),
    (Sort::Throttle, "throttle", "write {} of a step gets 429"),
    (Sort::ServerError, "server-error", "from write {} of a step on, the server answers 5xx for a moment"),
    (Sort::ReadError, "read-error", "read {} of a step gets a 5xx"),
    (
        Sort::RolesDeleted,
        "roles-deleted",
        "the operator's roles are deleted before write {} of a step, and then restored",
    ),
    (Sort::StartError, "start-error", "the operator restarts, and its read {} gets a 5xx"),
    (Sort::Outage, "outage", "the operator is down while the user acts"),
    (
        Sort::StaleRestart,
        "stale-restart",
        "the operator restarts, and gets an old view of {} if it accepts one",
    ),
    (Sort::WatchLag, "watch-lag", "the watch of {} lags"),
    (Sort::WatchSkip, "watch-skip", "the watch of {} misses two steps, and ends with 410"),
    (Sort::WatchGone, "watch-gone", "every watch misses a step, and ends with 410"),
    (Sort::Slow, "slow", "the API server is three times slower"),
    (Sort::ChildDeleted, "child-deleted", "{} is deleted by hand"),
    (Sort::ChildEdited, "child-edited", "{} is edited by hand"),
    (Sort::Restore, "restore", "every object is restored from a backup, {}"),
    (Sort::Orphan, "orphan", "the user's objects are deleted with the orphan policy and applied again, {}"),
    (Sort::Foreground, "foreground", "the user deletes with the foreground policy"),
];

pub(super) const WITHOUT_MANAGED_FIELDS: &str = "without-managed-fields";
pub(super) const OPERATOR_DOWN: &str = "operator-down";

/// The faults that come in two variants: each variant's target, and what that target means.
const VARIANTS: [(Sort, &str, &str); 4] = [
    (Sort::Restore, "with-managed-fields", "as Velero does it"),
    (Sort::Restore, WITHOUT_MANAGED_FIELDS, "and the operator's objects lose their managedFields"),
    (Sort::Orphan, "operator-up", "with the operator running"),
    (Sort::Orphan, OPERATOR_DOWN, "with the operator down at the deletion"),
];

/// Written `sort:target@step,step`. With no steps, it strikes in each.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Fault {
    pub sort: Sort,
    /// A request's number in its step, a resource, or `Kind/name`.
    pub target: String,
    /// Counted from 0 here, and from 1 in text.
    pub steps: Vec<usize>,
}

impl Sort {
    pub fn name(self) -> &'static str {
        SORTS[self as usize].1
    }

    pub fn names() -> String {
        Vec::from_iter(SORTS[1..].iter().map(|(_, name, _)| *name)).join(", ")
    }

    /// Whether it is one of the ways in which an admin re-creates or deletes objects.
    pub fn is_lifecycle(self) -> bool {
        matches!(self, Self::Restore | Self::Orphan | Self::Foreground)
    }

    fn variants(self) -> impl Iterator<Item = &'static str> {
        VARIANTS.into_iter().filter(move |(sort, ..)| *sort == self).map(|(_, target, _)| target)
    }

    fn is_at_a_request(self) -> bool {
        (Self::Kill..=Self::RolesDeleted).contains(&self)
    }
}

impl FromStr for Sort {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let found = SORTS.iter().find(|(_, name, _)| *name == text).map(|(sort, ..)| *sort);
        found.ok_or_else(|| {
            Error::invalid(format_args!("{text:?} is no fault: choose among {}", Self::names()))
        })
    }
}

impl Fault {
    pub const NONE: Self = Self { sort: Sort::None, target: String::new(), steps: Vec::new() };

    pub fn strikes_in(&self, step: usize) -> bool {
        self.steps.is_empty() || self.steps.contains(&step)
    }

    /// The number of the request, if it strikes at one.
    pub fn place(&self) -> Option<usize> {
        self.target.parse().ok().filter(|_| self.sort.is_at_a_request())
    }

    /// The label of the child, if it strikes at one.
    pub fn child(&self) -> String {
        self.target.replacen('/', " ", 1)
    }

    /// Whether `name` means this fault in an exemption: it is the fault's sort, or its sort and target.
    pub fn is_named(&self, name: &str) -> bool {
        name.split_once(':')
            .map_or(name == self.sort.name(), |parts| parts == (self.sort.name(), &self.target))
    }

    pub fn meaning(&self) -> String {
        let variant = VARIANTS.iter().find(|(sort, target, _)| *sort == self.sort && *target == self.target);
        let target = match variant {
            Some((.., meaning)) => (*meaning).to_owned(),
            None if self.target.is_empty() => "anything".to_owned(),
            None => self.child(),
        };
        SORTS[self.sort as usize].2.replace("{}", &target)
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let steps = Vec::from_iter(self.steps.iter().map(|step| (step + 1).to_string())).join(",");
        f.write_str(self.sort.name())?;
        [(':', &self.target), ('@', &steps)]
            .iter()
            .filter(|(_, part)| !part.is_empty())
            .try_for_each(|(mark, part)| write!(f, "{mark}{part}"))
    }
}

impl FromStr for Fault {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (head, steps) = text.trim().split_once('@').unwrap_or((text.trim(), ""));
        let (sort, target) = head.split_once(':').unwrap_or((head, ""));
        let steps = steps
            .split_terminator(',')
            .map(|step| step.trim().parse::<usize>().ok()?.checked_sub(1))
            .collect::<Option<_>>();
        let steps = steps
            .ok_or_else(|| Error::invalid(format_args!("in {text:?}, write steps as `@2` or `@1,3`")))?;
        let sort: Sort = sort.to_lowercase().parse()?;
        if sort.is_lifecycle() && !target.is_empty() && !sort.variants().any(|variant| variant == target) {
            let variants =
                String::from_iter(sort.variants().map(|variant| format!(", {}:{variant}", sort.name())));
            return Err(Error::invalid(format_args!(
                "{text:?} is no fault: choose among {}{variants}",
                sort.name()
            )));
        }
        Ok(Self { sort, target: target.to_owned(), steps })
    }
}

/// Reads faults with commas between them. A comma before a number is part of a list of steps.
pub(super) fn parse_list(text: &str) -> Result<Vec<Fault>> {
    let mut names = Vec::<String>::new();
    for part in text.split_terminator(',').map(str::trim) {
        match names.last_mut() {
            Some(name) if part.parse::<usize>().is_ok() && name.contains('@') => *name += &format!(",{part}"),
            _ => names.push(part.to_owned()),
        }
    }
    if names.is_empty() {
        return Err(Error::invalid(format_args!("name a fault: choose among {}", Sort::names())));
    }
    names.iter().map(|name| name.parse()).collect()
}

/// Every fault that the baseline gives occasion for. One run has its fault in each step, so that
/// the number of runs follows the longest step and not the whole scenario.
pub(super) fn plan(baseline: &Baseline, rng: &mut fastrand::Rng) -> Vec<Fault> {
    let fault = |sort, target: &dyn fmt::Display, steps| Fault { sort, target: target.to_string(), steps };
    // A third run with no fault shows up a baseline that was wrong twice.
    let mut faults = vec![Fault::NONE];
    for (sort, ..) in SORTS.into_iter().filter(|(sort, ..)| sort.is_at_a_request()) {
        let count = if sort == Sort::ReadError { baseline.most_reads } else { baseline.most_writes };
        let mut places = rng.choose_multiple(1..=count, MAX_PLACES);
        places.sort();
        faults.extend(places.iter().map(|place| fault(sort, place, Vec::new())));
    }
    faults.extend(
        (1..=baseline.first_reads.min(MAX_PLACES)).map(|place| fault(Sort::StartError, &place, vec![0])),
    );
    faults.extend([Sort::Outage, Sort::WatchGone, Sort::Slow].map(|sort| fault(sort, &"", Vec::new())));
    faults.extend(
        baseline.listed_loosely.iter().map(|resource| fault(Sort::StaleRestart, resource, Vec::new())),
    );
    faults.extend(baseline.listed_loosely.is_empty().then(|| fault(Sort::StaleRestart, &"", Vec::new())));
    for resource in &baseline.watched {
        faults.push(fault(Sort::WatchLag, resource, Vec::new()));
        for parity in [0, 1] {
            // After a step that the operator refuses, things stay as they were, and so tell what it has skipped.
            let pairs = (parity..baseline.steps.len() - 1)
                .step_by(2)
                .filter(|step| baseline.steps[step + 1].is_sound);
            faults.extend(
                Some(Vec::from_iter(pairs))
                    .filter(|steps| !steps.is_empty())
                    .map(|steps| fault(Sort::WatchSkip, resource, steps)),
            );
        }
    }
    for sort in [Sort::ChildDeleted, Sort::ChildEdited] {
        for (label, steps) in baseline.children(sort) {
            let mut chosen =
                Vec::from_iter(steps.first().into_iter().chain(rng.choice(&steps[1..])).copied());
            chosen.dedup();
            faults.push(fault(sort, &label.replacen(' ', "/", 1), chosen));
        }
    }
    let steps_where = |holds: fn(&Expectation) -> bool| {
        Vec::from_iter((0..baseline.steps.len()).filter(|step| holds(&baseline.steps[*step])))
    };
    // What an operator leaves as it was after a step that it refuses, it cannot rebuild from the spec.
    let ready = steps_where(|step| step.is_sound && !step.is_cleared);
    if !ready.is_empty() {
        faults.extend(VARIANTS.map(|(sort, target, _)| fault(sort, &target, ready.clone())));
    }
    let deletions = steps_where(|step| step.is_deletion);
    if !deletions.is_empty() {
        faults.push(fault(Sort::Foreground, &"", deletions));
    }
    faults
}

/// Those of `planned` that `only` asks for. A fault with a target or steps runs just as it is written,
/// except that a variant of `restore` or `orphan` with no steps keeps to the steps that were planned.
pub(super) fn select(planned: Vec<Fault>, only: &[Fault]) -> Vec<Fault> {
    let expand = |wanted: &Fault| {
        let like = |fault: &Fault| {
            if wanted.steps.is_empty() {
                fault.clone()
            } else {
                Fault { steps: wanted.steps.clone(), ..fault.clone() }
            }
        };
        let of_its_sort = planned.iter().filter(|fault| fault.sort == wanted.sort);
        if wanted.target.is_empty() {
            Vec::from_iter(of_its_sort.map(like))
        } else if wanted.sort.is_lifecycle() && wanted.steps.is_empty() {
            Vec::from_iter(of_its_sort.filter(|fault| fault.target == wanted.target).cloned())
        } else {
            vec![wanted.clone()]
        }
    };
    if only.is_empty() { planned } else { only.iter().flat_map(expand).collect() }
}

/// At most `count`, with one of each sort before a second of any.
pub(super) fn sample(mut faults: Vec<Fault>, count: usize, rng: &mut fastrand::Rng) -> Vec<Fault> {
    faults.retain(|fault| fault.sort != Sort::None);
    rng.shuffle(&mut faults);
    let mut ranked = Vec::from_iter(faults.iter().enumerate().map(|(at, fault)| {
        (faults[..at].iter().filter(|earlier| earlier.sort == fault.sort).count(), fault.clone())
    }));
    ranked.sort_by_key(|(rank, fault)| (*rank, fault.sort != Sort::Kill));
    ranked.into_iter().take(count).map(|(_, fault)| fault).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fault_reads_back_from_its_name() {
        for (sort, name, _) in SORTS {
            assert_eq!(sort.name(), name);
        }
        for text in ["slow", "kill:2@3", "watch-skip:deployments.apps@1,3", "child-edited:ConfigMap/a-*@2"] {
            assert_eq!(text.parse::<Fault>().unwrap().to_string(), text);
        }
        assert!("kill@0".parse::<Fault>().is_err() && "flood".parse::<Fault>().is_err());
    }

    #[test]
    fn a_list_of_faults_is_split_between_faults_and_not_between_steps() {
        let faults = parse_list("restore@1,3, orphan:operator-down,foreground").unwrap();
        let names = Vec::from_iter(faults.iter().map(Fault::to_string));
        assert_eq!(names, ["restore@1,3", "orphan:operator-down", "foreground"]);
        for wrong in ["", "kill,2", "orphan:twice", "foreground:operator-down"] {
            assert!(parse_list(wrong).is_err(), "{wrong}");
        }
    }
}
