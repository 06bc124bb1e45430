//! `windvane check`.

use std::{
    fs,
    path::{Path, PathBuf},
    process::{Command, ExitCode},
};

use anyhow::{Context, Result, ensure};
use clap::{Args, ValueEnum};
use windvane::serde_json::json;
use windvane_inspect::{
    Inspector,
    check::{Level, Subject, judge},
};

use crate::{
    build::default_tag,
    kubectl::{AsKubectl, print},
    manifests,
    project::{self, Build},
    sdk_error,
};

#[derive(Args)]
#[command(after_help = "It exits with 1 if it finds an error, and with 2 if it cannot read the operator.")]
pub(crate) struct Check {
    /// A chart, an OLM bundle, files or folders of manifests, or `-` [default: the crate in this folder]
    paths: Vec<PathBuf>,
    /// Check the operator that this workload runs in a cluster
    #[arg(long, value_name = "KIND/NAME", conflicts_with = "paths")]
    live: Option<String>,
    /// A file of values, for a chart or for this crate
    #[arg(long, value_name = "FILE")]
    values: Option<PathBuf>,
    /// How to print it
    #[arg(long, short, default_value = "text", ignore_case = true, value_name = "FORMAT")]
    output: Format,
    /// Fail on warnings too, and if nothing runs the operator
    #[arg(long)]
    strict: bool,
    /// Let a rule be broken, and say why
    #[arg(long, value_name = "RULE=REASON", value_parser = parse_exception)]
    except: Vec<(String, String)>,
    #[command(flatten)]
    build: Build,
    #[command(flatten)]
    cluster: AsKubectl,
}

#[derive(Clone, Copy, ValueEnum)]
enum Format {
    Text,
    Json,
    Sarif,
}

fn parse_exception(text: &str) -> Result<(String, String), &'static str> {
    let parts = text.split_once('=').filter(|(_, why)| !why.trim().is_empty());
    parts.map(|(rule, why)| (rule.trim().into(), why.trim().into())).ok_or("give the rule, `=` and a reason")
}

impl Check {
    pub async fn run(self) -> ExitCode {
        self.passes().await.map_or_else(
            |error| {
                eprintln!("error: {error:#}");
                ExitCode::from(2)
            },
            |passes| ExitCode::from(u8::from(!passes)),
        )
    }

    async fn passes(self) -> Result<bool> {
        let subject = match &self.live {
            Some(workload) => {
                let (kind, name) = workload.split_once('/').unwrap_or(("deployment", workload));
                let client = self.cluster.connect().await?;
                let inspector = Inspector::new(client.clone(), None).await.map_err(sdk_error)?;
                inspector.operator(kind, client.default_namespace(), name).await.map_err(sdk_error)?
            }
            None => self.files()?,
        };
        let report = judge(&subject, &self.except).map_err(sdk_error)?;
        print(&match self.output {
            Format::Text => report.to_text(),
            Format::Json => format!("{:#}\n", json!(report)),
            Format::Sarif => format!("{:#}\n", report.to_sarif()),
        })?;
        if self.strict && !subject.has_workload() {
            eprintln!(
                "error: nothing here runs the operator, so most rules are not judged. Manifests need an image for that"
            );
            return Ok(false);
        }
        Ok(report.worst() < Some(if self.strict { Level::Warning } else { Level::Error }))
    }

    fn files(&self) -> Result<Subject> {
        let mut subject = Subject::default();
        if self.paths.is_empty() {
            let (package, program) = (project::current()?, self.build.run()?);
            let mut command = manifests::Home::default().command(&program);
            command.arg(format!("--default-image={}", default_tag(&package, &program)));
            command.args(self.values.iter().flat_map(|file| [Path::new("--values"), file]));
            let text = manifests::read(&mut command)?.to_yaml().map_err(sdk_error)?;
            subject.add_stream("windvane manifests", text.as_bytes()).map_err(sdk_error)?;
            project::samples().iter().try_for_each(|folder| subject.add_path(folder)).map_err(sdk_error)?;
        }
        for path in &self.paths {
            if path.join("Chart.yaml").is_file() || path.extension().is_some_and(|ending| ending == "tgz") {
                self.add_chart(&mut subject, path)?;
            } else if path == Path::new("-") {
                subject.add_stream("standard input", std::io::stdin()).map_err(sdk_error)?;
            } else {
                subject.add_path(path).map_err(sdk_error)?;
            }
        }
        Ok(subject)
    }

    fn add_chart(&self, subject: &mut Subject, chart: &Path) -> Result<()> {
        let (folder, mut helm) = (tempfile::tempdir()?, Command::new("helm"));
        helm.args([
            "template",
            "release",
            "--include-crds",
            "--skip-tests",
            "--kube-version=1.34.0",
            "--output-dir",
        ]);
        helm.arg(folder.path()).args(self.values.iter().flat_map(|file| [Path::new("--values"), file]));
        let output =
            helm.arg(std::path::absolute(chart)?).output().context("a chart needs `helm` on PATH")?;
        ensure!(
            output.status.success(),
            "Helm refuses {}: {}",
            chart.display(),
            String::from_utf8_lossy(&output.stderr).trim()
        );
        for rendered in fs::read_dir(&folder)? {
            subject.add_rendered(&rendered?.path(), chart).map_err(sdk_error)?;
        }
        Ok(())
    }
}
