//! The engines' and the pool's programs, and what their logs say.

use tokio::process::Command;
use windvane::Result;
use windvane_stateful::program;
pub use windvane_stateful::program::spawn;

pub fn command(name: &str) -> Command {
    let mut command = program::command(name);
    command.env("HOME", "/tmp");
    command
}

pub async fn output(command: &mut Command) -> Result<String> {
    program::output(command, cause).await
}

pub async fn run(command: &mut Command) -> Result<()> {
    program::run(command, cause).await
}

/// A log from its first complaint on, or else its end, as one short line.
pub fn cause(log: &str) -> Option<String> {
    const WORDS: [&str; 6] = ["ERROR", "FATAL", "PANIC", "Error", "error:", "Failed:"];
    let lines = Vec::from_iter(log.lines().map(str::trim).filter(|line| !line.is_empty()));
    let first = lines.iter().position(|line| WORDS.iter().any(|word| line.contains(word)));
    let from = &lines[first.unwrap_or(lines.len().saturating_sub(3))..];
    let text = from[..from.len().min(4)].join("; ");
    Some(program::shortened(&text)).filter(|text| !text.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cause_is_the_first_complaint_and_not_the_notices_before_it() {
        let log = "NOTICE: a\nNOTICE: b\npsql:x.sql:3: ERROR:  no such table\nLINE 1: select\n";
        assert_eq!(cause(log).unwrap(), "psql:x.sql:3: ERROR:  no such table; LINE 1: select");
        assert_eq!(cause("a\nb\nc\nd\n").unwrap(), "b; c; d");
        assert_eq!(cause("\n"), None);
    }
}
