//! `windvane storm`.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::Args;
use indicatif::{ProgressBar, ProgressStyle};
use windvane_lab::Toolset;
use windvane_test::{
    Storm,
    storm::{Outcome, Run, Scenario},
};

use crate::{
    lab::Which,
    progress,
    project::{self, Build},
    sdk_error,
};

#[derive(Args)]
pub(crate) struct Campaign {
    /// What to play [default: the crate's storm.yaml, or else steps made from its samples]
    #[arg(long, value_name = "FILE")]
    scenario: Option<PathBuf>,
    /// Decides the made-up edits, the sample and the details of faults [default: a random one]
    #[arg(long)]
    seed: Option<u64>,
    /// Run only this fault, such as `kill:2@3`, or those of a kind, such as `kill`. May be repeated, or name
    /// several: `restore,orphan,foreground`
    #[arg(long, value_name = "FAULT")]
    only: Vec<String>,
    /// Run at most this many faults
    #[arg(long, value_name = "N")]
    sample: Option<usize>,
    /// Run in this lab, which is up, and on its nodes if it has any. WINDVANE_LAB is not read [default: a throwaway one]
    #[arg(long, value_name = "NAME")]
    lab: Option<String>,
    /// Where to write report.html, report.json and junit.xml
    #[arg(long, default_value = "dist/storm", value_name = "FOLDER")]
    report: PathBuf,
    /// What to print
    #[arg(long, short, default_value = "text", value_parser = ["text", "json"])]
    output: String,
    /// A flag for the crate's operator, such as --flag=--log=debug. May be repeated
    #[arg(long, allow_hyphen_values = true, conflicts_with = "command")]
    flag: Vec<String>,
    #[arg(long, hide = true, alias = "context")]
    kubeconfig: Option<String>,
    #[command(flatten)]
    build: Build,
    /// Any operator, with its arguments [default: the crate's]
    #[arg(last = true)]
    command: Vec<String>,
}

impl Campaign {
    pub async fn run(self) -> Result<()> {
        ensure!(
            self.kubeconfig.is_none(),
            "storm deletes objects and roles, and so runs in a lab and in no other cluster"
        );
        let scenario = self.scenario.as_ref().map(Scenario::read).transpose().map_err(sdk_error)?;
        let lab = self.lab.clone().map(|lab| Which { lab }.address()).transpose()?;
        let mut storm = match self.command.split_first() {
            Some((program, arguments)) => Storm::foreign(program).flags(arguments),
            None => {
                let package =
                    project::current().context("name an operator after `--`, or go to a Windvane crate")?;
                Storm::program(self.build.run()?).flags(&self.flag).folder(project::root(&package)?)
            }
        };
        storm = match &lab {
            Some(lab) => storm.at(lab),
            None => progress::programs(Toolset::Kubernetes).await.map(|_| storm)?,
        };
        storm = scenario.into_iter().fold(storm, Storm::scenario);
        storm = self.sample.into_iter().fold(storm, Storm::sample);
        storm = self.only.iter().fold(storm, |storm, fault| storm.only(fault));

        let seed = self.seed.unwrap_or_else(|| fastrand::u64(..1_000_000));
        eprintln!("Playing the scenario twice with no fault (seed {seed})");
        let bar = ProgressBar::new(2)
            .with_style(ProgressStyle::with_template("{wide_bar} {pos}/{len} runs, {elapsed}")?);
        let (shown, words) = (bar.clone(), self.replay_words());
        let storm = storm.seed(seed).on_run(move |run, done, total| show(&shown, run, done, total)).replay(
            move |seed, fault| {
                let chosen =
                    ["windvane", "storm", "--seed", &seed.to_string(), "--only", fault].map(String::from);
                shlex::try_join(chosen.iter().chain(&words).map(String::as_str)).unwrap_or_default()
            },
        );
        let report = storm.run().await;
        bar.finish_and_clear();
        let report = report.map_err(sdk_error)?;

        if self.output == "json" {
            print!("{}", report.to_json())
        } else {
            println!("\n{report}")
        }
        let page = report
            .write(&self.report)
            .with_context(|| format!("cannot write to {}", self.report.display()))?;
        eprintln!("The report is {}", page.display());
        ensure!(report.failures.is_empty(), "{} did not weather the storm", report.operator);
        Ok(())
    }

    /// What a replay repeats of this command.
    fn replay_words(&self) -> Vec<String> {
        let mut words =
            Vec::from_iter(self.scenario.iter().map(|file| format!("--scenario={}", file.display())));
        words.extend(self.lab.iter().map(|lab| format!("--lab={lab}")));
        words.extend(self.flag.iter().map(|flag| format!("--flag={flag}")));
        words.extend(self.build.words());
        words.extend((!self.command.is_empty()).then(|| "--".to_owned()));
        [words, self.command.clone()].concat()
    }
}

/// Where there is no terminal, each run gets a line.
fn show(bar: &ProgressBar, run: &Run, done: usize, total: usize) {
    bar.set_length(total as u64);
    bar.set_position(done as u64);
    let word = match run.outcome {
        Outcome::Passed => "passed",
        Outcome::Failed => "FAILED",
        Outcome::Missed => "found no occasion",
        _ => "failed once, and not again",
    };
    if bar.is_hidden() || run.outcome == Outcome::Failed {
        bar.suspend(|| eprintln!("[{done}/{total}] {} {word}", run.fault));
    }
}
