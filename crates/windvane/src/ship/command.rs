//! An operator's `manifests` subcommand.

use std::{
    io::{ErrorKind, Write},
    path::PathBuf,
};

use clap::{Args, Command, ValueEnum};

use super::{
    Install, Package, Part, argo, blueprint::Blueprint, folder, helm, kustomize, olm, read_manifests,
    read_values, reference,
};
use crate::{
    Error, Operator, Result,
    operator::{Scope, parse_namespace},
};

/// Print or write what installs this operator
#[derive(Args)]
pub(crate) struct ManifestFlags {
    /// What to make
    #[arg(long, short, default_value = "yaml", ignore_case = true)]
    format: Format,
    /// The folder for helm, kustomize and olm
    #[arg(long, short, value_name = "FOLDER", required_if_eq_any = FOLDERS)]
    output: Option<PathBuf>,
    /// The operator's own namespace [default: <operator>-system]
    #[arg(long, short, value_parser = parse_namespace, value_name = "NAME")]
    namespace: Option<String>,
    #[command(flatten)]
    scope: Scope,
    /// Which objects [default: all]
    #[arg(long, ignore_case = true)]
    part: Option<Part>,
    /// A file of values, as the chart's values.yaml. Flags win over it
    #[arg(long, value_name = "FILE")]
    values: Option<PathBuf>,
    /// The operator's image. With none, there is no Deployment
    #[arg(long, value_name = "NAME")]
    image: Option<String>,
    /// The image if neither --image nor the values name one
    #[arg(long, hide = true)]
    default_image: Option<String>,
    /// Have the API server call the webhooks here, for an operator outside the cluster
    #[arg(long, value_name = "HOST:PORT")]
    webhook_address: Option<String>,
    /// The version of the chart or the bundle
    #[arg(long, default_value = "0.0.0")]
    package_version: String,
    /// What the operator is for, in a line
    #[arg(long)]
    description: Option<String>,
    /// Where its source is
    #[arg(long, value_name = "URL")]
    repository: Option<String>,
    /// `Name <address>`, once for each
    #[arg(long)]
    maintainer: Vec<String>,
    /// A folder of sample objects, for the usage pages and the bundle
    #[arg(long, value_name = "FOLDER")]
    samples: Option<PathBuf>,
}

const FOLDERS: [(&str, &str); 3] = [("format", "helm"), ("format", "kustomize"), ("format", "olm")];

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Format {
    Yaml,
    Json,
    Helm,
    Kustomize,
    Olm,
    Docs,
    Argocd,
}

impl ManifestFlags {
    /// `command` has the operator's own flags.
    pub fn run(self, operator: &Operator, command: &Command) -> Result<()> {
        let (blueprint, install, package) =
            (Blueprint::of(operator)?, self.install()?, self.package(operator));
        let reference = || reference::markdown(&blueprint, &package, command);
        let files = match self.format {
            Format::Yaml => return self.print(&blueprint.manifests(&install)?.to_yaml()?),
            Format::Json => return self.print(&blueprint.manifests(&install)?.to_json()),
            Format::Docs => return self.print(&reference()),
            Format::Argocd => return self.print(&argo::health(&blueprint)?),
            _ if install.image.is_empty() => return Err(Error::invalid("this format needs --image")),
            Format::Helm | Format::Olm if install.namespace.is_some() => {
                return Err(Error::invalid(
                    "this format has no --namespace: whoever installs it chooses one",
                ));
            }
            Format::Olm if blueprint.extension.is_some() || !blueprint.extras.iter().all(olm::can_omit) => {
                return Err(Error::invalid("a bundle cannot hold an API, or objects added by `ship`"));
            }
            Format::Olm if !install.shards.is_empty() => {
                return Err(Error::invalid("a bundle has no shards"));
            }
            Format::Helm => helm::files(&blueprint, &install, &package, reference())?,
            Format::Kustomize => kustomize::files(&blueprint, &install)?,
            Format::Olm => olm::files(&blueprint, &install, &package)?,
        };
        let output = self.output.unwrap_or_default();
        folder::write(&output, &files)?;
        eprintln!("Wrote {} files to {}", files.len(), output.display());
        Ok(())
    }

    fn print(&self, text: &str) -> Result<()> {
        if self.output.is_some() {
            return Err(Error::invalid("this format is printed, and has no --output"));
        }
        match std::io::stdout().write_all(text.as_bytes()) {
            Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(error.into()),
            _ => Ok(()),
        }
    }

    fn install(&self) -> Result<Install> {
        let mut install = self.values.as_deref().map_or_else(|| Ok(Install::default()), read_values)?;
        install.namespace = self.namespace.clone().filter(|namespace| !namespace.is_empty());
        install.webhook_address.clone_from(&self.webhook_address);
        install.samples = self.samples.as_deref().map(read_manifests).transpose()?.unwrap_or_default();
        install.part = self.part.unwrap_or(install.part);
        if let watched @ [_, ..] = &self.scope.namespaces()[..] {
            install.namespaces = watched.to_vec();
        }
        let default = self.default_image.as_ref().filter(|_| install.image.is_empty());
        install.image = self.image.as_ref().or(default).unwrap_or(&install.image).clone();
        install.check().map(|()| install)
    }

    fn package(&self, operator: &Operator) -> Package {
        let maintainer = |text: &String| match text.split_once('<') {
            Some((name, address)) => {
                (name.trim().to_owned(), Some(address.trim_end_matches(['>', ' ']).to_owned()))
            }
            None => (text.trim().to_owned(), None),
        };

        Package {
            version: self.package_version.clone(),
            description: self
                .description
                .clone()
                .unwrap_or_else(|| format!("The {} operator", operator.name())),
            repository: self.repository.clone(),
            maintainers: self.maintainer.iter().map(maintainer).collect(),
        }
    }
}
