//! Tables, and a copy's history as a tree.

use std::io::{self, Write};

use anyhow::Result;
use clap::{Args, ValueEnum};
use copies_api::{DataContainer, DataImage, DataRevision, Recorded};
use windvane::{Managed, kube::ResourceExt, serde::Serialize, serde_json};

use super::session::condition;

#[derive(Args)]
pub(super) struct Output {
    /// For people, or the objects themselves
    #[arg(long, short, default_value = "text")]
    output: Format,
}

#[derive(Clone, ValueEnum)]
enum Format {
    Text,
    Json,
}

impl Output {
    pub fn images(&self, images: &[DataImage]) -> Result<()> {
        let rows = images.iter().map(|image| {
            let status = image.status.clone().unwrap_or_default().fields;
            let engine = status.contents.map(|it| format!("{:?} {}", it.engine, it.version).to_lowercase());
            let tags = image.spec.tags.as_ref().map(|tags| tags.join(","));
            [Some(image.name_any()), engine, status.size, tags, Some(state(image))]
        });
        self.show(images, &table(["NAME", "ENGINE", "SIZE", "TAGS", "STATE"], rows))
    }

    pub fn containers(&self, containers: &[DataContainer]) -> Result<()> {
        let rows = containers.iter().map(|container| {
            let status = container.status.clone().unwrap_or_default().fields;
            let image = status.image.map_or(container.spec.image.clone(), |image| image.name);
            let (revision, expires) =
                (status.revision.map(|it| it.name), status.expires_at.map(|it| it.0.to_string()));
            [Some(container.name_any()), Some(image), revision, expires, Some(state(container))]
        });
        self.show(containers, &table(["NAME", "IMAGE", "REVISION", "EXPIRES", "STATE"], rows))
    }

    pub fn history(&self, container: &DataContainer, revisions: &[DataRevision]) -> Result<()> {
        self.show(revisions, &tree(container, revisions))
    }

    fn show(&self, objects: &[impl Serialize], text: &str) -> Result<()> {
        let written = match self.output {
            Format::Text => write!(io::stdout(), "{text}"),
            Format::Json => writeln!(io::stdout(), "{}", serde_json::to_string_pretty(objects)?),
        };
        Ok(written
            .or_else(|error| if error.kind() == io::ErrorKind::BrokenPipe { Ok(()) } else { Err(error) })?)
    }
}

fn state(object: &impl Managed) -> String {
    match condition(object, "Ready") {
        _ if object.is_ready() && !object.is_deleted() => "ready".into(),
        Some(ready) if ready.status == "False" => one_line(&ready.message),
        _ => "waiting for the operator".into(),
    }
}

/// Others' text must not steer the terminal.
fn one_line(text: &str) -> String {
    text.replace(char::is_control, " ")
}

fn table<const N: usize>(heads: [&str; N], rows: impl Iterator<Item = [Option<String>; N]>) -> String {
    let rows = rows.map(|row| row.map(|cell| cell.unwrap_or("-".into())));
    let rows = Vec::from_iter([heads.map(String::from)].into_iter().chain(rows));
    let width = |column: usize| rows.iter().map(|row| row[column].len()).max().unwrap_or(0);
    let widths: [usize; N] = std::array::from_fn(width);
    let line = |row: &[String; N]| {
        String::from_iter(row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}  ")))
    };
    rows.iter().map(|row| line(row).trim_end().to_owned() + "\n").collect()
}

/// A line of saves stays in one column, and only a branch is indented. One whose parent is deleted hangs
/// from the image.
fn tree(container: &DataContainer, revisions: &[DataRevision]) -> String {
    let status = container.status.clone().unwrap_or_default().fields;
    let current = status.revision.map(|revision| revision.uid);
    let parent = |revision: &DataRevision| {
        let uid = revision.status.as_ref()?.parent.as_ref().map(|parent| parent.uid.clone());
        uid.filter(|uid| revisions.iter().any(|other| other.record_id() == *uid))
    };
    let parents = Vec::from_iter(revisions.iter().map(parent));
    let image = format!("image {}", status.image.map_or(container.spec.image.clone(), |image| image.name));

    let (mut text, mut pending) = (String::new(), vec![(None, image, String::new(), String::new())]);
    while let Some((uid, label, lead, indent)) = pending.pop() {
        text += &format!("{lead}{} {label}\n", if uid == current { '●' } else { '○' });
        let children = revisions.iter().zip(&parents).filter(|(_, parent)| **parent == uid);
        for (age, (child, _)) in children.rev().enumerate() {
            let saved = child.status.as_ref().and_then(|status| status.saved_at.as_ref());
            let when = saved.filter(|_| child.is_ready()).map_or(state(child), |time| time.0.to_string());
            let label = format!(
                "{}  {when}  {}",
                child.name_any(),
                one_line(child.spec.note.as_deref().unwrap_or_default())
            );
            let [lead, rest] =
                if age == 0 { ["", ""] } else { ["├─", "│ "] }.map(|more| format!("{indent}{more}"));
            pending.push((Some(child.record_id()), label.trim_end().to_owned(), lead, rest));
        }
    }
    text
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn only_a_branch_is_indented_and_an_orphan_hangs_from_the_image() {
        let revision = |(name, parent): (&str, &str)| {
            let ready = json!({"type": "Ready", "status": "True", "reason": "", "message": "", "lastTransitionTime": "2026-01-01T00:00:00Z"});
            // Each has been restored, so the others refer to it by its record's ID and not by its UID.
            let record = json!({"id": name, "createdAt": "2026-01-01T00:00:00Z", "objectUid": "restored"});
            let status = json!({"parent": {"name": parent, "uid": parent}, "savedAt": "2026-01-01T00:00:00Z", "record": record, "conditions": [ready]});
            from_value(json!({"metadata": {"name": name, "uid": "restored"}, "spec": {"container": "c", "note": "a\nb"}, "status": status}))
                .unwrap()
        };
        let revisions = [("0", "gone"), ("1", ""), ("2", "1"), ("3", "2"), ("4", "1")].map(revision);
        let container = json!({"metadata": {}, "spec": {"image": "shop"}, "status": {"revision": {"name": "3", "uid": "3"}}});
        let text =
            tree(&from_value(container).unwrap(), &revisions).replace("  2026-01-01T00:00:00Z  a b", "");
        assert_eq!(text, "○ image shop\n├─○ 0\n○ 1\n├─○ 2\n│ ● 3\n○ 4\n");
    }
}
