//! An operator's `main`.

use std::{
    ffi::OsString,
    io::{IsTerminal, Write},
    process::ExitCode,
};

use clap::{ArgMatches, Args, Command, FromArgMatches, ValueEnum};
use kube::{
    Config,
    config::{KubeConfigOptions, Kubeconfig},
};
use tokio::signal::unix::{SignalKind, signal};

use super::{
    Configured, Install, Operator, logging,
    settings::{Scope, Settings, parse_namespace},
};
use crate::{Error, Result, controller::panic_text};

/// Print the CRDs and the RBAC
#[derive(Args)]
struct ManifestFlags {
    /// The namespace of the operator's service account [default: <operator>-system]
    #[arg(long, short, value_parser = parse_namespace, value_name = "NAME")]
    namespace: Option<String>,

    #[command(flatten)]
    scope: Scope,

    /// How to print them
    #[arg(long, short, default_value = "yaml")]
    output: Output,
}

#[derive(Clone, Copy, ValueEnum)]
enum Output {
    Yaml,
    Json,
}

impl Operator {
    /// Is the whole of a program's `main`: reads flags and environment variables, sets up logs, and
    /// runs until SIGTERM or Ctrl-C. With the argument `manifests`, it prints those instead.
    pub fn main(self) -> ExitCode {
        let matches = self.command().get_matches();
        let result = match matches.subcommand() {
            Some((_, flags)) => self.print_manifests(flags),
            None => self.build(&matches).and_then(serve),
        };
        result.map_or_else(
            |error| {
                eprintln!("error: {error}");
                ExitCode::FAILURE
            },
            |()| ExitCode::SUCCESS,
        )
    }

    /// Builds the parts from these flags and the environment, to run inside another program or a test.
    pub fn configure(
        self,
        flags: impl IntoIterator<Item = impl Into<OsString> + Clone>,
    ) -> Result<Configured> {
        let matches = self.command().no_binary_name(true).try_get_matches_from(flags)?;
        self.build(&matches)
    }

    fn command(&self) -> Command {
        let command = self.flags.iter().fold(Command::new(&self.name), |command, add| add(command));
        Settings::augment_args(command)
            .about(format!("The {} operator", self.name))
            .long_about(None)
            .subcommand(ManifestFlags::augment_args(Command::new("manifests")))
            .subcommand_negates_reqs(true)
            .args_conflicts_with_subcommands(true)
    }

    fn print_manifests(&self, matches: &ArgMatches) -> Result<()> {
        let flags = ManifestFlags::from_arg_matches(matches)?;
        let namespace = flags.namespace.filter(|namespace| !namespace.is_empty());
        let manifests = self.manifests(&Install { namespace, namespaces: flags.scope.namespaces() })?;
        let text = match flags.output {
            Output::Yaml => manifests.to_yaml()?,
            Output::Json => manifests.to_json()?,
        };
        match std::io::stdout().write_all(text.as_bytes()) {
            Err(error) if error.kind() != std::io::ErrorKind::BrokenPipe => Err(error.into()),
            _ => Ok(()),
        }
    }
}

fn serve(operator: Configured) -> Result<()> {
    let colour = std::io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none();
    // An author who has set a subscriber already keeps it.
    let _ = tracing::dispatcher::set_global_default(logging::dispatch(
        &operator.settings,
        std::io::stderr,
        colour,
    )?);
    // The default hook would print a panic's message past the masking, and not as JSON.
    std::panic::set_hook(Box::new(|panic| {
        let location = panic.location().map(ToString::to_string).unwrap_or_default();
        tracing::error!("panicked at {location}: {}", panic_text(panic.payload()));
    }));

    let runtime = tokio::runtime::Builder::new_multi_thread().enable_all().build()?;
    let result = runtime.block_on(async {
        let (mut terminate, mut interrupt) =
            (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
        let mut signalled = async || {
            tokio::select! {
                _ = terminate.recv() => {}
                _ = interrupt.recv() => {}
            }
        };
        let config =
            load_config(&operator.settings).await.map_err(|error| error.context("cannot find a cluster"))?;
        let shutdown = tokio_util::sync::CancellationToken::new();
        let impatience = async {
            signalled().await;
            shutdown.cancel();
            signalled().await;
        };
        tokio::select! {
            result = operator.run(config, shutdown.cancelled()) => result,
            () = impatience => Err(Error::failed("stopped at once by a second signal")),
        }
    });
    // Waiting for the threads would mean waiting for a reconcile that is stuck.
    runtime.shutdown_background();
    result
}

async fn load_config(settings: &Settings) -> Result<Config> {
    let options = KubeConfigOptions { context: settings.context.clone(), ..KubeConfigOptions::default() };
    Ok(match (&settings.kubeconfig, &settings.context) {
        (Some(file), _) => Config::from_custom_kubeconfig(Kubeconfig::read_from(file)?, &options).await?,
        (None, Some(_)) => Config::from_kubeconfig(&options).await?,
        (None, None) => Config::infer().await?,
    })
}
