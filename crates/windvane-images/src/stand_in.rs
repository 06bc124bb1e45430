//! Stand-ins for official images, assembled from a recipe where no registry is in reach.
//! `docs/images.md` describes the recipe.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use serde::Deserialize;
use windvane_lab::image::{ImageBuilder, digest};

use crate::{Error, Result, registry::full_name};

/// What no program needs in order to run.
const BALLAST: [&str; 6] = ["conda-meta", "include", "man", "share/doc", "share/man", "lib/pkgconfig"];

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Recipe {
    image: String,
    #[serde(default)]
    user: String,
    #[serde(default)]
    users: BTreeMap<String, u32>,
    #[serde(default)]
    entrypoint: Vec<String>,
    #[serde(default)]
    command: Vec<String>,
    #[serde(default)]
    env: BTreeMap<String, String>,
    #[serde(default)]
    workdir: String,
    #[serde(default)]
    shell: bool,
    /// Empty folders, with their owners.
    #[serde(default)]
    folders: BTreeMap<PathBuf, u32>,
    conda: Option<Conda>,
    /// Paths in the image, each with the folder of a Go `main` package.
    #[serde(default)]
    go: BTreeMap<PathBuf, PathBuf>,
    /// Paths in the image, each with the npm package that has a program of that name.
    #[serde(default)]
    npm: BTreeMap<PathBuf, String>,
    /// Paths in the image, each with the system package that has a program of that name.
    #[serde(default)]
    system: BTreeMap<PathBuf, String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Conda {
    packages: Vec<String>,
    prefix: PathBuf,
    /// Packages bring programs that the official image lacks, so only these are kept.
    programs: Vec<String>,
}

/// Returns the archive of a recipe's image, which is assembled only if it is not in the cache.
pub async fn stand_in(file: &Path) -> Result<PathBuf> {
    let unfit = |why: &dyn std::fmt::Display| Error::Unfit(format!("the recipe {}: {why}", file.display()));
    let text = fs::read_to_string(file).map_err(|error| unfit(&error))?;
    let recipe: Recipe = toml_edit::de::from_str(&text).map_err(|error| unfit(&error))?;
    let (name, beside) = (full_name(&recipe.image)?, std::path::absolute(file)?.with_file_name(""));
    if cfg!(not(target_os = "linux")) {
        return Err(unfit(&"stand-ins are made of this machine's programs, so they need Linux"));
    }

    let mut image = recipe.base()?;
    // The cache's key is all that goes in: the recipe, this machine's files, and the Go sources.
    let mut inputs = image.clone();
    recipe.add_system(&mut inputs)?;
    inputs.add_file("recipe", format!("{} {text}", env!("CARGO_PKG_VERSION")), false);
    for (path, folder) in &recipe.go {
        let package = beside.join(folder);
        let module = package.ancestors().find(|folder| folder.join("go.mod").exists());
        let module = module.ok_or_else(|| unfit(&format_args!("{} is in no Go module", folder.display())))?;
        inputs.add_tree(path, module, &|source| !source.ends_with(".git") && !source.ends_with("target"))?;
    }
    let cache = windvane_lab::home()?.join("images");
    let archive = cache.join(format!("{}.tar", digest(&inputs.build(false)?.manifest).replace(':', "-")));
    if archive.exists() {
        return Ok(archive);
    }

    fs::create_dir_all(&cache)?;
    let scratch = tempfile::tempdir_in(&cache)?;
    if let Some(conda) = &recipe.conda {
        conda.add_to(&mut image, scratch.path()).await?;
    }
    recipe.add_system(&mut image)?;
    for (path, package) in &recipe.npm {
        const HOME: &str = "/opt/npm";
        let npm = which::which("npm").map_err(|_| unfit(&"it needs npm: run `sudo apt-get install npm`"))?;
        let (mut install, folder) = (Command::new(npm), scratch.path().join("npm"));
        install.args(["install", "--silent", "--ignore-scripts", "--omit=optional", "--prefix"]).arg(&folder);
        if !install.args(["--", package]).status()?.success() {
            return Err(unfit(&format_args!("npm cannot install {package}")));
        }
        image.add_tree(HOME, &folder, &|_| true)?;
        image.add_link(
            path,
            Path::new(HOME).join("node_modules/.bin").join(path.file_name().unwrap_or_default()),
        );
        image.add_link("/usr/bin/env", "/bin/busybox");
    }
    for (path, folder) in &recipe.go {
        let go =
            which::which("go").map_err(|_| unfit(&"it needs Go: run `sudo apt-get install golang-go`"))?;
        let program = scratch.path().join("program");
        let mut build = Command::new(go);
        build
            .args(["build", "-trimpath", "-buildvcs=false", "-ldflags=-w", "-o"])
            .arg(&program)
            .env("CGO_ENABLED", "0");
        if !build.current_dir(beside.join(folder)).status()?.success() {
            return Err(unfit(&format_args!("{} does not build", folder.display())));
        }
        image.add_tree(path, &program, &|_| true)?;
    }
    image.build(false)?.write_archive(&[&name], &archive)?;
    Ok(archive)
}

impl Recipe {
    /// All that needs no download and no build.
    fn base(&self) -> Result<ImageBuilder> {
        let mut image = ImageBuilder::default();
        (image.user, image.workdir, image.env) = (self.user.clone(), self.workdir.clone(), self.env.clone());
        (image.entrypoint, image.command) = (self.entrypoint.clone(), self.command.clone());
        let users = || [("root", 0)].into_iter().chain(self.users.iter().map(|(name, id)| (&**name, *id)));
        image.add_file(
            "/etc/passwd",
            users().map(|(name, id)| format!("{name}:x:{id}:{id}::/:/sbin/nologin\n")).collect::<String>(),
            false,
        );
        image.add_file(
            "/etc/group",
            users().map(|(name, id)| format!("{name}:x:{id}:\n")).collect::<String>(),
            false,
        );
        image.add_folder("/tmp", 0o1777, 0);
        self.folders.iter().for_each(|(path, owner)| image.add_folder(path, 0o755, *owner));
        if self.shell {
            image.add_busybox(&windvane_lab::static_busybox()?)?;
        }
        Ok(image)
    }

    fn add_system(&self, image: &mut ImageBuilder) -> Result<()> {
        for (path, package) in &self.system {
            let name = path.file_name().unwrap_or_default();
            let missing = |_| {
                Error::Unfit(format!("{} is missing: run `sudo apt-get install {package}`", name.display()))
            };
            let program = which::which(name).map_err(missing)?;
            image.add_tree(path, &program, &|_| true)?;
            let libraries =
                String::from_utf8_lossy(&Command::new("ldd").arg(&program).output()?.stdout).into_owned();
            for library in libraries.split_whitespace().filter(|word| word.starts_with('/')) {
                image.add_tree(library, Path::new(library), &|_| true)?;
            }
        }
        Ok(())
    }
}

impl Conda {
    async fn add_to(&self, image: &mut ImageBuilder, scratch: &Path) -> Result<()> {
        // conda-forge's programs count on the system for glibc, and its sysroot is one.
        let (processor, root) = (std::env::consts::ARCH, scratch.join("conda"));
        let sysroot = format!("sysroot_linux-{}>=2.28", if processor == "x86_64" { "64" } else { processor });
        windvane_conda::install_for_image(&[&self.packages[..], &[sysroot]].concat(), &root, &self.prefix)
            .await?;
        if let Some(absent) = self.programs.iter().find(|program| !root.join("bin").join(program).exists()) {
            return Err(Error::Unfit(format!(
                "there is no program {absent} in {}",
                self.packages.join(", ")
            )));
        }
        let toolchain = root.join(format!("{processor}-conda-linux-gnu"));
        image.add_tree(
            if processor == "x86_64" { "/lib64" } else { "/lib" },
            &toolchain.join("sysroot/lib64"),
            &|_| true,
        )?;
        let keep = |path: &Path| {
            let is_unlisted = path.parent() == Some(&root.join("bin"))
                && !self.programs.iter().any(|name| path.ends_with(name));
            let is_ballast = BALLAST.iter().any(|name| path == root.join(name))
                || path.extension().is_some_and(|kind| kind == "a");
            !(is_unlisted || is_ballast || path == toolchain)
        };
        Ok(image.add_tree(&self.prefix, &root, &keep)?)
    }
}
