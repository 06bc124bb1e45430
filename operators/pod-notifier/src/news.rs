//! What is worth telling about a Pod, as one line that is safe to send to Slack.

use std::collections::BTreeSet;

use windvane::{jiff::Timestamp, prelude::*};

/// Before escaping, which can make it five times as long, and it must still fit in a message.
const MAX_LINE: usize = 700;

/// Under a label filter, a Pod that is older than the watch has only just been given the label.
pub(crate) fn created(pod: &Pod, filtered_since: Option<Timestamp>) -> String {
    let is_old = pod
        .creation_timestamp()
        .zip(filtered_since)
        .is_some_and(|(created, since)| created.0.as_second() < since.as_second());
    line(pod, &format!("{} ({})", if is_old { "now matches the filter" } else { "was created" }, images(pod)))
}

/// `None` if only times, annotations, addresses or other such details have changed.
pub(crate) fn changed(old: &Pod, new: &Pod) -> Option<String> {
    let differences = facts(old).into_iter().zip(facts(new)).filter(|(old, new)| old != new);
    let shown = |value: String| if value.is_empty() { "none".to_owned() } else { value };
    let words: Vec<String> = differences
        .map(|((name, old), (_, new))| format!("{name} {} → {}", shown(old), shown(new)))
        .collect();
    (!words.is_empty()).then(|| line(new, &format!("changed: {}", words.join("; "))))
}

fn facts(pod: &Pod) -> [(&'static str, String); 8] {
    let status = pod.status.clone().unwrap_or_default();
    let containers =
        || [&status.init_container_statuses, &status.container_statuses].into_iter().flatten().flatten();
    let waiting =
        containers().filter_map(|container| container.state.as_ref()?.waiting.as_ref()?.reason.clone());
    // Every Pod passes through these on its way up.
    let trouble: BTreeSet<String> =
        waiting.filter(|reason| !["ContainerCreating", "PodInitializing"].contains(&&**reason)).collect();
    let yes_or_no = |holds: bool| if holds { "yes" } else { "no" }.to_owned();
    [
        ("phase", status.phase.clone().unwrap_or_default()),
        ("ready", yes_or_no(pod.is_ready())),
        ("terminating", yes_or_no(pod.metadata.deletion_timestamp.is_some())),
        ("node", pod.spec.iter().find_map(|spec| spec.node_name.clone()).unwrap_or_default()),
        ("images", images(pod)),
        (
            "restarts",
            containers().map(|container| i64::from(container.restart_count)).sum::<i64>().to_string(),
        ),
        ("trouble", Vec::from_iter(trouble).join(", ")),
        (
            "labels",
            Vec::from_iter(pod.labels().iter().map(|(key, value)| format!("{key}={value}"))).join(","),
        ),
    ]
}

fn images(pod: &Pod) -> String {
    let containers = pod.spec.iter().flat_map(|spec| &spec.containers);
    containers.filter_map(|container| container.image.as_deref()).collect::<Vec<_>>().join(", ")
}

/// Slack reads `<…>` as a link or a mention, and `&` as the start of an escape.
pub(crate) fn line(pod: &Pod, what: &str) -> String {
    let mut text = format!("Pod {} {what}", Key::of(pod)).replace(char::is_control, " ");
    if text.len() > MAX_LINE {
        text.replace_range(text.floor_char_boundary(MAX_LINE).., "…");
    }
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}
