//! Labs that outlive the command that started them.
//!
//! Each is held by a process of its own, which keeps a lock on the lab's record for as long as it
//! lives. So "is it up?" is "is the record locked?", and a crash leaves nothing stale to clear.

use std::{
    fs::{self, File, TryLockError},
    io::{BufRead, BufReader, Read, Write},
    path::PathBuf,
    process::{Command, Stdio},
    thread,
    time::Duration,
};

use serde_json::json;

use crate::{Error, Lab, LabOptions, Result, error::IoContext, home};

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
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Address {
    /// The admin's kubeconfig file.
    pub kubeconfig: PathBuf,
    /// The folder with its programs, kubectl among them.
    pub programs: PathBuf,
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
        let (reader, writer) = std::io::pipe().doing(starting)?;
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
        let mut record = self.open("json")?;
        record.lock().and_then(|()| record.set_len(0)).doing(|| self.describe("lock"))?;
        self.clear_data()?;
        options.parent = self.data();
        fs::create_dir(self.data()).doing(|| self.describe("make a folder for"))?;
        let programs = options.programs.folder().to_owned();
        let lab = Lab::start(options)?;
        let address = json!([lab.kubeconfig().to_string_lossy(), programs.to_string_lossy()]);
        record.write_all(address.to_string().as_bytes()).doing(|| self.describe("record"))?;
        // If nobody is listening any more, the lab is up all the same.
        let _ = std::io::stdout().write_all(READY.as_bytes());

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
        let Some(address) = self.read_record()? else { return self.clear_data().map(|()| false) };
        fs::remove_file(&address.kubeconfig).doing(|| self.describe("stop"))?;
        self.open("json")?.lock_shared().doing(|| self.describe("wait for"))?;
        Ok(true)
    }

    fn data(&self) -> PathBuf {
        self.folder.join(&self.name)
    }

    /// A lab clears up after itself however it ends, but not if the whole machine goes down.
    fn clear_data(&self) -> Result<()> {
        match fs::remove_dir_all(self.data()) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(()),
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
            match serde_json::from_reader::<_, [PathBuf; 2]>(record) {
                Ok([kubeconfig, programs]) if kubeconfig.exists() => {
                    return Ok(Some(Address { kubeconfig, programs }));
                }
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
