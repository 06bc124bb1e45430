//! A user with folders of their own, who shares only the downloaded programs with other tests.

use std::{
    env, fs,
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{Child, Command, Output},
    thread,
    time::{Duration, Instant},
};

use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;
use windvane_lab::{Nodes, Programs, Toolset};

const DEADLINE: Duration = Duration::from_secs(300);

pub struct User {
    folder: TempDir,
    /// The folder that holds `windvane`, first on `PATH`.
    pub bin: PathBuf,
}

impl User {
    pub fn new() -> Self {
        let folder = tempfile::Builder::new().prefix("windvane user's ").tempdir().unwrap();
        // Root runs PostgreSQL as another user, who must be able to reach its folder.
        fs::set_permissions(&folder, std::os::unix::fs::PermissionsExt::from_mode(0o755)).unwrap();
        for name in ["home", "tmp"] {
            fs::create_dir(folder.path().join(name)).unwrap();
        }
        let for_nodes = Nodes::check().is_ok().then_some([Toolset::Kubernetes1_33, Toolset::Nodes]);
        for toolset in
            [Toolset::Kubernetes, Toolset::Postgres].into_iter().chain(for_nodes.into_iter().flatten())
        {
            Programs::obtain(toolset).unwrap();
        }
        std::os::unix::fs::symlink(
            windvane_lab::home().unwrap().join("programs"),
            folder.path().join("home/programs"),
        )
        .unwrap();
        Self { folder, bin: Path::new(env!("CARGO_BIN_EXE_windvane")).parent().unwrap().to_owned() }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// A line of shell, in the user's folder.
    pub fn shell(&self, line: &str) -> Command {
        // Builds and the unpacked SDK are kept between runs, since a cold build takes minutes.
        let kept = Path::new(env!("CARGO_TARGET_TMPDIR"));
        let path = env::join_paths(
            [self.bin.clone(), Programs::obtain(Toolset::Delivery).unwrap().folder().to_owned()]
                .into_iter()
                .chain(env::split_paths(&env::var_os("PATH").unwrap())),
        );
        let mut command = Command::new("/bin/sh");
        command.args(["-ec", line]).current_dir(self.folder.path()).process_group(0);
        command
            .env("PATH", path.unwrap())
            .env("WINDVANE_HOME", self.path("home"))
            .env("TMPDIR", self.path("tmp"));
        command.env("CARGO_TARGET_DIR", kept.join("projects")).env("XDG_DATA_HOME", kept.join("data"));
        // Other tests' labs have deadlines, and a compiler has none.
        command.env("RUSTC_WRAPPER", "nice").env("CARGO_PROFILE_DEV_DEBUG", "false");
        command.env("HELM_CACHE_HOME", self.path("helm")).env("HELM_CONFIG_HOME", self.path("helm"));
        command.env("KUBECONFIG", self.path("no-kubeconfig")).env_remove("WINDVANE_LAB");
        command
    }

    /// Runs a line that must succeed, and returns its standard output.
    pub fn ok(&self, line: &str) -> String {
        let Output { status, stdout, stderr } = self.shell(line).output().unwrap();
        let stdout = String::from_utf8(stdout).unwrap();
        assert!(status.success(), "`{line}` failed:\n{stdout}{}", String::from_utf8_lossy(&stderr));
        stdout
    }

    /// Runs a line that must fail, and returns its standard error.
    pub fn refused(&self, line: &str) -> String {
        let output = self.shell(line).output().unwrap();
        assert!(!output.status.success(), "`{line}` succeeded");
        String::from_utf8(output.stderr).unwrap()
    }

    /// [`Self::ok`], in the project `shop` and with the lab's kubectl.
    pub fn in_lab(&self, line: &str) -> String {
        self.ok(&in_lab(line))
    }

    /// The command lines of the processes that work in this user's folders.
    pub fn processes(&self) -> Vec<String> {
        let name = self.folder.path().file_name().unwrap().to_str().unwrap();
        let all =
            String::from_utf8(Command::new("ps").args(["-A", "-ww", "-o", "args"]).output().unwrap().stdout)
                .unwrap();
        all.lines().filter(|line| line.contains(name)).map(str::to_owned).collect()
    }

    pub fn wait_for_nothing_left(&self) {
        eventually("the processes to end", || self.processes().is_empty());
        assert_eq!(fs::read_dir(self.path("tmp")).unwrap().count(), 0);
    }
}

impl Drop for User {
    /// A test that has failed may have left a lab up.
    fn drop(&mut self) {
        let _ = self.shell("windvane lab down; windvane lab down --lab other").output();
    }
}

pub fn in_lab(line: &str) -> String {
    format!(r#"cd shop; eval "$(windvane lab env)"; {line}"#)
}

/// A program in the background, killed if the test fails.
pub struct Background(pub Child);

impl Background {
    pub fn signal(&mut self, signal: Signal) -> std::process::ExitStatus {
        kill_process(Pid::from_child(&self.0), signal).unwrap();
        self.0.wait().unwrap()
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

pub fn eventually(what: &str, mut check: impl FnMut() -> bool) {
    let deadline = Instant::now() + DEADLINE;
    while !check() {
        assert!(Instant::now() < deadline, "gave up waiting for {what}");
        thread::sleep(Duration::from_millis(100));
    }
}
