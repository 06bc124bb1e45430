//! `windvane new` and `windvane add`.
//!
//! Each works out all its files first, and writes none if any is in the way.

mod names;
mod sdk;
mod source;

use std::{
    fs,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use anyhow::{Context, Result, bail, ensure};
use clap::{Args, Subcommand};

use crate::project;
use names::KindName;
use source::Sources;

macro_rules! template {
    ($name:literal) => {
        include_str!(concat!("../../templates/", $name, ".in"))
    };
}

#[derive(Args)]
pub(crate) struct New {
    /// The folder to make. Its name, such as `shop`, is the operator's
    path: PathBuf,
    /// The first kind [default: the name in upper camel case]
    #[arg(long)]
    kind: Option<String>,
    /// Its API group [default: <name>.example.com]
    #[arg(long)]
    group: Option<String>,
    /// Depend on the SDK in this checkout or git repository [default: where this command came from]
    #[arg(long, value_name = "PATH|URL")]
    sdk: Option<String>,
}

#[derive(Subcommand)]
pub(crate) enum Add {
    /// Add a kind, with a sample, a reconciler and a test
    Api {
        /// Such as `Order`
        kind: String,
        /// Its API group [default: that of the project's other kinds]
        #[arg(long)]
        group: Option<String>,
        /// Its API version
        #[arg(long, default_value = "v1")]
        version: String,
        /// Add just the kind and its sample
        #[arg(long)]
        no_controller: bool,
    },
    /// Add a reconciler for a kind of the project's, or for a built-in kind
    Controller {
        /// Such as `Order` or `Pod`
        kind: String,
    },
    /// Add defaulting and validation for a kind of the project's or a built-in one, or another version
    Webhook {
        /// Such as `Order` or `Pod`
        kind: String,
        /// Instead, add this version of the kind, such as `v2`, and the functions that convert it
        #[arg(long, value_name = "VERSION")]
        convert: Option<String>,
    },
}

impl New {
    pub fn run(self) -> Result<()> {
        let root = std::path::absolute(&self.path)?;
        let name = names::project(&root.file_name().unwrap_or_default().to_string_lossy())?;
        let kind =
            KindName::own(self.kind.as_ref().unwrap_or(&name)).context("choose another kind with --kind")?;
        let group = names::group(&self.group.unwrap_or_else(|| format!("{name}.example.com")))?;
        let is_taken = root.exists()
            && fs::read_dir(&root).map_or(true, |mut entries| {
                entries.any(|entry| entry.is_ok_and(|e| e.file_name() != ".git"))
            });
        ensure!(!is_taken, "{} exists already, and is not an empty folder", self.path.display());
        let sdk = sdk::Source::choose(self.sdk.as_deref())?;

        let mut plan = Plan::new(&root, &kind, &[("group", &group), ("version", "v1"), ("name", &name)]);
        plan.values.extend(["windvane", "windvane-test"].map(|package| (package, sdk.dependency(package))));
        plan.add("Cargo.toml", template!("Cargo.toml"));
        plan.add("Cargo.lock", sdk::lock());
        plan.add(".gitignore", "/dist\n/target\n");
        plan.add("Dockerfile", template!("Dockerfile"));
        plan.add("README.md", template!("README.md"));
        plan.add("src/main.rs", template!("main.rs"));
        plan.add_kind();
        plan.add(CONTROLLER, template!("workload_controller.rs"));
        plan.write(None)?;
        eprintln!(
            "Its kind is {}; --kind chooses another. Next:\n  cd {}\n  cargo test\n  windvane run",
            kind.camel,
            shlex::try_quote(&self.path.to_string_lossy())?
        );
        Ok(())
    }
}

const CONTROLLER: &str = "src/{{module}}_controller.rs";
const CONTROL: &str = ".control({{module}}_controller::{{Kind}}Reconciler)";

impl Add {
    pub fn run(self) -> Result<()> {
        let package = project::current()?;
        let root = project::root(&package)?;
        let sources = Sources::read(&root.join("src"))?;
        let (plan, modules, call): (_, &[&str], _) = match self {
            Self::Api { kind, group, version, no_controller } => {
                let kind = KindName::own(&kind)?;
                ensure!(
                    sources.kind(&kind.camel).is_none(),
                    "the project has the kind {} already",
                    kind.camel
                );
                let group = group.or_else(|| sources.kinds.first().map(|known| known.group.clone()));
                let group = names::group(&group.context("the project has no kind yet: give --group")?)?;
                let mut plan =
                    Plan::new(root, &kind, &[("group", &group), ("version", &names::version(&version)?)]);
                plan.add_kind();
                if no_controller {
                    (plan, &["{{module}}"], ".resource::<{{module}}::{{Kind}}>()")
                } else {
                    plan.add(CONTROLLER, template!("workload_controller.rs"));
                    (plan, &["{{module}}", "{{module}}_controller"], CONTROL)
                }
            }
            Self::Controller { kind } => {
                let kind = KindName::any(&kind)?;
                ensure!(!sources.reconciled.contains(&kind.camel), "{} has a reconciler already", kind.camel);
                let arguments = if sources.kind(&kind.camel).is_some() { "" } else { "(foreign)" };
                let home = home_of(&sources, &kind)?;
                let mut plan = Plan::new(root, &kind, &[("home", &home), ("arguments", arguments)]);
                plan.add(CONTROLLER, template!("controller.rs"));
                (plan, &["{{module}}_controller"], CONTROL)
            }
            Self::Webhook { kind, convert: None } => {
                let kind = KindName::any(&kind)?;
                let mut plan = Plan::new(root, &kind, &[("home", &home_of(&sources, &kind)?)]);
                plan.add("src/{{module}}_webhook.rs", template!("webhook.rs"));
                (
                    plan,
                    &["{{module}}_webhook"],
                    ".defaults({{module}}_webhook::default).validate({{module}}_webhook::validate)",
                )
            }
            Self::Webhook { kind, convert: Some(version) } => {
                let plan = plan_version(root, &sources, &KindName::any(&kind)?, &names::version(&version)?)?;
                let call = ".convert({{module}}_{{version}}::from_{{stored}}, {{module}}_{{version}}::to_{{stored}})";
                (plan, &["{{module}}_{{version}}"], call)
            }
        };
        let modules: Vec<String> = modules.iter().map(|module| plan.fill(module)).collect();
        plan.write(Some(sources.register(&modules, &plan.fill(call))?))
    }
}

/// The module from which to import a kind.
fn home_of(sources: &Sources, kind: &KindName) -> Result<String> {
    match (sources.kind(&kind.camel), names::built_in(&kind.camel)) {
        (Some(own), _) => Ok(own.module.clone()),
        (None, Some(module)) => Ok(format!("windvane::k8s_openapi::api::{module}")),
        (None, None) => {
            let own = Vec::from_iter(sources.kind_names()).join(", ");
            bail!(
                "{0} is neither built in nor among the project's kinds ({own}): `windvane add api {0}` makes it",
                kind.camel
            )
        }
    }
}

/// A copy of a kind's spec at another version.
fn plan_version(root: &Path, sources: &Sources, kind: &KindName, version: &str) -> Result<Plan> {
    let stored = sources
        .kind(&kind.camel)
        .with_context(|| format!("{} is not a kind of the project's", kind.camel))?;
    let is_taken = sources.kinds.iter().any(|known| known.name == kind.camel && known.version == version);
    ensure!(!is_taken, "{} has the version {version} already", kind.camel);
    let spec = &stored.spec;
    let fields: String = spec.fields.iter().map(|field| format!("{field}: spec.{field}, ")).collect();
    let values = [
        ("version", version),
        ("stored", &stored.version),
        ("home", &stored.module),
        ("Spec", &spec.name),
        ("fields", &fields),
        ("imports", &spec.imports),
        ("spec", &format!("{}{version:?}{}", spec.before_version, spec.after_version)),
    ];
    let mut plan = Plan::new(root, kind, &values);
    plan.add("src/{{module}}_{{version}}.rs", template!("version.rs"));
    Ok(plan)
}

/// Files about to be written, with `{{name}}` filled in.
struct Plan {
    root: PathBuf,
    values: Vec<(&'static str, String)>,
    files: Vec<(PathBuf, String)>,
}

impl Plan {
    fn new(root: &Path, kind: &KindName, more: &[(&'static str, &str)]) -> Self {
        let values = [("Kind", &*kind.camel), ("module", &kind.snake), ("sample", &kind.kebab)];
        let values = values.iter().chain(more).map(|&(name, value)| (name, value.to_owned())).collect();
        Self { root: root.to_owned(), values, files: Vec::new() }
    }

    fn fill(&self, template: &str) -> String {
        self.values
            .iter()
            .fold(template.to_owned(), |text, (name, value)| text.replace(&format!("{{{{{name}}}}}"), value))
    }

    fn add(&mut self, path: &str, template: &str) {
        self.files.push((self.root.join(self.fill(path)), self.fill(template)));
    }

    fn add_kind(&mut self) {
        self.add("src/{{module}}.rs", template!("kind.rs"));
        self.add("samples/{{sample}}.yaml", template!("sample.yaml"));
    }

    /// `edited` is an existing file with its new text.
    fn write(&self, edited: Option<(PathBuf, String)>) -> Result<()> {
        let shown = |path: &Path| path.strip_prefix(&self.root).unwrap_or(path).display().to_string();
        if let Some((path, _)) = self.files.iter().find(|(path, _)| path.exists()) {
            bail!("{} exists already; nothing was changed", shown(path));
        }
        let files =
            self.files.iter().map(|file| ("created", file)).chain(edited.iter().map(|file| ("edited", file)));
        for (verb, (path, text)) in files {
            let is_rust = path.extension().is_some_and(|extension| extension == "rs");
            let formatted = is_rust.then(|| format(&self.root, text)).flatten();
            fs::create_dir_all(path.parent().unwrap_or(&self.root))
                .and_then(|()| fs::write(path, formatted.as_ref().unwrap_or(text)))
                .with_context(|| format!("cannot write {}", path.display()))?;
            eprintln!("{verb:>8} {}", shown(path));
        }
        Ok(())
    }
}

/// Where lines break depends on how long the names are. Without rustfmt, the code is just as right.
fn format(root: &Path, code: &str) -> Option<String> {
    use std::io::Write;
    let mut rustfmt = Command::new("rustfmt");
    rustfmt
        .args(["--edition", "2024"])
        .current_dir(root)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::null());
    let mut child = rustfmt.spawn().ok()?;
    child.stdin.take()?.write_all(code.as_bytes()).ok()?;
    let output = child.wait_with_output().ok().filter(|output| output.status.success())?;
    String::from_utf8(output.stdout).ok()
}
