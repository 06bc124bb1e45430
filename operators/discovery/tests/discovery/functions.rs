use windvane::prelude::*;
use windvane_test::json;

use crate::rig::{Rig, service};

#[tokio::test]
async fn functions_work_where_they_are_enabled_with_the_requesters_own_rights() {
    let Some(rig) = Rig::new().await else { return };
    let (database, namespace) = (rig.moodle("db", json!({})), rig.namespace());
    for name in ["db-master", "db-replicas"] {
        rig.owned(service(name), &[&database]).await;
    }
    let site = |name: &str, filter: &str, label: Option<&str>| {
        let annotations =
            label.map(|label| json!({"do": format!("Fn::AddLabel({label}, Moodle:{namespace}.db:Service)")}));
        json!({
            "apiVersion": "school.example.com/v1", "kind": "Moodle", "metadata": {"name": name, "annotations": annotations},
            "spec": {"database": format!("Fn::ImportValue(Moodle:{namespace}.db:Service(filter={filter}))")},
        })
    };
    let database_of =
        |user, site| rig.apply_as(user, &site).map(|it| it["spec"]["database"].as_str().unwrap().to_owned());
    assert!(database_of("", site("before", "master", None)).unwrap().starts_with("Fn::"));
    rig.kubectl(&format!("label namespace {namespace} discovery.windvane.dev/functions=enabled"));
    rig.eventually("functions", async || database_of("", site("a", "db", None)).is_err()).await;
    assert_eq!(database_of("", site("b", "master", None)).unwrap(), "db-master");
    assert!(database_of("", site("c", "db", None)).unwrap_err().contains("it fits db-master, db-replicas"));

    let labelled =
        async || rig.list::<Service>().await.iter().filter(|it| it.labels().contains_key("app")).count();
    let wanted = site("d", "replicas", Some("app/shop"));
    rig.allow("cy", "create,get", "moodles").await;
    assert!(database_of("cy", wanted.clone()).unwrap_err().contains("no such Service that you may read"));
    rig.allow("cy", "get", "services").await;
    assert!(database_of("cy", wanted.clone()).unwrap_err().contains("you may not patch services/db-master"));
    rig.allow("cy", "patch", "services").await;
    rig.kubectl_with(&["create", "-f-", "--dry-run=server"], &wanted.to_string()).unwrap();
    assert!(database_of("cy", site("e", "master", Some("app/not valid"))).unwrap_err().contains("not valid"));
    assert_eq!(labelled().await, 0);
    assert_eq!(database_of("cy", wanted).unwrap(), "db-replicas");
    assert_eq!(labelled().await, 2);

    // After a restore the Services have no owner references, so the function would match nothing.
    let mut backup = rig.back_up().await;
    // This one has a function that was never run. Velero's label says that a restore brings it.
    let unresolved = backup.objects_mut().find(|object| object["metadata"]["name"] == "before").unwrap();
    unresolved["metadata"]["labels"]["velero.io/restore-name"] = json!("nightly");
    backup.retain(|object| object["metadata"]["name"] != "a");
    rig.restore(&backup).await;
    assert_eq!(labelled().await, 2);
    assert_eq!(rig.kubectl("get moodle d -ojsonpath={.spec.database}"), "db-replicas");
}
