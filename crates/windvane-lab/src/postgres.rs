use std::{
    env, fs,
    os::unix::{fs::PermissionsExt, process::CommandExt},
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use ring::rand::{SystemRandom, generate};
use rustix::process::Signal;

use crate::{
    Programs, Result,
    error::IoContext,
    group::{Group, Process, with_free_ports},
    pki::Authority,
};

/// PostgreSQL refuses to run as root, so root runs it as `nobody`.
const NOBODY: u32 = 65534;

/// A PostgreSQL server on loopback, with a generated password, that speaks TLS and plain text.
///
/// Dropping it stops the server and removes its data.
pub struct Postgres {
    // Declared before `group`, so that it stops before its folder goes.
    server: Option<Process>,
    group: Group,
    programs: Programs,
    authority: Authority,
    password: String,
    port: u16,
}

impl Postgres {
    /// The superuser, and the database that exists at the start.
    pub const USER: &str = "postgres";

    /// Starts a new, empty server, and blocks until it accepts connections.
    pub fn start(programs: Programs) -> Result<Self> {
        let secret: [u8; 16] =
            generate(&SystemRandom::new()).map_err(|_| rcgen::Error::RingUnspecified)?.expose();
        let mut postgres = Self {
            server: None,
            group: Group::new(&env::temp_dir(), "windvane-postgres-")?,
            programs,
            authority: Authority::new("windvane-lab-postgres")?,
            password: hex::encode(secret),
            port: 0,
        };
        postgres.initialise()?;
        with_free_ports(|[port]| {
            postgres.port = port;
            postgres.resume()
        })?;
        Ok(postgres)
    }

    /// Stops the server as a crash would, and keeps its data.
    pub fn kill(&mut self) {
        self.server = None;
    }

    /// Starts a stopped server again, on the same port.
    pub fn resume(&mut self) -> Result<()> {
        let folder = self.group.folder();
        let mut command = self.command("postgres");
        command.arg("-D").arg(folder.join("data")).args(["-h", "127.0.0.1", "-k", "", "-c", "ssl=on"]);
        command.args(["-p", &self.port.to_string(), "-c", "dynamic_shared_memory_type=mmap"]);
        for (setting, file) in [("cert", "server.crt"), ("key", "server.key"), ("ca", "ca.crt")] {
            command.arg("-c").arg(format!("ssl_{setting}_file={}", folder.join(file).display()));
        }
        let mut server = self.group.spawn("postgres", &mut command)?.stop_with(Signal::QUIT);
        server.wait_until(|| {
            let mut probe = self.command("pg_isready");
            probe.args(["-h", "127.0.0.1", "-U", Self::USER, "-p", &self.port.to_string()]);
            Ok(probe.stdout(Stdio::null()).status().doing(|| "run pg_isready".to_owned())?.success())
        })?;
        self.server = Some(server);
        Ok(())
    }

    /// The superuser's connection URL.
    pub fn url(&self) -> String {
        format!("postgres://{user}:{}@127.0.0.1:{}/{user}", self.password, self.port, user = Self::USER)
    }

    /// Its port on 127.0.0.1.
    pub fn port(&self) -> u16 {
        self.port
    }

    /// The superuser's password.
    pub fn password(&self) -> &str {
        &self.password
    }

    /// The authority that signed the server's certificate, which names 127.0.0.1 alone.
    pub fn root_certificate(&self) -> PathBuf {
        self.group.folder().join("ca.crt")
    }

    /// Issues a client certificate for a role, and returns the paths of it and of its key.
    pub fn client_certificate(&self, role: &str) -> Result<(PathBuf, PathBuf)> {
        let files = self.authority.issue(role, None)?.write(&self.group, &format!("client-{role}"))?;
        Ok((files.certificate, files.key))
    }

    fn initialise(&self) -> Result<()> {
        let group = &self.group;
        let server = self.authority.issue("postgres", None)?.write(group, "server")?;
        let ca = group.write("ca.crt", self.authority.certificate())?;
        let password = group.write("password", &self.password)?;
        for path in [group.folder(), &server.certificate, &server.key, &ca, &password] {
            hand_over(path).doing(|| format!("hand {} to the server's user", path.display()))?;
        }
        let mut initdb = self.command("initdb");
        initdb.args(["-U", Self::USER, "--auth=scram-sha-256", "--encoding=UTF8", "--locale=C", "--no-sync"]);
        initdb.arg("--pwfile").arg(password).arg(group.folder().join("data"));
        group.spawn("initdb", &mut initdb)?.finish()
    }

    fn command(&self, program: &str) -> Command {
        let mut command = self.programs.command(program);
        // The user's `PG*` variables are for another server.
        command.env_clear().env("LC_ALL", "C").env("PATH", "/usr/bin:/bin").current_dir(self.group.folder());
        if rustix::process::geteuid().is_root() {
            command.uid(NOBODY).gid(NOBODY);
        }
        command
    }
}

/// Makes a path the server's own and nobody else's, as it demands of its key.
fn hand_over(path: &Path) -> std::io::Result<()> {
    fs::set_permissions(path, fs::Permissions::from_mode(0o700))?;
    if rustix::process::geteuid().is_root() {
        std::os::unix::fs::chown(path, Some(NOBODY), Some(NOBODY))?;
    }
    Ok(())
}
