//! The operators of release 0.1.0, built from this repository's history, for tests of upgrades.
//!
//! The first use compiles for some minutes, so those tests belong to the long run.

use std::{
    env::consts::ARCH,
    fs,
    path::{Path, PathBuf},
    process::{Child, Command},
};

use crate::Lab;

const COMMIT: &str = "6ccc784776d84389a1001c63108c00386b456301";
const REPOSITORY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../..");

/// A process of release 0.1.0 that serves the test's namespace. Dropping it kills it.
pub struct ReleasedOperator(Child);

impl ReleasedOperator {
    /// Runs `binary`, such as `etcd-operator`, with agents of the same release. The CRDs must be installed, and no other
    /// operator may be running.
    pub fn start(lab: &Lab, binary: &str) -> Self {
        let path = build(binary);
        let image = format!("lab.local/{binary}:0.1.0");
        lab.load_static_binary(&path, &[&image]);
        let mut operator = Command::new(path);
        operator.env("KUBECONFIG", lab.kubeconfig()).env("RUST_LOG", "warn");
        operator.args(["--agent-image", &image, "--namespaces", lab.namespace()]);
        operator.args(["--health-probe-bind-address=0", "--metrics-bind-address=0"]);
        Self(lab.inside(|| operator.spawn()).unwrap())
    }
}

impl Drop for ReleasedOperator {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

fn build(binary: &str) -> PathBuf {
    let folder = Path::new(REPOSITORY).join("target/tmp/release-0.1.0");
    fs::create_dir_all(&folder).unwrap();
    // The files get the commit's time, so unpacking them again rebuilds nothing.
    let unpack = format!("git archive {COMMIT} | tar --extract --directory \"$0\"");
    run(Command::new("sh").current_dir(REPOSITORY).args(["-c", &unpack]).arg(&folder));

    let target = format!("{ARCH}-unknown-linux-gnu");
    let mut cargo = Command::new("cargo");
    cargo.current_dir(&folder).args([
        "build",
        "--locked",
        "--workspace",
        "--bin",
        binary,
        "--target",
        &target,
    ]);
    cargo.env("RUSTFLAGS", "-Ctarget-feature=+crt-static -Cstrip=symbols");
    run(cargo.env("CARGO_TARGET_DIR", "target").env("CARGO_INCREMENTAL", "0"));
    folder.join("target").join(target).join("debug").join(binary)
}

fn run(command: &mut Command) {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?} has failed: {}", String::from_utf8_lossy(&output.stderr));
}
