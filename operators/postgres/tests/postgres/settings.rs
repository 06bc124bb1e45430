//! Parameters, `pg_hba` lines and pod settings that cannot work.

use postgres_api::{Postgresql, SWITCHOVER_ANNOTATION};
use windvane::{k8s_openapi::api::core::v1::LimitRange, prelude::*, serde_json::Value};
use windvane_test::json;

use crate::rig::{Rig, message};

fn with_parameters(parameters: Value) -> Value {
    json!({"postgresql": {"version": "18", "parameters": parameters}})
}

#[tokio::test]
async fn a_bad_setting_is_quoted_and_costs_no_other_on_any_instance() {
    let Some(rig) = Rig::new().await else { return };
    let mut spec = with_parameters(json!({"work_mem": "9MB"}));
    spec["numberOfInstances"] = json!(1);
    rig.create("shop", spec).await;
    rig.whole("shop").await;

    let bad =
        json!({"work_mme": "32MB", "work_mem": "plenty", "shared_preload_libraries": "no_such_library"});
    rig.change(with_parameters(bad)).await;
    // PostgreSQL accepts these, and then ends every session as it starts.
    let libraries = json!({"session_preload_libraries": "auto_explian", "local_preload_libraries": "absent"});
    rig.change(with_parameters(libraries)).await;
    rig.change(with_parameters(json!({"temp_buffers": "9MB", "max_connections": "120"}))).await;
    let line = "hostssl all all all nonsense";
    rig.change(json!({"numberOfInstances": 2, "patroni": {"pg_hba": [line]}})).await;
    rig.finding("shop", "Synchronous", "Quorum").await;
    rig.annotate(SWITCHOVER_ANNOTATION, "shop-1").await;
    rig.primary_becomes("shop-1").await;

    let show = "show work_mem; show temp_buffers; show max_connections";
    rig.watch("shop", async |_| rig.sql("shop", show).await == ["9MB", "9MB", "120"]).await;
    let quotes = [
        "work_mme = '32MB': unrecognized configuration parameter",
        "work_mem = 'plenty'",
        "no_such_library",
        "session_preload_libraries = 'auto_explian'",
        "local_preload_libraries = 'absent'",
        line,
    ];
    rig.watch("shop", async |shop| quotes.iter().all(|quote| message(shop).contains(quote))).await;

    // A pod that the API server would refuse costs no running one.
    let pods = rig.uids::<Pod>().await;
    let limits = json!([{"type": "Container", "max": {"memory": "1Gi"}}]);
    rig.try_apply::<LimitRange>(&json!({"metadata": {"name": "limits"}, "spec": {"limits": limits}}))
        .await
        .unwrap();
    rig.change(json!({"patroni": null, "postgresql": {"parameters": null}})).await;
    rig.change(json!({"resources": {"limits": {"memory": "2Gi"}}})).await;
    assert!(rig.complaint("shop", "PodRefused").await.contains("maximum memory usage per Container is 1Gi"));
    rig.change(json!({"resources": null})).await;
    rig.whole("shop").await;
    assert_eq!(rig.uids::<Pod>().await, pods);
}

#[tokio::test]
#[ignore = "takes a minute"]
async fn a_new_cluster_with_a_line_that_cannot_be_loaded_lets_in_whom_the_other_lines_do() {
    let Some(rig) = Rig::new().await else { return };
    let line = "hostssl all reports all nonsense";
    let hba = json!(["local all all trust", line, "hostssl all all all md5"]);
    let users = json!({"shop_app": [], "reports": []});
    rig.create("shop", json!({"numberOfInstances": 1, "users": users, "patroni": {"pg_hba": hba}})).await;
    assert!(rig.complaint("shop", "SettingsRefused").await.contains(line));
    let log_in = async |user| rig.psql("shop", user, "dbname=orders", "select 1").await;
    rig.eventually("a login", async || log_in("shop_app").await == "1").await;
    assert!(log_in("reports").await.contains("pg_hba.conf rejects"));
}

#[tokio::test]
#[ignore = "takes minutes"]
async fn a_start_that_fails_is_blamed_on_its_parameter_and_an_oom_kill_on_none() {
    let Some(rig) = Rig::new().await else { return };
    rig.create("shop", json!({"numberOfInstances": 1, "resources": {"limits": {"memory": "200Mi"}}})).await;
    rig.whole("shop").await;
    // Only a real start finds that the node has no huge pages.
    rig.change(with_parameters(json!({"huge_pages": "on", "work_mem": "9MB"}))).await;
    assert!(rig.complaint("shop", "SettingsRefused").await.contains("huge_pages = 'on'"));
    assert_eq!(rig.sql("shop", "show work_mem").await, ["9MB"]);

    // Initializing this many locks takes more memory than the container has.
    rig.change(with_parameters(json!({"huge_pages": null, "max_locks_per_transaction": "40000"}))).await;
    let is_killed = async |shop: &Postgresql| {
        let ready = shop.status.as_ref().unwrap().condition("Ready").unwrap();
        let is_current = ready.observed_generation == shop.metadata.generation;
        assert!(!ready.message.contains("max_locks_per_transaction"), "{}", ready.message);
        is_current && ready.message.contains("OOM")
    };
    rig.watch("shop", is_killed).await;
    rig.change(with_parameters(json!({"max_locks_per_transaction": null}))).await;
    rig.whole("shop").await;
}
