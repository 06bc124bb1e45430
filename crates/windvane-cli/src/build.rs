//! `windvane build`.

use std::{env, fs, path::PathBuf};

use anyhow::{Context, Result};
use clap::Args;
use windvane_images::{Platform, operator_image, registry};
use windvane_lab::image::digest;

use crate::{
    lab::Which,
    progress,
    project::{self, Program},
};

#[derive(Args)]
pub(crate) struct BuildImage {
    /// The image's name [default: lab.local/<program>:<version>]
    #[arg(long, short, value_name = "NAME")]
    tag: Option<String>,
    /// Write an OCI archive, instead of loading the image into the lab
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Push to the registry in the tag, instead of loading the image into the lab
    #[arg(long, requires = "tag")]
    push: bool,
    /// `linux/amd64` or `linux/arm64` [default: this machine's architecture]
    #[arg(long)]
    platform: Option<Platform>,
    /// Build without optimisations
    #[arg(long)]
    debug: bool,
    #[command(flatten)]
    program: Program,
    #[command(flatten)]
    which: Which,
}

impl BuildImage {
    pub async fn run(self) -> Result<()> {
        // All that can be refused is, before the build takes its minutes.
        let (package, platform) = (project::current()?, self.platform.map_or_else(Platform::host, Ok)?);
        let tag = self.tag.as_deref().map(registry::full_name).transpose()?;
        let mut cargo = self.program.cargo(&package, !self.debug)?;
        let cargo_home =
            env::var_os("CARGO_HOME").map(PathBuf::from).or_else(|| Some(env::home_dir()?.join(".cargo")));
        let sdk = package.dependencies.iter().find(|dependency| dependency.name == "windvane");
        let sdk =
            sdk.and_then(|sdk| sdk.path.as_ref()?.parent()).map(|crates| (crates.as_std_path(), "/windvane"));
        platform.configure(
            &mut cargo,
            &Vec::from_iter(cargo_home.as_deref().map(|home| (home, "/cargo")).into_iter().chain(sdk)),
        )?;
        let lab = (self.output.is_none() && !self.push).then(|| self.which.with_nodes()).transpose();
        let lab = lab.context("with neither --output nor --push, the image goes to the lab")?;

        let program = project::built(&mut cargo)?;
        let name = program.file_name().unwrap_or_default().to_string_lossy();
        let version = package.version.to_string().replace('+', "_");
        let tag = tag.map_or_else(
            || registry::full_name(&format!("lab.local/{}:{version}", name.to_lowercase())),
            Ok,
        )?;
        let image = progress::during("Packing the image", || {
            anyhow::Ok(operator_image(&name, fs::read(&program)?, platform)?)
        })?;
        if let Some(file) = &self.output {
            image.write_archive(&[&tag], file)?;
        }
        if self.push {
            eprintln!("Pushing {tag}");
            registry::push(&image, &tag).await.with_context(|| format!("cannot push {tag}"))?;
        }
        if let Some(lab) = lab {
            crate::lab::load_image(&lab, &image, &tag)?;
        }
        println!("{tag}@{}", digest(&image.manifest));
        Ok(())
    }
}
