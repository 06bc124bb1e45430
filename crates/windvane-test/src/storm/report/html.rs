//! The report as one page, with no script and nothing to fetch.

use super::{Failure, Moment, Outcome, Report, Run, escape};

pub(super) fn render(report: &Report) -> String {
    let list = |tag: &str, lines: &[String]| {
        format!("<{tag}>{}</{tag}>", each(lines, |line| format!("<li>{}</li>", escape(line))))
    };
    let notes = each(report.notes(), |(heading, lines)| format!("<h2>{heading}</h2>{}", list("ul", &lines)));
    let failures = each(report.failures.iter().enumerate(), |(at, one)| failure(report, one, at == 0));
    format!(
        r#"<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>storm: {operator}</title>
<style>{style}</style>
<h1>storm: {operator}</h1>
<p class="outcome {class}">{headline}</p>
{failures}
<h2>Scenario</h2>{steps}
{notes}
<h2>Runs</h2>
<div class="wide"><table><tr><th>Result<th>Fault<th>Meaning<th class="n">Struck<th class="n">Seconds</tr>{runs}</table></div>
</html>
"#,
        operator = escape(&report.operator),
        style = include_str!("page.css"),
        class = if report.failures.is_empty() { "good" } else { "bad" },
        headline = report.headline(),
        steps = list("ol", &report.steps),
        runs = each(&report.runs, run),
    )
}

fn failure(report: &Report, failure: &Failure, is_open: bool) -> String {
    let rows = each(&failure.differences, |one| {
        let [object, field, expected, found] =
            [&one.object, &one.field, &one.expected, &one.found].map(escape);
        format!(r#"<tr><td>{object}<td>{field}<td class="good">{expected}<td class="bad">{found}</tr>"#)
    });
    let head = "<tr><th>Object<th>Field<th>Expected<th>Found</tr>";
    format!(
        r#"<details class="failure"{open}><summary><code>{fault}</code> <b>{oracle}</b> {summary}</summary>
<p>The fault: {meaning}.<br>Found after step {step}: <code>{action}</code></p>
{differences}
<h3>Replay</h3><pre>{replay}</pre>
<h3>Timeline</h3><div class="wide"><table class="timeline"><tr><th class="n">Seconds<th>Who<th>What<th>Answer</tr>{timeline}</table></div>
<details><summary>The end of the operator's log</summary><pre>{log}</pre></details>
</details>
"#,
        open = if is_open { " open" } else { "" },
        fault = escape(&failure.fault),
        oracle = failure.oracle,
        summary = escape(&failure.summary),
        meaning = escape(&failure.meaning),
        step = failure.step,
        action = escape(&report.steps[failure.step - 1]),
        differences = if rows.is_empty() {
            rows
        } else {
            format!(r#"<div class="wide"><table class="diff">{head}{rows}</table></div>"#)
        },
        replay = escape(&failure.replay),
        timeline = each(
            failure.timeline.chunk_by(|one, next| (&one.text, one.status) == (&next.text, next.status)),
            moments
        ),
        log = escape(&failure.log),
    )
}

/// A run of like moments is one row.
fn moments(alike: &[Moment]) -> String {
    let Moment { seconds, actor, text, status } = &alike[0];
    let is_read = ["get ", "list ", "watch "].iter().any(|verb| text.starts_with(verb));
    let times = if alike.len() > 1 { format!(" ×{}", alike.len()) } else { String::new() };
    format!(
        r#"<tr class="{actor}{}"><td class="n">{seconds:.3}<td>{actor}<td>{}{times}<td class="{}">{}</tr>"#,
        if is_read { " read" } else { "" },
        escape(text),
        if *status >= Some(400) { "bad" } else { "" },
        status.map(|status| status.to_string()).unwrap_or_default(),
    )
}

fn run(run: &Run) -> String {
    let (class, word) = match run.outcome {
        Outcome::Passed => ("good", "passed"),
        Outcome::Failed => ("bad", "failed"),
        Outcome::Unconfirmed { .. } => ("", "failed once"),
        Outcome::Missed => ("", "no occasion"),
    };
    let (fault, meaning) = (escape(&run.fault), escape(&run.meaning));
    format!(
        r#"<tr><td class="{class}">{word}<td><code>{fault}</code><td>{meaning}<td class="n">{}<td class="n">{:.1}</tr>"#,
        run.struck, run.seconds
    )
}

fn each<T>(items: impl IntoIterator<Item = T>, render: impl Fn(T) -> String) -> String {
    items.into_iter().map(render).collect()
}
