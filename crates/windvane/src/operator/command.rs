//! An operator's `main`.

use std::{ffi::OsString, io::IsTerminal, process::ExitCode};

use clap::{Args, Command, FromArgMatches};
use kube::{
    Config,
    config::{KubeConfigOptions, Kubeconfig},
};
use tokio::signal::unix::{SignalKind, signal};

use super::{Configured, Operator, logging, settings::Settings};
use crate::{Error, Result, controller::panic_text, ship::ManifestFlags};

impl Operator {
    /// Is the whole of a program's `main`: reads flags and environment variables, sets up logs, and
    /// runs until SIGTERM or Ctrl-C. With the argument `manifests`, it prints those instead.
    pub fn main(self) -> ExitCode {
        let matches = self.command().get_matches();
        let result = match matches.subcommand() {
            Some((_, flags)) => ManifestFlags::from_arg_matches(flags)
                .map_err(Error::from)
                .and_then(|flags| flags.run(&self, &self.command())),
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
}

fn serve(mut operator: Configured) -> Result<()> {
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

    // The SDK's own work is many small steps, which take the least time on one thread.
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let authors = tokio::runtime::Builder::new_multi_thread().enable_all().build()?;
    operator.authors = Some(authors.handle().clone());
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
    authors.shutdown_background();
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
