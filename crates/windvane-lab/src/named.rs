//! Labs that outlive the command that started them.
//!
//! Each is held by a process of its own, which keeps a lock on the lab's record for as long as it
//! lives. So "is it up?" is "is the record locked?", and a crash leaves nothing stale to clear.

use std::{
    fs::{self, File, TryLockError},
    io::{self, BufRead, BufReader, Read, Write},
    net::Shutdown,
    os::{
        fd::AsRawFd,
        unix::net::{UnixListener, UnixStream},
    },
    path::PathBuf,
    process::{Command, Stdio},
    sync::Arc,
    thread,
    time::Duration,
};

use serde::{Deserialize, Serialize};

use crate::{
    Controls, Error, Lab, LabOptions, Result,
    controls::{NO_NODES, Order},
    error::IoContext,
    group, home,
};

const READY: &str = "ready\n";
const POLL: Duration = Duration::from_millis(100);
const MAX_NAME: usize = 63;

/// A lab's name, and the files that go with it.
#[derive(Clone, Debug)]
pub struct NamedLab {
    name: String,
    folder: PathBuf,
}

/// How to reach a named lab that is up.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Address {
    /// The admin's kubeconfig file.
    pub kubeconfig: PathBuf,
    /// The folder with its programs, kubectl among them.
    pub programs: PathBuf,
    namespaces: Option<PathBuf>,
}

impl Address {
    /// Its faults, images and network. Only a lab with nodes takes orders from another process.
    pub fn controls(&self) -> Controls {
        let (address, namespaces) = (self.clone(), self.namespaces.clone());
        let courier = move |order: Order| match address.namespaces {
            Some(_) => {
                address.ask(&order).unwrap_or_else(|error| Err(format!("the lab does not answer: {error}")))
            }
            None => Err(NO_NODES.to_owned()),
        };
        Controls { courier: Arc::new(courier), namespaces }
    }

    fn ask(&self, order: &Order) -> io::Result<Result<Vec<String>, String>> {
        let stream = self.with_socket(UnixStream::connect)?;
        serde_json::to_writer(&stream, order)?;
        stream.shutdown(Shutdown::Write)?;
        Ok(serde_json::from_reader(BufReader::new(stream))?)
    }

    /// Takes orders, one at a time, for as long as the process lives.
    fn listen(&self, controls: Controls) -> io::Result<()> {
        let listener = self.with_socket(UnixListener::bind)?;
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let answer =
                    serde_json::from_reader(BufReader::new(&stream)).map(|order| (controls.courier)(order));
                let _ = answer.and_then(|answer| serde_json::to_writer(&stream, &answer));
            }
        });
        Ok(())
    }

    /// A socket's path ends at 108 bytes, so it is reached through its open folder.
    fn with_socket<T>(&self, open: impl FnOnce(String) -> io::Result<T>) -> io::Result<T> {
        let folder = File::open(self.kubeconfig.with_file_name(""))?;
        open(format!("/proc/self/fd/{}/orders", folder.as_raw_fd()))
    }
}

impl NamedLab {
    /// Names a lab, whether or not it is up.
    pub fn new(name: &str) -> Result<Self> {
        let allowed = |c: char| c.is_ascii_alphanumeric() || c == '-' || c == '_';
        if !(1..=MAX_NAME).contains(&name.len()) || !name.chars().all(allowed) {
            return Err(Error::BadName(name.to_owned()));
        }
        Ok(Self { name: name.to_owned(), folder: home()?.join("labs") })
    }

    /// Its address, if it is up. Waits for a start or a stop that is under way.
    pub fn address(&self) -> Result<Option<Address>> {
        let _turn = self.take_turn()?;
        self.read_record()
    }

    /// Starts the lab unless it is up, by running `holder`: a command that calls [`Self::hold`].
    pub fn up(&self, holder: &mut Command) -> Result<Address> {
        let _turn = self.take_turn()?;
        if let Some(address) = self.read_record()? {
            return Ok(address);
        }
        let starting = || "start the lab's process".to_owned();
        let (reader, writer) = io::pipe().doing(starting)?;
        holder
            .current_dir("/")
            .stdin(Stdio::null())
            .stdout(writer.try_clone().doing(starting)?)
            .stderr(writer);
        let spawned = holder.spawn();
        // The command keeps its ends of the pipe until they are replaced.
        holder.stdout(Stdio::null()).stderr(Stdio::null());
        let mut child = spawned.doing(starting)?;

        let (mut reader, mut said) = (BufReader::new(reader), String::new());
        reader.read_line(&mut said).doing(starting)?;
        if said != READY {
            reader.read_to_string(&mut said).doing(starting)?;
            child.wait().doing(starting)?;
        }
        let cause = said.trim().trim_start_matches("error: ").to_owned();
        self.read_record()?.ok_or_else(|| Error::Holder { name: self.name.clone(), cause })
    }

    /// Runs the lab in this process, detached from the terminal, until [`Self::down`] is called.
    pub fn hold(&self, mut options: LabOptions) -> Result<()> {
        // This fails only for a process that already leads its group.
        let _ = rustix::process::setsid();
        let record = self.open("json")?;
        record.lock().and_then(|()| record.set_len(0)).doing(|| self.describe("lock"))?;
        self.clear_data()?;
        options.parent = self.data();
        fs::create_dir(self.data()).doing(|| self.describe("make a folder for"))?;
        let programs = options.programs.folder().to_owned();
        let lab = Lab::start(options)?;
        let address =
            Address { kubeconfig: lab.kubeconfig().to_owned(), programs, namespaces: lab.namespaces.clone() };
        if address.namespaces.is_some() {
            address.listen(Controls::clone(&lab)).doing(|| self.describe("take orders for"))?;
        }
        serde_json::to_writer(&record, &address)
            .map_err(io::Error::from)
            .doing(|| self.describe("record"))?;
        // If nobody is listening any more, the lab is up all the same.
        let _ = io::stdout().write_all(READY.as_bytes());

        // Removing the kubeconfig is the request to stop, so clearing the cache folder stops it too.
        while lab.kubeconfig().exists() {
            thread::sleep(POLL);
        }
        drop(lab);
        self.clear_data()
    }

    /// Stops the lab and removes its data. Returns whether it was up.
    pub fn down(&self) -> Result<bool> {
        let _turn = self.take_turn()?;
        let address = self.read_record()?;
        if let Some(address) = &address {
            fs::remove_file(&address.kubeconfig).doing(|| self.describe("stop"))?;
            self.open("json")?.lock_shared().doing(|| self.describe("wait for"))?;
        }
        self.clear_data().map(|()| address.is_some())
    }

    fn data(&self) -> PathBuf {
        self.folder.join(&self.name)
    }

    /// A lab clears up after itself however it ends, but takes a moment over it after a crash, and
    /// cannot if all its processes are killed at once.
    fn clear_data(&self) -> Result<()> {
        let sweep_all = || fs::read_dir(self.data())?.try_for_each(|left| group::sweep(&left?.path()));
        match sweep_all().and_then(|()| fs::remove_dir_all(self.data())) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            removed => removed.doing(|| self.describe("remove the data of")),
        }
    }

    fn read_record(&self) -> Result<Option<Address>> {
        loop {
            let record = self.open("json")?;
            match record.try_lock_shared() {
                Ok(()) => return Ok(None),
                Err(TryLockError::Error(cause)) => return Err(cause).doing(|| self.describe("check")),
                Err(TryLockError::WouldBlock) => {}
            }
            match serde_json::from_reader::<_, Address>(record) {
                Ok(address) if address.kubeconfig.exists() => return Ok(Some(address)),
                // Still starting or stopping, for a command that was interrupted.
                _ => thread::sleep(POLL),
            }
        }
    }

    /// Commands on one lab take turns.
    fn take_turn(&self) -> Result<File> {
        let turn = self.open("lock")?;
        turn.lock().doing(|| self.describe("lock"))?;
        Ok(turn)
    }

    fn open(&self, extension: &str) -> Result<File> {
        let path = self.folder.join(&self.name).with_extension(extension);
        fs::create_dir_all(&self.folder)
            .and_then(|()| File::options().read(true).write(true).create(true).truncate(false).open(&path))
            .doing(|| format!("open {}", path.display()))
    }

    fn describe(&self, verb: &str) -> String {
        format!("{verb} lab `{}`", self.name)
    }
}
