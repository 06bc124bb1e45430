//! The operator's requests, as the API server's audit log has them.

use std::{
    collections::HashSet,
    fs::{self, File},
    io::{BufRead, BufReader},
    path::Path,
};

use anyhow::Result;
use serde_json::{Value, json};
use windvane::jiff::Timestamp;

pub const USER: &str = "system:serviceaccount:default:operator";

pub struct Audit {
    log: BufReader<File>,
    line: String,
    /// Refused ones too.
    pub writes: usize,
    pub reads: usize,
    pub last_write: Timestamp,
    /// The Widgets whose status has been written.
    pub reported: HashSet<String>,
}

impl Audit {
    /// Also returns the API server's flags.
    pub fn new(folder: &Path) -> Result<(Self, Vec<String>)> {
        let (policy, log) = (folder.join("audit.json"), folder.join("audit.log"));
        let rule = json!({"level": "Metadata", "users": [USER]});
        let text = json!({"apiVersion": "audit.k8s.io/v1", "kind": "Policy", "omitStages": ["RequestReceived"], "rules": [rule]});
        fs::write(&policy, text.to_string())?;
        fs::write(&log, "")?;
        let flags = vec![
            format!("--audit-policy-file={}", policy.display()),
            format!("--audit-log-path={}", log.display()),
            "--audit-log-maxsize=10000".to_owned(),
        ];
        let log = BufReader::new(File::open(log)?);
        Ok((
            Self {
                log,
                line: String::new(),
                writes: 0,
                reads: 0,
                last_write: Timestamp::now(),
                reported: HashSet::new(),
            },
            flags,
        ))
    }

    /// Takes in what has been logged since the last call.
    pub fn catch_up(&mut self) -> Result<()> {
        while self.log.read_line(&mut self.line)? > 0 && self.line.ends_with('\n') {
            let event: Value = serde_json::from_str(&std::mem::take(&mut self.line))?;
            if let Some(verb @ ("get" | "list" | "watch")) = event["verb"].as_str() {
                // A watch is logged as it starts, and again as it ends.
                self.reads += usize::from(verb != "watch" || event["stage"] == "ResponseStarted");
                continue;
            }
            self.writes += 1;
            self.last_write = serde_json::from_value(event["stageTimestamp"].clone())?;
            if event["objectRef"]["subresource"] == "status" && event["responseStatus"]["code"] == 200 {
                self.reported.insert(event["objectRef"]["name"].to_string());
            }
        }
        Ok(())
    }
}
