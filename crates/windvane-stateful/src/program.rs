//! Running the programs of the image that an agent is in.

use std::process::{Output, Stdio};

use tokio::process::{Child, Command};
use windvane::{Error, Result};

const MAX_CAUSE: usize = 500;

/// Picks from the log of a program that has failed the words that say why.
pub type Cause = fn(&str) -> Option<String>;

/// With no input, and killed when it is dropped.
pub fn command(program: &str) -> Command {
    let mut command = Command::new(program);
    command.stdin(Stdio::null()).kill_on_drop(true);
    command
}

/// Starts it, or says that the image is at fault.
pub fn spawn(command: &mut Command) -> Result<Child> {
    command
        .spawn()
        .map_err(|error| Error::failed(format_args!("the pod's image cannot run {}: {error}", name(command))))
}

/// Runs it to its end, and returns what it has printed.
pub async fn output(command: &mut Command, cause: Cause) -> Result<String> {
    finish(command.stdout(Stdio::piped()), cause).await
}

/// The same for a program that may print any amount.
pub async fn run(command: &mut Command, cause: Cause) -> Result<()> {
    finish(command.stdout(Stdio::null()), cause).await.map(drop)
}

async fn finish(command: &mut Command, cause: Cause) -> Result<String> {
    let ended = spawn(command.stderr(Stdio::piped()))?.wait_with_output().await?;
    check(command, &ended, cause)?;
    Ok(String::from_utf8_lossy(&ended.stdout).into_owned())
}

/// If it has failed, its whole log goes to the pod's, and the error is one short line.
pub fn check(command: &Command, ended: &Output, cause: Cause) -> Result<()> {
    if ended.status.success() {
        return Ok(());
    }
    let (program, log) = (name(command), String::from_utf8_lossy(&ended.stderr));
    eprint!("{log}");
    let said = cause(&log).filter(|said| !said.is_empty()).unwrap_or_else(|| ended.status.to_string());
    let said = said.replace(&format!("{program}: "), "");
    let said = said.strip_prefix(&format!("{program}:")).unwrap_or(&said);
    Err(Error::failed(format_args!("{program}: {}", shortened(said))))
}

/// As much of a cause as a status should hold.
pub fn shortened(cause: &str) -> String {
    cause.chars().take(MAX_CAUSE).collect()
}

fn name(command: &Command) -> String {
    command.as_std().get_program().display().to_string()
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn sh(line: &str) -> Result<String, String> {
        let last: Cause = |log| log.lines().next_back().map(str::to_owned);
        output(command("sh").args(["-c", line]), last).await.map_err(|error| error.to_string())
    }

    #[tokio::test]
    async fn a_failure_is_one_short_line_that_names_the_program_once() {
        assert_eq!(sh("echo out; echo noise >&2").await.unwrap(), "out\n");
        assert_eq!(sh("echo noise >&2; echo 'sh: no room' >&2; false").await.unwrap_err(), "sh: no room");
        assert_eq!(sh("exit 3").await.unwrap_err(), "sh: exit status: 3");
        assert_eq!(sh("printf %9000s x >&2; false").await.unwrap_err().len(), "sh: ".len() + MAX_CAUSE);
        let absent = spawn(&mut command("no-such-program")).unwrap_err().to_string();
        assert!(absent.starts_with("the pod's image cannot run no-such-program"), "{absent}");
    }
}
