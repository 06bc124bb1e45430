//! `windvane run` and `windvane manifests`. The operator's own program knows its manifests.

use std::{
    ffi::OsString,
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use anyhow::{Context, Result, ensure};
use clap::Args;
use windvane::{
    Manifests,
    kube::{
        Client, Config,
        config::{KubeConfigOptions, Kubeconfig},
    },
};

use crate::{
    lab::{Up, Which},
    project::Build,
    sdk_error,
};

#[derive(Args)]
pub(crate) struct Scope {
    /// The namespace of the operator's service account [default: <operator>-system]
    #[arg(long, short, value_name = "NAME")]
    namespace: Option<String>,
    /// Watch only these namespaces, with commas between, under a Role in each [default: all]
    #[arg(long, value_name = "NAMES")]
    namespaces: Option<String>,
}

impl Scope {
    fn manifests(&self, program: &Path, output: &str) -> Command {
        let mut command = Command::new(program);
        command
            .args(["manifests", "--output", output])
            .args(self.namespace.iter().map(|name| format!("--namespace={name}")));
        command.envs(self.variable());
        command
    }

    fn variable(&self) -> Option<(&str, &String)> {
        self.namespaces.as_ref().map(|names| ("WINDVANE_NAMESPACES", names))
    }
}

#[derive(Args)]
pub(crate) struct PrintManifests {
    #[command(flatten)]
    scope: Scope,
    /// How to print them
    #[arg(long, short, default_value = "yaml", value_parser = ["yaml", "json"])]
    output: String,
    #[command(flatten)]
    build: Build,
}

impl PrintManifests {
    pub fn run(self) -> Result<()> {
        Err(self.scope.manifests(&self.build.run()?, &self.output).exec())
            .context("cannot start the operator")
    }
}

#[derive(Args)]
pub(crate) struct Run {
    #[command(flatten)]
    which: Which,
    /// Use the cluster of this kubeconfig, not the lab
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// Use the cluster of this context, not the lab
    #[arg(long, value_name = "NAME")]
    context: Option<String>,
    #[command(flatten)]
    scope: Scope,
    #[command(flatten)]
    build: Build,
    /// The operator's own flags
    #[arg(last = true)]
    flags: Vec<OsString>,
}

impl Run {
    pub async fn run(self) -> Result<()> {
        let program = self.build.run()?;
        let printed = self.scope.manifests(&program, "json").stderr(Stdio::inherit()).output()?;
        ensure!(printed.status.success(), "the operator did not print its manifests");
        let manifests = Manifests::from_json(&String::from_utf8(printed.stdout)?).map_err(sdk_error)?;

        let is_lab = self.kubeconfig.is_none() && self.context.is_none();
        let hint = is_lab.then(|| self.which.env_command());
        let lab = if is_lab { Some(Up::with_defaults(self.which).ensure().await?) } else { None };
        let kubeconfig = lab.as_ref().map(|lab| lab.kubeconfig.clone()).or(self.kubeconfig);
        let file = kubeconfig.as_ref().map_or_else(Kubeconfig::read, Kubeconfig::read_from)?;
        let options = KubeConfigOptions { context: self.context.clone(), ..KubeConfigOptions::default() };
        let mut config = Config::from_custom_kubeconfig(file, &options).await?;
        // A proxy cannot reach this machine's loopback.
        config.proxy_url.take_if(|_| is_lab);
        let url = config.cluster_url.clone();
        let installed = manifests.install(&Client::try_from(config)?).await;
        installed.map_err(sdk_error).with_context(|| format!("cannot install into the cluster at {url}"))?;

        eprintln!("Installed the CRDs and roles at {url}. Running as {}; Ctrl-C stops it.", manifests.user);
        if let Some(hint) = hint {
            eprintln!("In another terminal:\n  {hint}\n  kubectl apply -f samples/");
        }
        // The operator takes this process's place, so signals and the exit status are its own.
        let mut operator = Command::new(program);
        operator
            .env_remove("WINDVANE_KUBECONFIG")
            .env_remove("WINDVANE_CONTEXT")
            .env("WINDVANE_AS", &manifests.user);
        operator
            .envs(kubeconfig.iter().flat_map(|file| [("WINDVANE_KUBECONFIG", file), ("KUBECONFIG", file)]));
        operator.envs(self.context.map(|context| ("WINDVANE_CONTEXT", context))).envs(self.scope.variable());
        if let Some(lab) = lab {
            lab.controls().enter()?;
            let others = ["NO_PROXY", "no_proxy"]
                .into_iter()
                .find_map(|name| std::env::var(name).ok())
                .unwrap_or_default();
            // From a lab's own network, no proxy can be reached at all.
            let direct = if lab.controls().has_nodes() {
                "*".to_owned()
            } else {
                // kube refuses a list with an empty entry.
                Vec::from_iter(
                    ["127.0.0.1"].into_iter().chain(others.split(',').filter(|host| !host.trim().is_empty())),
                )
                .join(",")
            };
            operator.env("NO_PROXY", &direct).env("no_proxy", direct);
        }
        Err(operator.args(self.flags).exec()).context("cannot start the operator")
    }
}
