//! The operator's own program, at work in other pods.
//!
//! A database runs in its official image. An init container copies the program in, which is static,
//! and it then runs as that container's first process. [Errands](crate::errand) use the operator's
//! image as it is. Either way the first argument is `agent`.

mod wire;

use std::{fs, process::ExitCode, time::Duration};

use clap::{Args, Command, Subcommand};
use rustix::process::{getgid, getuid};
use windvane::{
    Error, Object, Operator, Result,
    k8s_openapi::api::core::v1::{EnvVar, PodSpec, VolumeMount},
    prelude::*,
};
pub use wire::{Answer, Caller, Request, answer, body, metrics, serve, serve_plain, serve_streams, within};

use crate::pods::Users;

const FOLDER: &str = "/agent";
/// Where the agent is, in a pod that it has been [injected](Flags::inject) into.
pub const PROGRAM: &str = "/agent/agent";
const USERS: &str = "passwd";
const ROOTS: [&str; 2] = ["/etc/ssl/certs/ca-certificates.crt", "/agent/roots.crt"];

/// The flags that every operator with an agent has.
#[derive(Args, Clone)]
pub struct Flags {
    /// The operator's own image, which pods take their agent from. The manifests set it
    #[arg(long, env = "WINDVANE_IMAGE", value_name = "IMAGE")]
    pub agent_image: Option<String>,

    /// Whom pods run as.
    #[command(flatten)]
    pub users: Users,

    /// The cluster's DNS domain, for the names in certificates
    #[arg(long, env = "WINDVANE_CLUSTER_DOMAIN", default_value = "cluster.local", value_name = "DOMAIN")]
    pub cluster_domain: String,
}

impl Flags {
    /// The same with the agent of another image, if a user has named one.
    #[must_use]
    pub fn with_agent(&self, image: Option<&String>) -> Self {
        Self { agent_image: image.or(self.agent_image.as_ref()).cloned(), ..self.clone() }
    }

    /// The operator's image, running `agent <args>`.
    pub fn errand(&self, name: &str, args: &[&str]) -> Result<Process> {
        let image = self.agent_image.as_deref().ok_or_else(|| {
            Error::invalid("the operator does not know its own image: start it with --agent-image")
        })?;
        // A quota may demand limits.
        Ok(Process::new(name, image)
            .args(["agent"])
            .args(args)
            .requests("10m", "32Mi")
            .cpu_limit("1")
            .memory_limit("256Mi"))
    }

    /// Pods in which `process` runs `agent <args>` in place of its image's own command.
    pub fn inject(&self, workload: Workload, process: Process, args: &[&str]) -> Result<Workload> {
        self.equip(workload, process, args).map(|(workload, process)| workload.container(process))
    }

    /// The same, with the process yet to be added.
    pub fn equip(&self, workload: Workload, process: Process, args: &[&str]) -> Result<(Workload, Process)> {
        let installer = self.errand("install-agent", &["install"])?.scratch(FOLDER);
        let process = process.command([PROGRAM, "agent"]).args(args).scratch(FOLDER);
        Ok((workload.init_container(installer), process))
    }

    /// The names of a Service, or of whatever else is `<name>.<namespace>.svc`, beside `parent`.
    /// The bare name comes first.
    pub fn hosts(&self, name: &str, parent: &impl Object) -> Vec<String> {
        let namespace = parent.namespace().unwrap_or_default();
        let within = format!("{name}.{namespace}");
        let mut hosts =
            vec![name.to_owned(), format!("{within}.svc"), format!("{within}.svc.{}", self.cluster_domain)];
        // No name in DNS ends in a number.
        hosts.extend(Some(within).filter(|_| !namespace.bytes().all(|byte| byte.is_ascii_digit())));
        hosts
    }

    /// The names of every pod of a headless Service.
    pub fn member_hosts(&self, service: &str, parent: &impl Object) -> Vec<String> {
        // A wildcard needs two labels after it.
        self.hosts(&format!("*.{service}"), parent).split_off(1)
    }
}

/// Gives the container that the agent was injected into what an official image may lack: a name for its user,
/// whichever that is, and the public root certificates.
pub fn furnish(pod: &mut PodSpec) {
    let container = &mut pod.containers[0];
    let mounts = container.volume_mounts.get_or_insert_default();
    let users = mounts.iter().find(|mount| mount.mount_path == FOLDER).map(|folder| VolumeMount {
        mount_path: "/etc/passwd".into(),
        sub_path: Some(USERS.into()),
        ..folder.clone()
    });
    mounts.extend(users);
    let roots = EnvVar { name: "SSL_CERT_FILE".into(), value: Some(ROOTS[1].into()), value_from: None };
    container.env.get_or_insert_default().push(roots);
}

/// The whole of `main`: the agent if the first argument is `agent`, and otherwise the operator.
pub fn main<C: Subcommand>(operator: fn() -> Operator, run: impl AsyncFnOnce(C) -> Result<()>) -> ExitCode {
    if std::env::args_os().nth(1).is_none_or(|first| first != "agent") {
        return operator().main();
    }
    let command = C::augment_subcommands(Command::new("agent")).subcommand(Command::new("install"));
    let matches = command.subcommand_required(true).get_matches_from(std::env::args_os().skip(1));
    let work = || -> Result<()> {
        if matches.subcommand_name() == Some("install") {
            return install();
        }
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let result = runtime.block_on(run(C::from_arg_matches(&matches)?));
        runtime.shutdown_timeout(Duration::ZERO);
        result
    };
    work().map_or_else(
        |error| {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

/// Init containers run again after a node's restart, when the last copy may be half written.
fn install() -> Result<()> {
    let (draft, user, group) = (format!("{PROGRAM}.new"), getuid().as_raw(), getgid().as_raw());
    for (from, to) in [(std::env::current_exe()?, PROGRAM), (ROOTS[0].into(), ROOTS[1])] {
        fs::copy(&from, &draft).map_err(|error| {
            Error::from(error).context(format_args!("cannot copy {} to {to}", from.display()))
        })?;
        fs::rename(&draft, to)?;
    }
    let users = format!("root:x:0:0::/root:/bin/sh\ndatabase:x:{user}:{group}::/tmp:/bin/sh\n");
    Ok(fs::write(format!("{FOLDER}/{USERS}"), users)?)
}
