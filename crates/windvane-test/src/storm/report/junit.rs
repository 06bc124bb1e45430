//! The report for a CI system: one test case for each run.

use super::{Outcome, Report, Run, escape};

pub(super) fn render(report: &Report) -> String {
    let name = escape(format_args!("storm.{}", report.operator));
    let case = |run: &Run| {
        let body = match (&run.outcome, report.failures.iter().find(|failure| failure.run == run.fault)) {
            (_, Some(failure)) => {
                let lines = failure
                    .differences
                    .iter()
                    .map(ToString::to_string)
                    .chain([format!("replay: {}", failure.replay)]);
                let (summary, details) = (escape(&failure.summary), escape(Vec::from_iter(lines).join("\n")));
                format!(r#"<failure type="{}" message="{summary}">{details}</failure>"#, failure.oracle)
            }
            (Outcome::Missed, _) => r#"<skipped message="the fault found no occasion"/>"#.to_owned(),
            (Outcome::Unconfirmed { summary }, _) => {
                format!("<system-out>failed once, and not again: {}</system-out>", escape(summary))
            }
            _ => String::new(),
        };
        format!(
            "  <testcase classname=\"{name}\" name=\"{}\" time=\"{:.3}\">{body}</testcase>\n",
            escape(&run.fault),
            run.seconds
        )
    };
    let skipped = report.runs.iter().filter(|run| run.outcome == Outcome::Missed).count();
    format!(
        "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n\
         <testsuite name=\"{name}\" tests=\"{}\" failures=\"{}\" errors=\"0\" skipped=\"{skipped}\" time=\"{:.3}\">\n{}</testsuite>\n",
        report.runs.len(),
        report.failures.len(),
        report.seconds,
        report.runs.iter().map(case).collect::<String>(),
    )
}
