//! `windvane deploy` and `windvane undeploy`.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use windvane::{__private::read_values, Install, Manifests, Part, kube::ResourceExt};
use windvane_images::registry;
use windvane_lab::image::digest;

use crate::{
    build::{self, Recipe, default_tag},
    lab::{Up, load_image},
    manifests::{self, Choices, Home},
    project::{self, Build},
    sdk_error,
    target::{Cluster, Target},
};

#[derive(Args)]
pub(crate) struct Deploy {
    #[command(flatten)]
    target: Target,
    #[command(flatten)]
    choices: Choices,
    /// Where to push the image, for a cluster other than the lab
    #[arg(long, short, value_name = "NAME", conflicts_with = "image")]
    tag: Option<String>,
    #[command(flatten)]
    recipe: Recipe,
    /// How long to wait for the pods
    #[arg(long, default_value = "3m", value_parser = windvane::parse_duration, value_name = "TIME")]
    timeout: Duration,
}

impl Deploy {
    pub async fn run(mut self) -> Result<()> {
        // All that can be refused is, before the build takes its minutes.
        let (package, values, target) = (project::current()?, self.values()?, &self.target);
        let part = self.choices.part.unwrap_or(values.part);
        let tag = self.tag.as_deref().map(registry::full_name).transpose()?;
        let has_image = self.choices.image.is_some() || tag.is_none() && !values.image.is_empty();
        let job = (part != Part::Admin && !has_image).then(|| self.recipe.prepare(&package)).transpose()?;
        ensure!(
            job.is_none() || target.is_lab() || tag.is_some(),
            "that cluster needs the image in a registry: give --tag to push it, or --image if it is there"
        );
        let lab = if target.is_lab() {
            Some(Up::with_nodes(target.which.clone(), 1).ensure().await?)
        } else {
            None
        };
        let nodes = (lab.is_some() && job.is_some()).then(|| target.which.with_nodes()).transpose()?;
        let cluster = target.connect(lab.as_ref()).await?;
        cluster
            .client
            .apiserver_version()
            .await
            .with_context(|| format!("cannot reach the cluster at {}", cluster.url))?;

        let mut native = None;
        if let Some(job) = job {
            let (is_native, (program, image)) = (job.is_native(), job.run()?);
            let digest = digest(&image.manifest);
            // Either name changes with the contents, so that the pods are replaced just when those do.
            self.choices.image = Some(match nodes {
                Some(nodes) => {
                    let stem = tag.unwrap_or_else(|| default_tag(&package, &program));
                    let name = format!("{stem}-{}", &digest[digest.len() - 12..]);
                    load_image(&nodes, &image, &name).map(|_| name)?
                }
                None => {
                    let tag = tag.unwrap_or_default();
                    build::push(&image, &tag).await.map(|()| format!("{tag}@{digest}"))?
                }
            });
            native = is_native.then_some(program);
        }
        let program =
            native.map_or_else(|| project::built(&mut self.recipe.program.cargo(&package, false)?), Ok)?;
        let manifests = manifests::read(&mut self.choices.command(&program))?;

        refuse_if_helms(&cluster, &manifests).await?;
        cluster.install(&manifests).await?;
        report_removed(manifests.prune(&cluster.client, part).await)?;
        if part != Part::Admin {
            eprintln!("Waiting for the operator's pods");
            manifests.rolled_out(&cluster.client, self.timeout).await.map_err(sdk_error)?;
        }
        let state = if part == Part::Admin { "may now be installed" } else { "is ready" };
        eprintln!(
            "{} {state} in the namespace {} at {}",
            manifests.operator(),
            manifests.namespace(),
            cluster.url
        );
        Ok(())
    }

    fn values(&self) -> Result<Install> {
        let Some(file) = &self.choices.values else { return Ok(Install::default()) };
        read_values(file).map_err(sdk_error)
    }
}

#[derive(Args)]
pub(crate) struct Undeploy {
    #[command(flatten)]
    target: Target,
    #[command(flatten)]
    home: Home,
    /// Which part to remove
    #[arg(long, default_value = "all", ignore_case = true)]
    part: Part,
    #[command(flatten)]
    build: Build,
}

impl Undeploy {
    pub async fn run(self) -> Result<()> {
        let lab = self.target.is_lab().then(|| self.target.which.address()).transpose()?;
        let cluster = self.target.connect(lab.as_ref()).await?;
        let manifests = manifests::read(&mut self.home.command(&self.build.run()?))?;
        refuse_if_helms(&cluster, &manifests).await?;
        match report_removed(manifests.uninstall(&cluster.client, self.part).await)? {
            0 => eprintln!(
                "Found nothing that `deploy` or `run` has put in the namespace {}.",
                manifests.namespace()
            ),
            _ => eprintln!(
                "The CRDs, their objects and those objects' children stay, and so does the namespace."
            ),
        }
        Ok(())
    }
}

async fn refuse_if_helms(cluster: &Cluster, manifests: &Manifests) -> Result<()> {
    let deployment = manifests.deployment(&cluster.client).await.map_err(sdk_error)?;
    if let Some(release) =
        deployment.as_ref().and_then(|found| found.annotations().get("meta.helm.sh/release-name"))
    {
        bail!("the operator in {} belongs to the Helm release {release}: use helm", manifests.namespace());
    }
    Ok(())
}

fn report_removed(removed: windvane::Result<Vec<String>>) -> Result<usize> {
    Ok(removed.map_err(sdk_error)?.iter().inspect(|name| eprintln!("Deleted {name}")).count())
}
