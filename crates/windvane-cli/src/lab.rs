//! `windvane lab`.

use std::{path::PathBuf, process::Command};

use anyhow::{Context, Result};
use clap::{Args, Subcommand};
use windvane_lab::{
    LabOptions, Programs, Toolset,
    named::{Address, NamedLab},
};

use crate::progress;

const DEFAULT_LAB: &str = "default";

#[derive(Subcommand)]
pub(crate) enum LabCommand {
    /// Start a control plane, which stays up until `lab down`
    Up(Up),
    /// Print the exports for KUBECONFIG and PATH: eval "$(windvane lab env)"
    Env(Which),
    /// Stop a lab, and remove its data
    Down(Which),
    /// Download the lab's programs now, to work offline later
    Fetch {
        /// `kubernetes` or `postgres` [default: both]
        toolsets: Vec<Toolset>,
        /// Install nothing: solve the packages afresh, and print a lock for this platform
        #[arg(long)]
        print_lock: bool,
    },
    /// The process that holds a lab. `up` starts it.
    #[command(hide = true)]
    Hold(Up),
}

#[derive(Args)]
pub(crate) struct Which {
    /// Which lab. Several can be up at once
    #[arg(long, env = "WINDVANE_LAB", default_value = DEFAULT_LAB, value_name = "NAME")]
    pub lab: String,
}

#[derive(Args)]
pub(crate) struct Up {
    #[command(flatten)]
    which: Which,
    /// Leave pods pending, instead of marking them as running and ready
    #[arg(long)]
    pending_pods: bool,
    /// Use etcd, kube-apiserver and kube-controller-manager from this folder, and download nothing
    #[arg(long, env = windvane_lab::BIN_VARIABLE, value_name = "FOLDER")]
    bin: Option<PathBuf>,
}

impl LabCommand {
    pub async fn run(self) -> Result<()> {
        match self {
            Self::Up(up) => {
                if NamedLab::new(&up.which.lab)?.address()?.is_some() {
                    eprintln!("It was up already, and keeps the options that it was started with.");
                }
                up.ensure().await?;
                eprintln!(
                    "Lab `{}` is up. To use kubectl with it:\n  {}",
                    up.which.lab,
                    up.which.env_command()
                );
            }
            Self::Env(which) => {
                let address = NamedLab::new(&which.lab)?.address()?;
                let Address { kubeconfig, programs, .. } = address.with_context(|| {
                    format!("lab `{}` is not up: run `windvane lab up{}`", which.lab, which.flag())
                })?;
                println!("export KUBECONFIG={}", shlex::try_quote(&kubeconfig.to_string_lossy())?);
                println!("export PATH={}:\"$PATH\"", shlex::try_quote(&programs.to_string_lossy())?);
            }
            Self::Down(Which { lab }) => {
                let was_up = NamedLab::new(&lab)?.down()?;
                eprintln!(
                    "Lab `{lab}` {}.",
                    if was_up { "is down, and its data is removed" } else { "was not up" }
                );
            }
            Self::Fetch { toolsets, print_lock } => {
                for &toolset in if toolsets.is_empty() { Toolset::ALL } else { &toolsets } {
                    match print_lock {
                        true => print!("{}", windvane_conda::lock(toolset).await?),
                        false => drop(progress::programs(toolset).await?),
                    }
                }
            }
            Self::Hold(up) => {
                let mut options = LabOptions::new(up.programs().await?);
                options.mark_pods = !up.pending_pods;
                NamedLab::new(&up.which.lab)?.hold(options)?;
            }
        }
        Ok(())
    }
}

impl Up {
    pub fn with_defaults(which: Which) -> Self {
        Self { which, pending_pods: false, bin: None }
    }

    /// Starts the lab unless it is up.
    pub async fn ensure(&self) -> Result<Address> {
        let name = &self.which.lab;
        let lab = NamedLab::new(name)?;
        if let Some(address) = lab.address()? {
            return Ok(address);
        }
        let mut holder = Command::new(std::env::current_exe()?);
        holder.args(["lab", "hold", &format!("--lab={name}"), "--bin"]).arg(self.programs().await?.folder());
        holder
            .args(self.pending_pods.then_some("--pending-pods"))
            .env("WINDVANE_HOME", windvane_lab::home()?);
        Ok(progress::during(&format!("Starting lab `{name}`"), || lab.up(&mut holder))?)
    }

    async fn programs(&self) -> Result<Programs> {
        match &self.bin {
            Some(folder) => Ok(Programs::in_folder(Toolset::Kubernetes, folder)?),
            None => progress::programs(Toolset::Kubernetes).await,
        }
    }
}

impl Which {
    /// What a user types to reach this lab with kubectl.
    pub fn env_command(&self) -> String {
        format!("eval \"$(windvane lab env{})\"", self.flag())
    }

    fn flag(&self) -> String {
        if self.lab == DEFAULT_LAB { String::new() } else { format!(" --lab {}", self.lab) }
    }
}
