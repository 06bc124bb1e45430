//! The crate in the current folder, as cargo sees it.

use std::{
    env,
    io::BufReader,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use anyhow::{Context, Result, bail, ensure};
use cargo_metadata::{Message, MetadataCommand, Package};
use clap::Args;

/// The operator's package.
pub(crate) fn current() -> Result<Package> {
    let manifest = manifest()
        .context("there is no Cargo.toml here or above: make a project with `windvane new NAME`")?;
    let packages = MetadataCommand::new().manifest_path(&manifest).no_deps().exec()?.packages;
    let package = packages.into_iter().find(|package| package.manifest_path == manifest);
    let package = package.with_context(|| {
        format!("{} is a workspace: go to an operator's folder in it", manifest.display())
    })?;
    let uses_sdk = package.dependencies.iter().any(|dependency| dependency.name == "windvane");
    ensure!(uses_sdk, "the crate `{}` does not depend on windvane", package.name);
    Ok(package)
}

fn manifest() -> Option<PathBuf> {
    env::current_dir().ok()?.ancestors().map(|folder| folder.join("Cargo.toml")).find(|file| file.is_file())
}

/// Its folder of sample objects, if it has one.
pub(crate) fn samples() -> Option<PathBuf> {
    Some(manifest()?.with_file_name("samples")).filter(|folder| folder.is_dir())
}

pub(crate) fn root(package: &Package) -> Result<&Path> {
    Ok(package.manifest_path.parent().context("the manifest has no folder")?.as_std_path())
}

#[derive(Args)]
pub(crate) struct Program {
    /// Which of the crate's programs is the operator, if it has several
    #[arg(long, value_name = "NAME")]
    bin: Option<String>,
    /// Give the dependencies the features of the whole workspace, so that its operators share one build of them
    #[arg(long)]
    workspace: bool,
}

#[derive(Args)]
pub(crate) struct Build {
    /// Build with optimisations
    #[arg(long)]
    release: bool,
    #[command(flatten)]
    program: Program,
}

impl Build {
    /// The flags that gave this.
    pub fn words(&self) -> impl Iterator<Item = String> {
        let bin = self.program.bin.iter().map(|bin| format!("--bin={bin}"));
        let switches = [self.program.workspace.then_some("--workspace"), self.release.then_some("--release")];
        bin.chain(switches.into_iter().flatten().map(str::to_owned))
    }

    /// Builds the operator for this machine.
    pub fn run(&self) -> Result<PathBuf> {
        built(&mut self.program.cargo(&current()?, self.release)?)
    }
}

impl Program {
    /// The `cargo build` for it.
    pub fn cargo(&self, package: &Package, release: bool) -> Result<Command> {
        let programs: Vec<&str> =
            package.targets.iter().filter(|target| target.is_bin()).map(|target| &*target.name).collect();
        let name = match (self.bin.as_deref().or(package.default_run.as_deref()), &programs[..]) {
            (Some(name), _) | (None, &[name]) => name,
            (None, []) => bail!("the crate `{}` has no program", package.name),
            (None, _) => bail!("choose a program with --bin: {}", programs.join(", ")),
        };
        let mut cargo = Command::new(env::var_os("CARGO").unwrap_or("cargo".into()));
        cargo.args(["build", "--message-format=json-render-diagnostics", "--bin", name, "--manifest-path"]);
        cargo.arg(&package.manifest_path).args(release.then_some("--release"));
        cargo.args(self.workspace.then_some("--workspace"));
        Ok(cargo)
    }
}

/// Runs that command, with cargo's own progress, and returns the program.
pub(crate) fn built(cargo: &mut Command) -> Result<PathBuf> {
    let mut child = cargo.stdout(Stdio::piped()).spawn().context("cannot start cargo")?;
    let messages = Message::parse_stream(BufReader::new(child.stdout.take().context("cargo has no output")?));
    let built = messages.filter_map(|message| match message {
        Ok(Message::CompilerArtifact(artifact)) => artifact.executable,
        _ => None,
    });
    let program = built.last();
    ensure!(child.wait()?.success(), "the operator does not build");
    Ok(program.context("cargo built no program")?.into())
}
