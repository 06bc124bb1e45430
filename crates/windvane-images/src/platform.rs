//! Building a static Linux program for one architecture.

use std::{env, path::Path, process::Command, str::FromStr};

use windvane_lab::image::host_architecture;

use crate::{Error, Result};

/// Linux on one architecture.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Platform {
    /// `linux/amd64`.
    Amd64,
    /// `linux/arm64`.
    Arm64,
}

impl FromStr for Platform {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.strip_prefix("linux/").unwrap_or(text) {
            "amd64" | "x86_64" => Ok(Self::Amd64),
            "arm64" | "arm64/v8" | "aarch64" => Ok(Self::Arm64),
            _ => Err("choose linux/amd64 or linux/arm64".to_owned()),
        }
    }
}

impl Platform {
    /// Linux on this machine's architecture.
    pub fn host() -> Result<Self> {
        host_architecture().parse().map_err(Error::Unfit)
    }

    /// As images name it.
    pub fn architecture(self) -> &'static str {
        match self {
            Self::Amd64 => "amd64",
            Self::Arm64 => "arm64",
        }
    }

    fn processor(self) -> &'static str {
        match self {
            Self::Amd64 => "x86_64",
            Self::Arm64 => "aarch64",
        }
    }

    /// Makes a `cargo build` give a static program for this platform, in which none of the paths
    /// under `folders` shows. Fails with what to install if the machine can't.
    pub fn configure(self, cargo: &mut Command, folders: &[(&Path, &str)]) -> Result<()> {
        let (processor, is_native) =
            (self.processor(), cfg!(target_os = "linux") && Self::host().ok() == Some(self));
        let target = format!("{processor}-unknown-linux-gnu");
        let (linker, linker_variable) = (
            format!("{processor}-linux-gnu-gcc"),
            format!("CARGO_TARGET_{}_LINKER", target.replace('-', "_").to_uppercase()),
        );

        let mut lacks = Vec::new();
        let libraries =
            Command::new("rustc").args(["--print", "target-libdir", "--target", &target]).output()?.stdout;
        if !Path::new(String::from_utf8_lossy(&libraries).trim()).is_dir() {
            lacks.push(format!("the Rust target (`rustup target add {target}`)"));
        }
        if !is_native && env::var_os(&linker_variable).is_none() {
            cargo.env(&linker_variable, &linker);
            if which::which(&linker).is_err() {
                let package = format!("gcc-{}-linux-gnu", processor.replace('_', "-"));
                lacks.push(format!(
                    "a C compiler for it (`sudo apt-get install {package}`, or set {linker_variable})"
                ));
            }
        }
        if !lacks.is_empty() {
            let (architecture, lacks) = (self.architecture(), lacks.join(" and "));
            return Err(Error::Unfit(format!(
                "building for linux/{architecture} needs {lacks}; or use the project's Dockerfile"
            )));
        }

        let mut flags = vec!["-Ctarget-feature=+crt-static".to_owned(), "-Cstrip=symbols".to_owned()];
        flags.extend(
            folders.iter().map(|(folder, name)| format!("--remap-path-prefix={}={name}", folder.display())),
        );
        // Flags in the environment would silence those in a config, so then ours must join them there.
        match env::var("RUSTFLAGS") {
            Ok(theirs) => cargo.env(
                "CARGO_ENCODED_RUSTFLAGS",
                Vec::from_iter(theirs.split_whitespace().chain(flags.iter().map(|flag| &**flag)))
                    .join("\x1f"),
            ),
            Err(_) => {
                cargo.arg("--config").arg(format!("target.{target}.rustflags={}", serde_json::json!(flags)))
            }
        };
        cargo.args(["--target", &target]);
        Ok(())
    }
}
