//! The samples as a table and a chart.

use crate::trial::{FEW, LARGE, Measure, SECRET_BYTES, SECRETS, SMALL, Sample, Subject};

const SUBJECTS: [Subject; 4] =
    [Subject::Windvane, Subject::ControllerRuntime, Subject::KubeRs, Subject::Floor];

struct Row {
    title: String,
    widgets: usize,
    measure: Measure,
    decimals: usize,
}

/// The least, the median and the most, with how many samples there are.
struct Spread([f64; 3], usize);

fn rows() -> Vec<Row> {
    let secrets = format!("Memory added by {} MB of unread Secrets, MB", SECRETS * SECRET_BYTES / 1_000_000);
    [
        ("Writes to converge 1,000", SMALL, Measure::Writes, 0),
        ("Reads to converge 1,000", SMALL, Measure::Reads, 0),
        ("Writes after a restart and at rest, 1,000", SMALL, Measure::RestartWrites, 0),
        ("Time until the writes stop, 1,000, s", SMALL, Measure::Seconds, 1),
        ("CPU time, 1,000, s", SMALL, Measure::CpuSeconds, 2),
        ("Peak memory, 1,000, MB", SMALL, Measure::Megabytes, 1),
        ("Writes to converge 10,000", LARGE, Measure::Writes, 0),
        ("Writes after a restart and at rest, 10,000", LARGE, Measure::RestartWrites, 0),
        ("Time until the writes stop, 10,000, s", LARGE, Measure::Seconds, 0),
        ("CPU time, 10,000, s", LARGE, Measure::CpuSeconds, 1),
        ("Peak memory, 10,000, MB", LARGE, Measure::Megabytes, 0),
        ("Peak memory after a restart, 10,000, MB", LARGE, Measure::RestartMegabytes, 0),
        ("Edit to child after a restart, p99, 10,000, s", LARGE, Measure::EditSeconds, 2),
        (&secrets, FEW, Measure::SecretMegabytes, 1),
    ]
    .map(|(title, widgets, measure, decimals)| Row { title: title.to_owned(), widgets, measure, decimals })
    .into()
}

impl Row {
    fn spread(&self, samples: &[Sample], subject: Subject) -> Option<Spread> {
        let wanted = samples
            .iter()
            .filter(|one| (one.subject, one.widgets, one.measure) == (subject, self.widgets, self.measure));
        let mut values = Vec::from_iter(wanted.map(|sample| sample.value));
        values.sort_by(f64::total_cmp);
        let (least, most, count) = (*values.first()?, *values.last()?, values.len());
        Some(Spread([least, values[(count - 1) / 2].midpoint(values[count / 2]), most], count))
    }
}

pub fn table(samples: &[Sample]) -> String {
    let mut lines = vec![
        format!("| | Runs | {} |", SUBJECTS.map(Subject::name).join(" | ")),
        "|---|---|---|---|---|---|".to_owned(),
    ];
    for row in rows() {
        let cell = |subject| {
            let Spread(values, _) = row.spread(samples, subject)?;
            let [least, median, most] = values.map(|value| format!("{value:.*}", row.decimals));
            Some(if least == most { median } else { format!("{median} ({least} to {most})") })
        };
        if let Some(runs) = SUBJECTS.iter().filter_map(|subject| Some(row.spread(samples, *subject)?.1)).min()
        {
            let cells = SUBJECTS.map(|subject| cell(subject).unwrap_or_default());
            lines.push(format!("| {} | {runs} | {} |", row.title, cells.join(" | ")));
        }
    }
    lines.join("\n") + "\n"
}

/// Six panels of bars from zero. A bar is the median, and its line the spread.
pub fn chart(samples: &[Sample]) -> String {
    const SHOWN: [(usize, Measure); 6] = [
        (SMALL, Measure::Writes),
        (SMALL, Measure::Seconds),
        (SMALL, Measure::CpuSeconds),
        (LARGE, Measure::CpuSeconds),
        (LARGE, Measure::Megabytes),
        (LARGE, Measure::EditSeconds),
    ];
    const BAR: f64 = 190.0;
    let mut parts = Vec::new();
    for (at, row) in rows().iter().filter(|row| SHOWN.contains(&(row.widgets, row.measure))).enumerate() {
        let (left, top) = (16 + at / 3 * 410, 28 + at % 3 * 125);
        parts.push(format!(r#"<text x="{left}" y="{top}" font-weight="bold">{}</text>"#, row.title));
        let bars = Vec::from_iter(
            SUBJECTS.iter().filter_map(|subject| Some((*subject, row.spread(samples, *subject)?.0))),
        );
        let scale = BAR / bars.iter().map(|(_, [.., most])| *most).fold(f64::MIN_POSITIVE, f64::max);
        for (line, (subject, [least, median, most])) in bars.into_iter().enumerate() {
            let (x, y) = (left as f64 + 130.0, top + 10 + line * 22);
            let colour = if subject == Subject::Windvane { "#1f6feb" } else { "#9aa4b1" };
            parts.push(format!(r#"<text x="{left}" y="{}">{}</text>"#, y + 13, subject.name()));
            parts.push(format!(
                r#"<rect x="{x}" y="{y}" width="{:.1}" height="16" fill="{colour}"/>"#,
                median * scale
            ));
            parts.push(format!(
                r#"<path d="M{:.1} {}H{:.1}" stroke="black"/>"#,
                x + least * scale,
                y + 8,
                x + most * scale
            ));
            parts.push(format!(
                r#"<text x="{:.1}" y="{}">{median:.*}</text>"#,
                x + most * scale + 6.0,
                y + 13,
                row.decimals
            ));
        }
    }
    let open = r#"<svg xmlns="http://www.w3.org/2000/svg" width="820" height="390" font-family="sans-serif" font-size="13">"#;
    format!("{open}\n<rect width=\"100%\" height=\"100%\" fill=\"white\"/>\n{}\n</svg>\n", parts.join("\n"))
}
