use discovery_operator::api::Binding;
use windvane::{prelude::*, serde_json::Value};
use windvane_test::json;

use crate::rig::{Rig, service, workload};

fn binding(name: &str, mut spec: Value) -> Value {
    spec["source"] = json!({"apiVersion": "school.example.com/v1", "kind": "Moodle", "name": "site"});
    spec["workload"] = json!({"name": "app"});
    json!({"apiVersion": "discovery.windvane.dev/v1alpha1", "kind": "Binding", "metadata": {"name": name}, "spec": spec})
}

impl Rig {
    async fn prints(&self, text: &str) {
        let does = async || {
            let mut pods = self.list::<Pod>().await.into_iter();
            self.log_of(&pods.next_back().map_or("none".into(), |pod| pod.name_any()), None)
                .await
                .contains(text)
        };
        self.eventually(text, does).await;
    }
}

#[tokio::test]
async fn a_binding_waits_follows_a_credential_and_undoes_itself_for_those_who_may() {
    let Some(rig) = Rig::new().await else { return };
    let login = binding("login", json!({"env": {"PASSWORD": "password"}}));
    rig.allow("bob", "create,get,delete", "bindings.discovery.windvane.dev").await;
    for (verb, resource, lacks) in [
        ("patch", "deployments", "patch deployments/app"),
        ("get", "moodles", "get moodles/site"),
        ("get", "secrets", "get all secrets"),
    ] {
        let refusal = rig.apply_as("bob", &login).unwrap_err();
        assert!(refusal.contains(&format!("you may not {lacks}")), "{refusal}");
        rig.allow("bob", verb, resource).await;
    }
    rig.apply_as("bob", &login).unwrap();
    assert!(rig.condition::<Binding>("login", "Reconciling", "Waiting").await.contains("Moodle site"));

    let script = "cd $SERVICE_BINDING_ROOT; echo $PASSWORD $(cat login/password) $(cat login/type) $(cat sql/port-sql)";
    let bare = rig.apply(workload("app", script).deployment()).await.spec.unwrap().template;
    let moodle = rig.moodle("site", json!({"binding": {"name": "site-login"}}));
    rig.apply(build::secret("site-login", [("password", "first")])).await;
    rig.prints("first first moodle").await;

    let middle = rig.owned(build::config_map("middle", [("a", "")]), &[&moodle]).await;
    rig.apply(service("sql")).await;
    rig.apply_as("", &binding("sql", json!({"child": {"kind": "Service", "name": "sql"}}))).unwrap();
    rig.condition::<Binding>("sql", "Stalled", "NotAChild").await;
    rig.owned(service("sql"), &[&middle]).await;
    rig.apply(build::secret("site-login", [("password", "second")])).await;
    rig.prints("second second moodle 3306").await;

    rig.apply_as("", &binding("rival", json!({"env": {"PASSWORD": "type"}}))).unwrap();
    assert!(rig.condition::<Binding>("rival", "Stalled", "Conflict").await.contains("PASSWORD already"));
    rig.allow("eve", "delete", "bindings.discovery.windvane.dev").await;
    assert!(
        rig.kubectl_with(&["delete", "bind", "sql", "--as=eve"], "")
            .unwrap_err()
            .contains("you may not patch")
    );
    rig.allow("eve", "get,patch", "bindings.discovery.windvane.dev").await;
    let absent = json!([{"apiVersion": "v1", "kind": "ConfigMap", "name": "a", "uid": "a"}]);
    for (metadata, is_allowed) in [
        (json!({"labels": {"a": "b"}}), true),
        (json!({"ownerReferences": absent}), false),
        (json!({"annotations": {"windvane.dev/paused": "true"}}), false),
        (json!({"finalizers": null}), false),
    ] {
        let patch = json!({"metadata": metadata}).to_string();
        let answer = rig.kubectl_with(&["patch", "bind/sql", "--as=eve", "--type=merge", "-p", &patch], "");
        assert_eq!(answer.is_ok(), is_allowed, "{patch}: {answer:?}");
    }
    rig.kubectl("delete bind rival");
    rig.kubectl("delete bind login sql");
    assert_eq!(json!(rig.exists::<Deployment>("app").await.spec.unwrap().template), json!(bare));

    let guard = "validatingwebhookconfiguration/bindingreviews.discovery.windvane.dev";
    let saved = rig.kubectl(&format!("get {guard} -ojson"));
    rig.kubectl(&format!("delete {guard}"));
    rig.allow("eve", "create", "bindings.discovery.windvane.dev").await;
    rig.eventually("no guard", async || rig.apply_as("eve", &binding("unseen", json!({}))).is_ok()).await;
    // Times of creation are in whole seconds.
    tokio::time::sleep(Duration::from_secs(1)).await;
    rig.kubectl_with(&["create", "-f-"], &saved).unwrap();
    rig.condition::<Binding>("unseen", "Stalled", "NotAdmitted").await;
    // An admin's restore drops the status, and must not lend the admin's rights to this Binding.
    let removal = json!({"metadata": {"annotations": null}}).to_string();
    let removed = rig.kubectl_with(&["patch", "bind/unseen", "--as=eve", "--type=merge", "-p", &removal], "");
    assert!(removed.unwrap_err().contains("you may not patch"));
    let mut backup = rig.back_up().await;
    backup.retain(|object| object["kind"] == "Binding");
    rig.kubectl("delete bind unseen");
    rig.recreate(&backup).await;
    rig.condition::<Binding>("unseen", "Stalled", "NotAdmitted").await;
    rig.patch::<Binding>("unseen", json!({"spec": {"type": "mysql"}})).await;
    let admitted = rig.ready::<Binding>("unseen").await;
    assert!(!admitted.annotations().contains_key("discovery.windvane.dev/not-admitted"));
    rig.kubectl("delete bind unseen");

    rig.kubectl("scale deployment discovery-operator --namespace=discovery-system --replicas=0");
    rig.eventually("the API to be down", async || rig.ask("", "man?kind=Moodle").is_err()).await;
    assert!(rig.apply_as("", &login).unwrap_err().contains("failed calling webhook"));
}
