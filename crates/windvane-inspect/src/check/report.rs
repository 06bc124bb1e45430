//! What was found, as text, JSON and SARIF.

use std::fmt;

use serde::Serialize;
use windvane::serde_json::{Value, json};

use super::Place;
use crate::render::line;

/// A verdict for each rule.
#[derive(Debug, Serialize)]
#[non_exhaustive]
pub struct Report {
    /// In the order of the rules.
    pub verdicts: Vec<Verdict>,
}

/// How an operator does by one rule.
#[derive(Debug, Serialize)]
#[non_exhaustive]
pub struct Verdict {
    /// The rule's name.
    pub rule: &'static str,
    /// What it asks.
    pub title: &'static str,
    /// What to do about a finding.
    pub remedy: &'static str,
    /// How it went.
    pub outcome: Outcome,
    /// The reason for an exception, or what could not be judged.
    pub note: Option<String>,
    /// Where it is broken.
    pub findings: Vec<Finding>,
}

/// How a rule went.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub enum Outcome {
    /// It holds.
    Passed,
    /// It has findings.
    Failed,
    /// It has findings, and a reason was given.
    Excepted,
    /// Nothing was found, and that proves nothing.
    NotJudged,
    /// The operator has nothing that it is about.
    NotApplicable,
}

/// One place where a rule is broken.
#[derive(Debug, Serialize)]
#[non_exhaustive]
pub struct Finding {
    /// How much it matters.
    pub level: Level,
    /// Where it is.
    pub place: Place,
    /// What is wrong.
    pub reason: String,
}

/// How much a finding matters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    /// It makes the operator harder to use or to confine.
    Warning,
    /// It puts the cluster or its data at risk, or does not work.
    Error,
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.file, self.line) {
            (Some(file), Some(line)) => write!(f, "{file}:{line}: ")?,
            (Some(file), None) => write!(f, "{file}: ")?,
            (None, _) => {}
        }
        f.write_str(format!("{} {}", self.object, self.field).trim_end())
    }
}

impl Report {
    /// The level of the worst finding that has no exception.
    pub fn worst(&self) -> Option<Level> {
        self.with(Outcome::Failed).flat_map(|verdict| &verdict.findings).map(|finding| finding.level).max()
    }

    fn with(&self, outcome: Outcome) -> impl Iterator<Item = &Verdict> {
        self.verdicts.iter().filter(move |verdict| verdict.outcome == outcome)
    }

    /// For people.
    pub fn to_text(&self) -> String {
        let mut text = String::new();
        let mut say = |words: String| text.extend([line(&words), "\n".into()]);
        for verdict in self.with(Outcome::Failed) {
            say(format!("{}: {}", verdict.rule, verdict.title));
            for Finding { level, place, reason } in &verdict.findings {
                say(format!("  {}: {place}: {reason}", format!("{level:?}").to_lowercase()));
            }
            verdict.note.iter().for_each(|note| say(format!("  There may be more: {note}.")));
            say(format!("  {}", verdict.remedy));
            say(String::new());
        }
        if self.worst().is_some() {
            say("Where a rule must be broken, say why: --except RULE=REASON, or Operator::except.".into());
        }
        for (heading, outcome) in [("Exceptions", Outcome::Excepted), ("Not judged", Outcome::NotJudged)] {
            for (at, verdict) in self.with(outcome).enumerate() {
                if at == 0 {
                    say(format!("{heading}:"));
                }
                say(format!("  {}: {}", verdict.rule, verdict.note.as_deref().unwrap_or_default()));
            }
        }
        let [passed, failed, excepted, unjudged] =
            [Outcome::Passed, Outcome::Failed, Outcome::Excepted, Outcome::NotJudged]
                .map(|it| self.with(it).count());
        let judged = passed + failed + excepted;
        say(format!(
            "Passed {passed} of {judged} rules; {failed} failed, {excepted} excepted, and {unjudged} more not judged."
        ));
        text
    }

    /// SARIF 2.1.0, for code scanning. What was not judged is among its notifications.
    pub fn to_sarif(&self) -> Value {
        let rule = |it: &Verdict| json!({"id": it.rule, "shortDescription": {"text": it.title}, "help": {"text": it.remedy}});
        let result = |verdict: &Verdict, Finding { level, place, reason }: &Finding| {
            let name = format!("{} {}", place.object, place.field);
            let mut location = json!({"logicalLocations": [{"fullyQualifiedName": name.trim_end()}]});
            if let Some(file) = &place.file {
                let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"/._-".contains(&byte);
                let uri = String::from_iter(
                    file.bytes()
                        .map(|it| if is_plain(it) { char::from(it).into() } else { format!("%{it:02X}") }),
                );
                location["physicalLocation"] = json!({"artifactLocation": {"uri": uri}, "region": {"startLine": place.line.unwrap_or(1)}});
            }
            let excepted = verdict.note.iter().filter(|_| verdict.outcome == Outcome::Excepted);
            json!({
                "ruleId": verdict.rule, "level": level, "locations": [location],
                "message": {"text": format!("{}: {reason}. {}", name.trim_end(), verdict.remedy)},
                "suppressions": Value::from_iter(excepted.map(|why| json!({"kind": "external", "justification": why}))),
            })
        };
        let results = self
            .verdicts
            .iter()
            .flat_map(|verdict| verdict.findings.iter().map(move |it| result(verdict, it)));
        let unjudged = self.with(Outcome::NotJudged).map(|verdict| {
            let text = format!("Not judged: {}", verdict.note.as_deref().unwrap_or_default());
            json!({"level": "note", "associatedRule": {"id": verdict.rule}, "message": {"text": text}})
        });
        json!({
            "version": "2.1.0",
            "runs": [{
                "tool": {"driver": {"name": "windvane check", "rules": Value::from_iter(self.verdicts.iter().map(rule))}},
                "invocations": [{"executionSuccessful": true, "toolExecutionNotifications": Value::from_iter(unjudged)}],
                "results": Value::from_iter(results),
            }],
        })
    }
}
