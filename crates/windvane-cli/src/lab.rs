//! `windvane lab`.

use std::{
    ffi::OsString,
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result};
use clap::{Args, Subcommand};
use windvane_images::registry;
use windvane_lab::{
    Controls, Cut, LabOptions, Nodes, Programs, Toolset,
    image::Image,
    named::{Address, NamedLab},
};

use crate::progress;

const DEFAULT_LAB: &str = "default";

#[derive(Subcommand)]
pub(crate) enum LabCommand {
    /// Start a cluster, which stays up until `lab down`
    Up(Up),
    /// Print the exports for KUBECONFIG and PATH: eval "$(windvane lab env)"
    Env(Which),
    /// Run a program of this machine in the lab's network, where pods, Services and their names work
    Exec {
        #[command(flatten)]
        which: Which,
        /// The program and its arguments
        #[arg(required = true, trailing_var_arg = true)]
        command: Vec<OsString>,
    },
    /// Load an image into every node
    Load {
        #[command(flatten)]
        which: Which,
        /// An OCI archive (.tar), a stand-in's recipe (.toml), or the name of an image to pull
        image: String,
    },
    /// Start spare hosts that run sshd and no kubelet, and print each as a line of JSON
    Hosts {
        #[command(flatten)]
        which: Which,
        /// How many there should be
        count: u8,
    },
    /// Partition a node
    Cut {
        #[command(flatten)]
        node: Node,
        /// From the API server alone, not from everything
        #[arg(long)]
        api_server: bool,
    },
    /// End a node's partition
    Heal(Node),
    /// Cut a node's power, losing what its volumes had not synced
    Kill(Node),
    /// Restore a node's power
    Start(Node),
    /// Stop a lab, and remove its data
    Down(Which),
    /// Download the lab's programs now, to work offline later, and print their folders
    Fetch {
        /// Of `kubernetes`, `kubernetes1.33`, `nodes`, `hosts`, `postgres` and `delivery`
        #[arg(default_values = ["kubernetes", "postgres"])]
        toolsets: Vec<Toolset>,
        /// Install nothing: solve the packages afresh, and print a lock for this platform
        #[arg(long)]
        print_lock: bool,
    },
    /// Assemble a stand-in image, and print the path of its archive
    Assemble {
        /// Its recipe
        recipe: PathBuf,
    },
    /// The process that holds a lab. `up` starts it.
    #[command(hide = true)]
    Hold(Up),
}

#[derive(Args, Clone)]
pub(crate) struct Which {
    /// Which lab. Several can be up at once
    #[arg(long, env = "WINDVANE_LAB", default_value = DEFAULT_LAB, value_name = "NAME")]
    pub lab: String,
}

#[derive(Args)]
pub(crate) struct Node {
    #[command(flatten)]
    which: Which,
    /// Such as `node-1`
    node: String,
}

#[derive(Args)]
pub(crate) struct Up {
    #[command(flatten)]
    which: Which,
    /// How many real nodes to run. They need Linux and root
    #[arg(long, default_value = "0", value_name = "N", value_parser = clap::value_parser!(u8).range(0..=i64::from(Nodes::MAX)))]
    nodes: u8,
    /// The version of Kubernetes [default: 1.34]
    #[arg(long, value_parser = ["1.33", "1.34"], value_name = "VERSION")]
    kubernetes: Option<String>,
    /// With no nodes, leave pods pending, instead of marking them as running and ready
    #[arg(long)]
    pending_pods: bool,
    /// Use etcd and the Kubernetes servers from this folder
    #[arg(long, env = windvane_lab::PROGRAMS_VARIABLE, value_name = "FOLDER")]
    programs: Option<PathBuf>,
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
                let Address { kubeconfig, programs, .. } = which.address()?;
                println!("export KUBECONFIG={}", shlex::try_quote(&kubeconfig.to_string_lossy())?);
                println!("export PATH={}:\"$PATH\"", shlex::try_quote(&programs.to_string_lossy())?);
            }
            Self::Exec { which, command } => exec(&which, &command)?,
            Self::Load { which, image } => load(&which.with_nodes()?, &image).await?,
            Self::Hosts { which, count } => {
                for host in which.with_nodes()?.hosts(count, &progress::programs(Toolset::Hosts).await?)? {
                    println!("{}", windvane::serde_json::json!(host));
                }
            }
            Self::Cut { node: Node { which, node }, api_server } => {
                which.with_nodes()?.cut(&node, if api_server { Cut::ApiServer } else { Cut::Everything })?;
            }
            Self::Heal(Node { which, node }) => which.with_nodes()?.heal(&node)?,
            Self::Kill(Node { which, node }) => which.with_nodes()?.kill(&node)?,
            Self::Start(Node { which, node }) => which.with_nodes()?.start(&node)?,
            Self::Down(Which { lab }) => {
                let was_up = NamedLab::new(&lab)?.down()?;
                eprintln!(
                    "Lab `{lab}` {}.",
                    if was_up { "is down, and its data is removed" } else { "was not up" }
                );
            }
            Self::Fetch { toolsets, print_lock } => {
                for toolset in toolsets {
                    match print_lock {
                        true => print!("{}", windvane_conda::lock(toolset).await?),
                        false => println!("{}", progress::programs(toolset).await?.folder().display()),
                    }
                }
            }
            Self::Assemble { recipe } => println!("{}", windvane_images::stand_in(&recipe).await?.display()),
            Self::Hold(up) => NamedLab::new(&up.which.lab)?.hold(up.options().await?)?,
        }
        Ok(())
    }
}

fn exec(which: &Which, command: &[OsString]) -> Result<()> {
    let (address, (program, arguments)) =
        (which.address()?, command.split_first().context("name a program")?);
    which.with_nodes()?.enter()?;
    let mut path = address.programs.into_os_string();
    path.extend([":".into(), std::env::var_os("PATH").unwrap_or_default()]);
    let mut command = Command::new(program);
    command.args(arguments).env("KUBECONFIG", address.kubeconfig).env("PATH", path);
    // No proxy can be reached from in there.
    Err(command.envs(["NO_PROXY", "no_proxy"].map(|name| (name, "*"))).exec())
        .with_context(|| format!("cannot start {}", program.display()))
}

async fn load(lab: &Controls, image: &str) -> Result<()> {
    let path = Path::new(image);
    let names = if image.ends_with(".toml") {
        eprintln!("Assembling {image}");
        lab.load(&windvane_images::stand_in(path).await?)?
    } else if path.is_file() || image.ends_with(".tar") {
        progress::during(&format!("Loading {image}"), || lab.load(path))?
    } else {
        let name = registry::full_name(image)?;
        eprintln!("Pulling {name}");
        load_image(lab, &registry::pull(&name).await.with_context(|| format!("cannot pull {name}"))?, &name)?
    };
    names.iter().for_each(|name| println!("{name}"));
    Ok(())
}

pub(crate) fn load_image(lab: &Controls, image: &Image, name: &str) -> Result<Vec<String>> {
    let archive = tempfile::NamedTempFile::new()?.into_temp_path();
    image.write_archive(&[name], &archive)?;
    Ok(progress::during(&format!("Loading {name}"), || lab.load(&archive))?)
}

impl Up {
    pub fn with_nodes(which: Which, nodes: u8) -> Self {
        Self { which, nodes, kubernetes: None, pending_pods: false, programs: None }
    }

    /// Starts the lab unless it is up.
    pub async fn ensure(&self) -> Result<Address> {
        let name = &self.which.lab;
        let lab = NamedLab::new(name)?;
        if let Some(address) = lab.address()? {
            return Ok(address);
        }
        // Downloads happen here, where their progress shows.
        let options = self.options().await?;
        let mut holder = Command::new(std::env::current_exe()?);
        holder
            .args(["lab", "hold", &format!("--lab={name}"), &format!("--nodes={}", self.nodes), "--programs"])
            .arg(options.programs.folder());
        holder
            .args(self.pending_pods.then_some("--pending-pods"))
            .env("WINDVANE_HOME", windvane_lab::home()?);
        if std::env::var_os(windvane_lab::PROGRAMS_VARIABLE).is_some() {
            holder.env(windvane_lab::PROGRAMS_VARIABLE, options.programs.folder());
        }
        Ok(progress::during(&format!("Starting lab `{name}`"), || lab.up(&mut holder))?)
    }

    async fn options(&self) -> Result<LabOptions> {
        if self.nodes > 0 {
            Nodes::check()?;
        }
        let toolset = if self.kubernetes.as_deref() == Some("1.33") {
            Toolset::Kubernetes1_33
        } else {
            Toolset::Kubernetes
        };
        let mut options = LabOptions::new(match &self.programs {
            Some(folder) => Programs::in_folder(toolset, folder)?,
            None => progress::programs(toolset).await?,
        });
        options.mark_pods = !self.pending_pods;
        if self.nodes > 0 {
            options.nodes = Some(Nodes::new(self.nodes, progress::programs(Toolset::Nodes).await?)?);
        }
        Ok(options)
    }
}

impl Which {
    /// What a user types to reach this lab with kubectl.
    pub fn env_command(&self) -> String {
        format!("eval \"$(windvane lab env{})\"", self.flag())
    }

    /// The controls of a lab that must be up, and have nodes.
    pub fn with_nodes(&self) -> Result<Controls> {
        let controls = NamedLab::new(&self.lab)?
            .address()?
            .map(|address| address.controls())
            .filter(Controls::has_nodes);
        controls.with_context(|| {
            format!("lab `{0}` is not up with nodes: run `windvane lab down{1}`, and `windvane lab up --nodes 1{1}`", self.lab, self.flag())
        })
    }

    pub fn address(&self) -> Result<Address> {
        NamedLab::new(&self.lab)?
            .address()?
            .with_context(|| format!("lab `{}` is not up: run `windvane lab up{}`", self.lab, self.flag()))
    }

    fn flag(&self) -> String {
        if self.lab == DEFAULT_LAB { String::new() } else { format!(" --lab {}", self.lab) }
    }
}
