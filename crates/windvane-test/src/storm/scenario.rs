//! What a campaign plays, and how it is read from a file.

use std::{
    collections::BTreeMap,
    fs,
    num::NonZeroUsize,
    path::{Path, PathBuf},
    time::Duration,
};

use serde::Deserialize;
use serde_json::Value;
use windvane::{
    __private::{blank_as_empty, read_manifests},
    Error, Result,
};

use super::fault::{Fault, Sort};

const MAX_STEPS: usize = 200;

/// The steps of a campaign, with what they need and what is exempt. `docs/storm.md` has the format.
#[derive(Clone, Debug, Default)]
pub struct Scenario {
    pub(super) setup: Vec<Value>,
    /// What to make steps from, if there are none.
    pub(super) samples: Vec<Value>,
    pub(super) steps: Vec<Step>,
    pub(super) exemptions: Vec<Exemption>,
    pub(super) checks: Vec<CommandCheck>,
    pub(super) env: BTreeMap<String, String>,
    pub(super) patience: Option<Duration>,
    pub(super) parallel: Option<NonZeroUsize>,
    pub(super) alone: bool,
    pub(super) folder: PathBuf,
}

/// One thing that a user does, and what they then wait for.
#[derive(Clone, Debug)]
pub(super) struct Step {
    pub action: Action,
    pub waits: Vec<Wait>,
    /// Whether the operator is expected to refuse it, and to leave things as they were.
    pub is_invalid: bool,
}

#[derive(Clone, Debug)]
pub(super) enum Action {
    Apply(Vec<Value>),
    Patch(Patch),
    Delete(Vec<Name>),
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub(super) struct Name {
    pub api_version: Option<String>,
    pub kind: String,
    pub name: String,
    pub namespace: Option<String>,
}

#[derive(Clone, Debug)]
pub(super) struct Patch {
    pub target: Name,
    pub subresource: Option<String>,
    pub with: Value,
}

#[derive(Clone, Debug)]
pub(super) struct Wait {
    pub target: Name,
    pub condition: Option<String>,
    pub matches: Option<Value>,
    pub gone: bool,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Exemption {
    pub kind: Option<String>,
    /// May end in `*`.
    pub name: Option<String>,
    /// A path such as `status.lastSync`, which is then not compared.
    pub field: Option<String>,
    /// Oracles and faults. With a `field`, the faults under which that field is not compared.
    #[serde(default)]
    pub from: Vec<String>,
    pub why: String,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct CommandCheck {
    pub name: String,
    pub run: Vec<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct File {
    /// Each is a path, or an object.
    #[serde(deserialize_with = "blank_as_empty")]
    setup: Vec<Value>,
    #[serde(deserialize_with = "blank_as_empty")]
    samples: Vec<Value>,
    #[serde(deserialize_with = "blank_as_empty")]
    steps: Vec<FileStep>,
    #[serde(deserialize_with = "blank_as_empty")]
    exempt: Vec<Exemption>,
    #[serde(deserialize_with = "blank_as_empty")]
    checks: Vec<CommandCheck>,
    #[serde(deserialize_with = "blank_as_empty")]
    env: BTreeMap<String, String>,
    patience: Option<String>,
    parallel: Option<NonZeroUsize>,
    alone: bool,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct FileStep {
    apply: Option<Value>,
    patch: Option<Value>,
    delete: Option<Name>,
    wait: Option<Value>,
    #[serde(default)]
    invalid: bool,
}

impl Scenario {
    /// Reads a file. The paths in it start from its folder.
    pub fn read(file: impl AsRef<Path>) -> Result<Self> {
        let file = file.as_ref();
        let read = || Self::parse(&fs::read_to_string(file)?, std::path::absolute(file)?.with_file_name(""));
        read().map_err(|error| error.context(file.display()))
    }

    /// Reads text. The paths in it start from the current folder.
    pub fn from_yaml(text: &str) -> Result<Self> {
        Self::parse(text, std::env::current_dir()?)
    }

    pub(super) fn of_project(folder: &Path) -> Result<Self> {
        match folder.join("storm.yaml") {
            file if file.exists() => Self::read(file),
            _ => Self::parse("", std::path::absolute(folder)?),
        }
    }

    fn parse(text: &str, folder: PathBuf) -> Result<Self> {
        let mut file =
            serde_saphyr::from_str::<Option<File>>(text).map_err(Error::invalid)?.unwrap_or_default();
        if file.steps.len() > MAX_STEPS {
            return Err(Error::invalid(format_args!("a scenario has at most {MAX_STEPS} steps")));
        }
        if file.steps.is_empty() && file.samples.is_empty() {
            if !folder.join("samples").is_dir() {
                return Err(Error::invalid(
                    "there is nothing to play: give `steps` or `samples`, or make a folder samples/",
                ));
            }
            file.samples.push("samples".into());
        }
        if let Some(check) = file.checks.iter().find(|check| check.run.is_empty()) {
            return Err(Error::invalid(format_args!("the check {:?} has nothing to `run`", check.name)));
        }
        file.exempt.iter().try_for_each(Exemption::check)?;
        let mut steps = Vec::new();
        for (at, step) in file.steps.into_iter().enumerate() {
            step.add_to(&mut steps, &folder)
                .map_err(|error| error.context(format_args!("entry {} of `steps`", at + 1)))?;
        }
        let patience = file.patience.as_deref().map(windvane::parse_duration).transpose();
        Ok(Self {
            setup: objects(&file.setup, &folder)?,
            samples: objects(&file.samples, &folder)?,
            patience: patience.map_err(|error| Error::invalid(error).context("patience"))?,
            exemptions: file.exempt,
            checks: file.checks,
            env: file.env,
            parallel: file.parallel,
            alone: file.alone,
            steps,
            folder,
        })
    }
}

impl FileStep {
    fn add_to(self, steps: &mut Vec<Step>, folder: &Path) -> Result<()> {
        fn take<T: serde::de::DeserializeOwned>(fields: &mut Value, name: &str) -> Result<Option<T>> {
            let value = fields.as_object_mut().and_then(|fields| fields.remove(name));
            value.map(serde_json::from_value).transpose().map_err(|error| Error::invalid(error).context(name))
        }

        let action = match (self.apply, self.patch, self.delete, self.wait) {
            (Some(source), None, None, None) => Action::Apply(objects(&[source], folder)?),
            (None, Some(mut fields), None, None) => Action::Patch(Patch {
                with: take(&mut fields, "with")?.ok_or_else(|| Error::invalid("a patch needs `with`"))?,
                subresource: take(&mut fields, "subresource")?,
                target: serde_json::from_value(fields)?,
            }),
            (None, None, Some(name), None) => Action::Delete(vec![name]),
            (None, None, None, Some(mut fields)) => {
                let wait = Wait {
                    condition: take(&mut fields, "condition")?,
                    matches: take(&mut fields, "matches")?,
                    gone: take(&mut fields, "gone")?.unwrap_or(false),
                    target: serde_json::from_value(fields)?,
                };
                steps
                    .last_mut()
                    .ok_or_else(|| Error::invalid("a `wait` must follow another step"))?
                    .waits
                    .push(wait);
                return Ok(());
            }
            _ => return Err(Error::invalid("write just one of `apply`, `patch`, `delete` and `wait`")),
        };
        steps.push(Step { is_invalid: self.invalid, ..action.into() });
        Ok(())
    }
}

fn objects(sources: &[Value], folder: &Path) -> Result<Vec<Value>> {
    let mut objects = Vec::new();
    for source in sources {
        match source.as_str() {
            Some(path) => objects.extend(read_manifests(&folder.join(path))?),
            None => objects.push(source.clone()),
        }
    }
    objects.retain(|object| object["kind"] != "Kustomization");
    let is_whole = |object: &&Value| {
        [&object["apiVersion"], &object["kind"], &object["metadata"]["name"]]
            .iter()
            .all(|part| part.is_string())
    };
    match objects.iter().find(|object| !is_whole(object)) {
        Some(odd) => Err(Error::invalid(format_args!(
            "an object of the kind {} lacks `apiVersion`, `kind` or `metadata.name`",
            odd["kind"]
        ))),
        None => Ok(objects),
    }
}

impl From<Action> for Step {
    fn from(action: Action) -> Self {
        Self { action, waits: Vec::new(), is_invalid: false }
    }
}

impl Name {
    pub fn of(object: &Value) -> Self {
        let text = |value: &Value| value.as_str().map(str::to_owned);
        Self {
            api_version: text(&object["apiVersion"]),
            kind: text(&object["kind"]).unwrap_or_default(),
            name: text(&object["metadata"]["name"]).unwrap_or_default(),
            namespace: text(&object["metadata"]["namespace"]),
        }
    }
}

impl std::fmt::Display for Name {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} {}", self.kind, self.name)
    }
}

impl Action {
    pub fn targets(&self) -> Vec<Name> {
        match self {
            Self::Apply(objects) => objects.iter().map(Name::of).collect(),
            Self::Patch(patch) => vec![patch.target.clone()],
            Self::Delete(names) => names.clone(),
        }
    }
}

impl std::fmt::Display for Action {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let targets = Vec::from_iter(self.targets().iter().map(Name::to_string)).join(", ");
        match self {
            Self::Apply(_) => write!(f, "apply {targets}"),
            Self::Patch(patch) if patch.target.kind == "Secret" => write!(f, "patch {targets}"),
            Self::Patch(patch) => write!(f, "patch {targets} with {}", patch.with),
            Self::Delete(_) => write!(f, "delete {targets}"),
        }
    }
}

impl Wait {
    pub fn holds(&self, object: Option<&Value>) -> bool {
        let Some(object) = object else { return self.gone };
        let has = |type_: &String| super::picture::condition(object, type_) == Some(true);
        !self.gone && self.condition.iter().all(has) && self.matches.iter().all(|part| contains(object, part))
    }
}

fn contains(whole: &Value, part: &Value) -> bool {
    part.as_object().map_or_else(
        || whole == part,
        |fields| fields.iter().all(|(name, part)| contains(&whole[name], part)),
    )
}

impl Exemption {
    const ORACLES: [&str; 3] = ["end-state", "churn", "leftovers"];

    fn check(&self) -> Result<()> {
        let is_oracle = |name: &String| Self::ORACLES.contains(&name.as_str());
        let is_fault = |name: &String| {
            name.parse::<Fault>().is_ok_and(|fault| {
                fault.is_named(name) && (fault.target.is_empty() || fault.sort.is_lifecycle())
            })
        };
        let is_known = |name: &&String| is_oracle(name) || is_fault(name);
        match self.from.iter().find(|name| !is_known(name)) {
            Some(name) => Err(Error::invalid(format_args!(
                "nothing can be exempt from {name:?}: choose among {}, {}",
                Self::ORACLES.join(", "),
                Sort::names()
            ))),
            None if self.from.is_empty() && self.field.is_none() => {
                Err(Error::invalid("an exemption needs either `from` or `field`"))
            }
            None if self.field.is_some() && self.from.iter().any(is_oracle) => {
                Err(Error::invalid("a `field` can be exempt `from` faults, and not from oracles"))
            }
            None => Ok(()),
        }
    }

    /// Whether it is about this object. `label` is its kind and its name.
    pub fn covers(&self, label: &str) -> bool {
        let (kind, name) = label.split_once(' ').unwrap_or((label, ""));
        let is_named =
            |wanted: &String| wanted.strip_suffix('*').map_or(wanted == name, |stem| name.starts_with(stem));
        self.kind.iter().all(|wanted| wanted.eq_ignore_ascii_case(kind)) && self.name.iter().all(is_named)
    }

    pub fn spares(&self, label: &str, from: &str) -> bool {
        self.field.is_none() && self.from.iter().any(|name| name == from) && self.covers(label)
    }

    /// Whether `from` names this fault.
    pub fn names(&self, fault: &Fault) -> bool {
        self.from.iter().any(|name| fault.is_named(name))
    }
}

impl std::fmt::Display for Exemption {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}", self.kind.as_deref().unwrap_or("everything"))?;
        self.name.iter().try_for_each(|name| write!(f, " {name}"))?;
        if let Some(field) = &self.field {
            write!(f, ", its {field}")?;
        }
        if !self.from.is_empty() {
            write!(f, ", from {}", self.from.join(", "))?;
        }
        write!(f, ": {}", self.why)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_scenario_is_read_as_people_save_it() {
        let text = "\u{feff}steps:\r\n- delete: {kind: A, name: 1}\r\n- wait: {kind: A, name: '1', gone: true}\r\nexempt:\r\nenv: {PORT: 80}\r\n";
        let scenario = Scenario::from_yaml(text).unwrap();
        assert_eq!(scenario.steps[0].action.to_string(), "delete A 1");
        assert!(scenario.steps[0].waits[0].holds(None) && scenario.env["PORT"] == "80");
    }

    #[test]
    fn each_mistake_is_named() {
        let step = "steps: [{delete: {kind: A, name: a}}]";
        for (text, complaint) in [
            ("step: []", "unknown field `step`"),
            ("steps: [{wait: {kind: A, name: a}}]", "entry 1 of `steps`: a `wait` must follow"),
            ("steps: [{}]", "just one of"),
            ("steps: [{patch: {kind: A, name: a}}]", "needs `with`"),
            ("steps: [{patch: {kind: A, nmae: a, with: {}}}]", "unknown field `nmae`"),
            ("steps: [{apply: absent.yaml}]", "absent.yaml"),
            ("steps: [{apply: {kind: A}}]", "lacks `apiVersion`"),
            (&format!("{step}\nexempt: [{{from: [luck], why: x}}]"), "exempt from \"luck\""),
            (&format!("{step}\nexempt: [{{field: a, from: [churn], why: x}}]"), "not from oracles"),
            (&format!("{step}\npatience: soon"), "patience: write a time"),
            ("", "nothing to play"),
        ] {
            let error = Scenario::from_yaml(text).unwrap_err().to_string();
            assert!(error.contains(complaint), "{text}: {error}");
        }
    }
}
