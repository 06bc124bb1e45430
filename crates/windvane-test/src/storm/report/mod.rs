//! What a campaign found.

mod html;
mod junit;

use std::{
    fmt, fs, io,
    path::{Path, PathBuf},
};

use serde::Serialize;

use super::{Difference, Oracle};

/// How many of a failure's differences the summary shows.
const SHOWN: usize = 4;
const CHANCE: &str = "Differs by chance, and is not compared";

/// The result of a campaign. It displays as a summary, and holds no value of any Secret.
#[derive(Clone, Debug, Default, Serialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Report {
    /// The operator's name.
    pub operator: String,
    /// What the campaign's choices came from.
    pub seed: u64,
    /// How long it took, once the lab was up.
    pub seconds: f64,
    /// Whether the runs had to take turns, since the operator works outside one namespace.
    pub is_one_at_a_time: bool,
    /// The scenario.
    pub steps: Vec<String>,
    /// The baseline's two, and one for each fault.
    pub runs: Vec<Run>,
    /// Each has happened twice.
    pub failures: Vec<Failure>,
    /// What was not judged, and why.
    pub exemptions: Vec<String>,
    /// The fields that differed between two runs with no fault, and so were not compared.
    pub chance: Vec<String>,
    /// By resource. `None` if no role was given, or only chosen faults were run.
    pub unused_permissions: Option<Vec<String>>,
}

/// One playing of the scenario, with the attempts to repeat its failure.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Run {
    /// Its name.
    pub fault: String,
    /// The same in words.
    pub meaning: String,
    /// How it ended.
    pub outcome: Outcome,
    /// How often the fault struck.
    pub struck: usize,
    /// How long it took.
    pub seconds: f64,
}

/// How a run ended.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Outcome {
    /// No oracle objected.
    Passed,
    /// There is a [`Failure`] for it.
    Failed,
    /// It failed once, and not when it was tried again.
    #[non_exhaustive]
    Unconfirmed {
        /// What went wrong.
        summary: String,
    },
    /// The request at which the fault was to strike never came.
    Missed,
}

/// A run that broke a rule, and did so again.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Failure {
    /// The [`Run`] in which it was first seen.
    pub run: String,
    /// The fault, narrowed to one step where that is enough.
    pub fault: String,
    /// The same in words.
    pub meaning: String,
    /// After which step, counted from 1.
    pub step: usize,
    /// Which rule.
    pub oracle: Oracle,
    /// What went wrong.
    pub summary: String,
    /// The details.
    pub differences: Vec<Difference>,
    /// A command that runs it again.
    pub replay: String,
    /// What happened.
    pub timeline: Vec<Moment>,
    /// The end of the operator's log.
    pub log: String,
}

/// One line of a timeline.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Moment {
    /// Since the run began.
    pub seconds: f64,
    /// `operator`, `user` or `storm`.
    pub actor: String,
    /// What they did.
    pub text: String,
    /// The server's answer to a request.
    pub status: Option<u16>,
}

impl Report {
    /// Writes `report.html`, `report.json` and `junit.xml`, and returns the path of the first.
    pub fn write(&self, folder: &Path) -> io::Result<PathBuf> {
        fs::create_dir_all(folder)?;
        fs::write(folder.join("report.json"), self.to_json())?;
        fs::write(folder.join("junit.xml"), junit::render(self))?;
        let page = folder.join("report.html");
        fs::write(&page, html::render(self)).map(|()| page)
    }

    /// All of it.
    pub fn to_json(&self) -> String {
        format!("{:#}\n", serde_json::json!(self))
    }

    /// A fault's name and a replay command are left whole, or they would not work.
    pub(super) fn scrub(&mut self, scrub: impl Fn(&mut String)) {
        self.steps.iter_mut().for_each(&scrub);
        for run in &mut self.runs {
            if let Outcome::Unconfirmed { summary } = &mut run.outcome {
                scrub(summary);
            }
        }
        for failure in &mut self.failures {
            [&mut failure.summary, &mut failure.log].into_iter().for_each(&scrub);
            failure
                .differences
                .iter_mut()
                .flat_map(|one| [&mut one.expected, &mut one.found])
                .for_each(&scrub);
            failure
                .timeline
                .iter_mut()
                .filter(|moment| moment.actor == "user")
                .for_each(|moment| scrub(&mut moment.text));
        }
    }

    fn headline(&self) -> String {
        let outcome = match self.failures.len() {
            0 => "no failure".to_owned(),
            1 => "1 failure".to_owned(),
            count => format!("{count} failures"),
        };
        format!(
            "{outcome} in {} runs of {} steps ({:.0} s, seed {})",
            self.runs.len(),
            self.steps.len(),
            self.seconds,
            self.seed
        )
    }

    /// The lists that follow the failures, by heading.
    fn notes(&self) -> Vec<(&'static str, Vec<String>)> {
        let unconfirmed = self.runs.iter().filter_map(|run| match &run.outcome {
            Outcome::Unconfirmed { summary } => Some(format!("{}, {summary}", run.fault)),
            _ => None,
        });
        let missed =
            self.runs.iter().filter(|run| run.outcome == Outcome::Missed).map(|run| run.fault.clone());
        let mut notes = vec![
            ("Failed once, and not again", unconfirmed.collect()),
            ("Found no occasion", missed.collect()),
            ("Exempt", self.exemptions.clone()),
            (CHANCE, self.chance.clone()),
            ("Granted, and never used in this campaign", self.unused_permissions.clone().unwrap_or_default()),
        ];
        notes.retain(|(_, lines): &(_, Vec<_>)| !lines.is_empty());
        notes
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for failure in &self.failures {
            writeln!(f, "FAILED {}: {}", failure.fault, failure.meaning)?;
            writeln!(f, "  step {}: {}", failure.step, self.steps[failure.step - 1])?;
            writeln!(f, "  {}: {}", failure.oracle, failure.summary)?;
            failure
                .differences
                .iter()
                .take(SHOWN)
                .try_for_each(|difference| writeln!(f, "    {difference}"))?;
            if failure.differences.len() > SHOWN {
                writeln!(f, "    and {} more", failure.differences.len() - SHOWN)?;
            }
            writeln!(f, "  replay: {}\n", failure.replay)?;
        }
        for (heading, mut lines) in self.notes() {
            if heading == CHANCE && lines.len() > SHOWN {
                let more = lines.split_off(SHOWN).len();
                lines.push(format!("and {more} more, which report.html has"));
            }
            writeln!(f, "{heading}:\n  {}\n", lines.join("\n  "))?;
        }
        write!(f, "{}: {}", self.operator, self.headline())
    }
}

/// Text for HTML or XML, neither of which can hold most control characters.
fn escape(text: impl ToString) -> String {
    let entity = |c: char| match c {
        '&' | '<' | '>' | '"' => format!("&#{};", u32::from(c)),
        '\n' | '\t' => c.into(),
        c if c.is_control() || matches!(c, '\u{fffe}' | '\u{ffff}') => char::REPLACEMENT_CHARACTER.into(),
        c => c.into(),
    };
    text.to_string().chars().map(entity).collect()
}
