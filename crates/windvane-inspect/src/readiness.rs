//! Whether any object is ready, by the conventions that kstatus follows.

use windvane::serde_json::Value;

use crate::list;

/// `None` if it does not say, and otherwise why not.
pub(crate) fn of(kind: &str, object: &Value) -> Option<Result<(), String>> {
    let (metadata, status) = (&object["metadata"], &object["status"]);
    if metadata["deletionTimestamp"].is_string() {
        let waits = list(&metadata["finalizers"]).filter_map(Value::as_str);
        return Some(Err(
            waits.fold("it is being deleted".to_owned(), |text, name| format!("{text}; {name} holds it"))
        ));
    }
    if status["observedGeneration"].as_i64().is_some_and(|seen| Some(seen) < metadata["generation"].as_i64())
    {
        return Some(Err("its controller has not seen its latest spec".into()));
    }
    let condition = |type_: &str| list(&status["conditions"]).find(|condition| condition["type"] == type_);
    let holding =
        |type_: &str, value: &str| condition(type_).filter(|condition| condition["status"] == value);
    let phase = status["phase"].as_str();
    let count = |ready: &str, wanted: u64| {
        let ready = status[ready].as_u64().unwrap_or(0);
        if ready >= wanted { Ok(()) } else { Err(format!("{ready} of {wanted} pods are ready")) }
    };

    let troubles =
        [("Stalled", "True"), ("Failed", "True"), ("ReplicaFailure", "True"), ("PodScheduled", "False")];
    if let Some(trouble) = troubles.iter().find_map(|(type_, value)| holding(type_, value)) {
        return Some(Err(cause(trouble)));
    }
    match kind {
        "Pod" if phase == Some("Succeeded") => return Some(Ok(())),
        "Pod" if holding("Ready", "True").is_none() => {
            let containers = list(&status["initContainerStatuses"]).chain(list(&status["containerStatuses"]));
            if let Some(waiting) = containers.map(|it| &it["state"]["waiting"]).find(|it| it.is_object()) {
                return Some(Err(cause(waiting)));
            }
        }
        "Deployment" | "ReplicaSet" | "StatefulSet" | "ReplicationController" => {
            let (wanted, stuck) =
                (object["spec"]["replicas"].as_u64().unwrap_or(1), holding("Progressing", "False"));
            let [all, new] = ["replicas", "updatedReplicas"].map(|field| status[field].as_u64().unwrap_or(0));
            return Some(match stuck {
                Some(stuck) => Err(cause(stuck)),
                None if kind == "Deployment" && new < all => {
                    Err(format!("{new} of {all} pods are up to date"))
                }
                None => count("readyReplicas", wanted),
            });
        }
        "DaemonSet" => {
            return Some(count("numberReady", status["desiredNumberScheduled"].as_u64().unwrap_or(0)));
        }
        "Job" => return Some(holding("Complete", "True").map(drop).ok_or("it has not completed".into())),
        "Service" if object["spec"]["type"] == "LoadBalancer" => {
            return Some(
                list(&status["loadBalancer"]["ingress"]).next().map(drop).ok_or("it has no address".into()),
            );
        }
        _ => {}
    }
    if let Some(ready) = ["Ready", "Available", "Established"].into_iter().find_map(condition) {
        return Some(if ready["status"] == "True" { Ok(()) } else { Err(cause(ready)) });
    }
    match phase? {
        "Active" | "Available" | "Bound" | "Completed" | "Ready" | "Running" | "Succeeded" => Some(Ok(())),
        phase @ ("Error" | "Failed" | "Lost" | "Pending" | "Released") => Some(Err(format!("it is {phase}"))),
        _ => None,
    }
}

fn cause(condition: &Value) -> String {
    let parts = ["reason", "message"].map(|part| condition[part].as_str().unwrap_or_default());
    let text = Vec::from_iter(parts.into_iter().filter(|part| !part.is_empty())).join(": ");
    if text.is_empty() { "it gives no reason".into() } else { text }
}

#[cfg(test)]
mod tests {
    use windvane::serde_json::json;

    #[test]
    fn the_cause_that_is_nearest_to_the_trouble_is_given() {
        let unready = json!([{"type": "Ready", "status": "False", "reason": "Waiting", "message": "for x"}]);
        let pull = json!([{"state": {"waiting": {"reason": "ErrImagePull"}}}]);
        for (kind, status, expected) in [
            ("Pod", json!({"conditions": unready, "containerStatuses": pull}), Some(Err("ErrImagePull"))),
            ("Pod", json!({"conditions": unready, "phase": "Succeeded"}), Some(Ok(()))),
            ("Moodle", json!({"conditions": unready, "phase": "Running"}), Some(Err("Waiting: for x"))),
            (
                "Moodle",
                json!({"observedGeneration": 1}),
                Some(Err("its controller has not seen its latest spec")),
            ),
            ("Moodle", json!({"phase": "Dancing"}), None),
            ("Moodle", json!("odd"), None),
            ("Deployment", json!({}), Some(Err("0 of 1 pods are ready"))),
            (
                "Deployment",
                json!({"replicas": 2, "readyReplicas": 1, "updatedReplicas": 1}),
                Some(Err("1 of 2 pods are up to date")),
            ),
            ("PersistentVolumeClaim", json!({"phase": "Pending"}), Some(Err("it is Pending"))),
        ] {
            let found = super::of(kind, &json!({"metadata": {"generation": 2}, "status": status}));
            assert_eq!(found, expected.map(|it| it.map_err(String::from)), "{status}");
        }
    }
}
