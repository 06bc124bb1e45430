//! Which namespaces an operator is told to watch, by the variables and flags that are usual.

use super::subject::{Subject, words};
use crate::list;

/// None for all. An error says which setting has a value that is not known here.
pub(super) fn watched(subject: &Subject) -> Result<Vec<String>, String> {
    let (pods, mut watched) = (subject.pods(), Vec::new());
    for container in pods.iter().flat_map(|pods| pods.containers()) {
        let variables = list(&container["env"]).filter_map(|variable| {
            let value = match &variable["valueFrom"] {
                from if from["fieldRef"]["fieldPath"] == "metadata.namespace" => Some("its own namespace"),
                from => from.is_null().then(|| variable["value"].as_str().unwrap_or_default()),
            };
            Some((variable["name"].as_str()?, value))
        });
        let line = [words(&container["command"]), words(&container["args"])].concat();
        let flags = line.iter().enumerate().filter(|(_, word)| word.starts_with('-')).map(|(at, flag)| {
            let next = line.get(at + 1).copied().filter(|next| !next.starts_with('-'));
            let (name, value) = flag.split_once('=').unwrap_or((flag, next.unwrap_or("true")));
            (name, Some(value))
        });
        for (name, value) in variables.chain(flags).filter(|(name, _)| is_usual(name)) {
            match value.filter(|value| !value.contains("$(")) {
                Some("" | "*" | "true" | "false") => {}
                Some(value) => watched.push(value.to_owned()),
                None => return Err(format!("the value of {name} is not known here")),
            }
        }
    }
    Ok(watched)
}

fn is_usual(name: &str) -> bool {
    let name = name.trim_start_matches('-').to_lowercase().replace('-', "_");
    let is_other = ["selector", "label", "all_", "exclude", "ignore"].iter().any(|word| name.contains(word));
    name.contains("watch") && name.contains("namespace") && !is_other
        || ["windvane_namespaces", "strimzi_namespace", "namespaces"].contains(&&*name)
}
