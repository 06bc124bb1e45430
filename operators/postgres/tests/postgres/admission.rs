//! What is refused, and whose a manifest is. No pod runs here.

use postgres_api::{CONTROLLER, CONTROLLER_ANNOTATION, Phase, Postgresql};
use stateful_rig::outage;
use windvane::{kube::CustomResourceExt, prelude::*, serde_json};
use windvane_lab::{Lab, LabOptions, Programs, Toolset};
use windvane_test::{Clock, TestCluster, json};

use crate::rig::{AGENTS, manifest, secret_of};

#[tokio::test]
async fn a_mistake_is_named_before_anything_is_made_and_disturbs_no_other_cluster() {
    let cluster = TestCluster::new().await;
    let _operator = cluster.run(postgres_operator::operator).flags(["--agent-image", AGENTS[0]]).await;
    let mistakes = [
        (json!({"users": {"Admin": [], "shop_app": []}}), "the user \"Admin\" cannot name a Secret"),
        (
            json!({"users": {"a_b": [], "a-b": [], "shop_app": []}}),
            "the users a-b and a_b would share the Secret",
        ),
        (
            json!({"databases": {"orders": "nobody"}}),
            "the owner \"nobody\" of the database \"orders\" is not among the users",
        ),
        (json!({"users": {"shop_app": ["login", "NOLOGIN"]}}), "contradicts LOGIN"),
        (json!({"users": {"shop_app": ["superuser; drop"]}}), "is none of"),
        (json!({"preparedDatabases": {"x".repeat(60): {}}}), "longer than 63 bytes"),
        (json!({"postgresql": {"version": "18", "parameters": {"a\nb": "1"}}}), "cannot name a parameter"),
        (json!({"patroni": {"initdb": {"pgd": "/tmp"}}}), "patroni.initdb cannot have"),
        (json!({"clone": {"cluster": "other", "timestamp": "2030-01-01 10:00"}}), "needs a zone"),
        (json!({"clone": {"cluster": "other"}}), "there is no such cluster"),
        (json!({"standby": {"s3_wal_path": "s3://a/b"}}), "needs standby_host"),
        (
            json!({"numberOfInstances": 1, "patroni": {"synchronous_mode_strict": true}}),
            "no commit is ever acknowledged",
        ),
        (
            json!({"users": {"bar_owner": [], "shop_app": []}, "preparedDatabases": {"bar": {}}}),
            "is also a user",
        ),
        (
            json!({"additionalVolumes": [{"name": "v", "mountPath": "/v", "volumeSource": {"emptydir": {}}}]}),
            "of no kind",
        ),
        (json!({"volume": {"size": "1"}}), "at least 256Mi"),
    ];
    for (at, (spec, cause)) in mistakes.into_iter().enumerate() {
        let name =
            cluster.try_apply::<Postgresql>(&manifest(&format!("bad-{at}"), spec)).await.unwrap().name_any();
        let message = cluster.condition::<Postgresql>(&name, "Stalled", "Invalid").await;
        assert!(message.contains(cause), "{message}");
    }
    assert!(
        cluster.list::<Secret>().await.is_empty() && cluster.list::<PersistentVolumeClaim>().await.is_empty()
    );
    for (name, spec, cause) in [
        ("shop", json!({"postgresql": {"version": "9.6"}}), "14 to 18"),
        ("shop", json!({"numberOfInstances": 10}), "numberOfInstances"),
        ("shop", json!({"numberOfInstance": 1}), "numberOfInstance"),
        ("1.shop", json!({}), "also a Service's"),
    ] {
        let refusal = cluster.try_apply::<Postgresql>(&manifest(name, spec)).await.unwrap_err();
        assert!(refusal.contains(cause), "{refusal}");
    }

    let typed =
        json!({"postgresql": {"version": 18}, "users": {"shop_app": null}, "streams": [{"database": "x"}]});
    cluster.try_apply::<Postgresql>(&manifest("shop", typed)).await.unwrap();
    cluster
        .until::<Postgresql>("shop", |it| json!(it.status).to_string().contains("not acted on: streams"))
        .await;
    assert_eq!(cluster.exists::<Secret>(secret_of("shop", "shop_app")).await.labels()["team"], "sales");
    // If a release changes this, upgrading the operator restarts every instance.
    let set = names::digest(r#"{"image":"postgres:18-trixie","team":"sales"}"#);
    assert_eq!(cluster.exists::<Pod>("shop-0").await.annotations()["windvane.dev/settings"], set);

    cluster.delete::<Secret>(secret_of("shop", "shop_app")).await;
    assert!(
        cluster.condition::<Postgresql>("shop", "Reconciling", "CredentialsLost").await.contains("shop_app")
    );
}

#[tokio::test]
async fn the_manifests_wishes_reach_the_pod_and_the_services() {
    let cluster = TestCluster::new().await;
    let _operator = cluster.run(postgres_operator::operator).flags(["--agent-image", AGENTS[0]]).await;
    let term = json!({"matchExpressions": [{"key": "disk", "operator": "Exists"}]});
    let spec = json!({
        "nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}},
        "tolerations": [{"key": "postgres", "operator": "Exists"}], "schedulerName": "mine", "spiloFSGroup": 103,
        "resources": {"requests": {"cpu": "500m", "memory": "0"}, "limits": {"cpu": "250m"}},
        "env": [{"name": "PGDATA", "value": "/elsewhere"}, {"name": "MINE", "value": "1"}],
        "volume": {"size": "1Gi", "subPath": "$(POD_NAME)", "isSubPathExpr": true},
        "additionalVolumes": [{"name": "roomy", "mountPath": "/tmp", "volumeSource": {"emptyDir": {}}}],
        "tls": {"secretName": "mine", "caSecretName": "clients", "caFile": "ca.crt"},
        "enableReplicaLoadBalancer": true, "allowedSourceRanges": ["10.0.0.0/8"],
        "serviceAnnotations": {"a": "both"}, "replicaServiceAnnotations": {"a": "own"},
    });
    cluster.try_apply::<Postgresql>(&manifest("shop", spec.clone())).await.unwrap();
    let pod = json!(cluster.exists::<Pod>("shop-0").await.spec);
    assert_eq!(
        [&pod["affinity"]["nodeAffinity"], &pod["tolerations"][0]],
        [&spec["nodeAffinity"], &spec["tolerations"][0]]
    );
    assert_eq!(json!([pod["schedulerName"], pod["securityContext"]["fsGroup"]]), json!(["mine", 103]));
    let main = &pod["containers"][0];
    assert_eq!(
        main["resources"],
        json!({"requests": {"cpu": "500m", "memory": "100Mi"}, "limits": {"cpu": "500m"}})
    );
    let has = |text: &str| main.to_string().contains(text);
    assert!(
        has(r#""subPathExpr":"$(POD_NAME)""#)
            && has("--authority=/tlsca/ca.crt")
            && has("MINE")
            && !has("/elsewhere")
    );
    for (name, wanted) in [
        ("shop", json!(["both", "ClusterIP", null])),
        ("shop-repl", json!(["own", "LoadBalancer", ["10.0.0.0/8"]])),
    ] {
        let Service { metadata, spec, .. } = cluster.exists(name).await;
        let spec = spec.unwrap();
        assert_eq!(
            json!([metadata.annotations.unwrap()["a"], spec.type_, spec.load_balancer_source_ranges]),
            wanted
        );
    }
}

#[tokio::test]
async fn beside_zalandos_crd_it_serves_only_what_names_it_and_takes_nothing_over() {
    let lab = Lab::start(LabOptions::new(Programs::obtain(Toolset::Kubernetes).unwrap())).unwrap();
    let cluster = TestCluster::on(&lab).await;
    let mut theirs = json!(Postgresql::crd());
    let status = json!({"type": "object", "additionalProperties": {"type": "string"}});
    theirs["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["status"] = status;
    theirs["spec"]["versions"][0]["subresources"] = json!({"status": {}});
    let theirs = cluster.apply(serde_json::from_value::<windvane::k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition>(theirs).unwrap()).await;
    let operator = cluster.run(postgres_operator::operator).flags(["--agent-image", AGENTS[0]]).await;

    cluster.apply(build::volume_claim("pgdata-moved-0", "1Gi")).await;
    for (name, controller) in [
        ("plain", None),
        ("second", Some("second-operator")),
        ("moved", Some(CONTROLLER)),
        ("ours", Some(CONTROLLER)),
    ] {
        let mut manifest = manifest(name, json!({}));
        manifest["metadata"]["annotations"] =
            controller.map_or(json!({}), |it| json!({CONTROLLER_ANNOTATION: it}));
        cluster.try_apply::<Postgresql>(&manifest).await.unwrap();
        operator.has_passed::<Postgresql>(name, 1).await;
    }
    cluster
        .until::<Postgresql>("ours", |it| it.status.as_ref().and_then(|it| it.phase) == Some(Phase::Creating))
        .await;
    let refusal = cluster.exists::<ConfigMap>("moved.status.postgres.windvane.dev").await.data.unwrap();
    assert!(refusal["Ready"].contains("pgdata-moved-0 is somebody else's"), "{refusal:?}");
    assert_eq!(Vec::from_iter(cluster.list::<Pod>().await.iter().map(Pod::name_any)), ["ours-0"]);
    for name in ["plain", "second"] {
        assert_eq!(cluster.exists::<Postgresql>(name).await.status, None);
    }
    let now = cluster.exists(theirs.name_any()).await;
    assert_eq!([&theirs, &now].map(|crd| crd.metadata.generation), [Some(1); 2]);
}

/// What `kubectl apply` would print besides the result.
async fn warnings_for(cluster: &TestCluster, manifest: &serde_json::Value) -> String {
    let path = format!("/apis/acid.zalan.do/v1/namespaces/{}/postgresqls?dryRun=All", cluster.namespace());
    let request = windvane::http::Request::post(path).header("content-type", "application/json");
    let request = request.body(manifest.to_string().into_bytes().into()).unwrap();
    let answer = cluster.client().send(request).await.unwrap();
    assert!(answer.status().is_success(), "{}", answer.status());
    answer.headers().get_all("warning").iter().map(|warning| warning.to_str().unwrap()).collect()
}

#[tokio::test]
async fn a_request_for_backups_that_are_not_taken_shows_at_apply_and_in_the_status() {
    let cluster = TestCluster::new().await;
    let _operator = cluster.run(postgres_operator::operator).flags(["--agent-image", AGENTS[0]]).await;
    cluster.apply(build::config_map("spilo", [("WALG_S3_PREFIX", "s3://vault")])).await;
    let variables = json!([{"name": "MINE", "value": "1"}, {"name": "WAL_S3_BUCKET", "value": "vault"}]);
    let requests = [
        ("by-variable", json!({"env": variables}), "WAL_S3_BUCKET"),
        ("by-field", json!({"enableLogicalBackup": true}), "enableLogicalBackup"),
        (
            "by-parameter",
            json!({"postgresql": {"version": "18", "parameters": {"archive_command": "cp"}}}),
            "archive_command",
        ),
        (
            "by-capitals",
            json!({"postgresql": {"version": "18", "parameters": {"Archive_Library": "basic_archive"}}}),
            "Archive_Library",
        ),
        ("by-config-map", json!({"envFrom": [{"configMapRef": {"name": "spilo"}}]}), "WALG_S3_PREFIX"),
    ];
    for (name, spec, named) in requests {
        let manifest = manifest(name, spec);
        // Admission cannot read a ConfigMap.
        if name != "by-config-map" {
            let is_warned = async || {
                let warning = warnings_for(&cluster, &manifest).await;
                warning.contains(named) && warning.contains("PostgresArchive")
            };
            cluster.eventually("a warning", is_warned).await;
        }
        cluster.try_apply::<Postgresql>(&manifest).await.unwrap();
        let message = cluster.condition::<Postgresql>(name, "Reconciling", "BackupsNotServed").await;
        assert!(message.contains(named) && message.contains("PostgresArchive"), "{message}");
        cluster.exists::<Pod>(format!("{name}-0")).await;
    }
    let switched_off =
        json!({"enableLogicalBackup": false, "env": [{"name": "USE_WALG_BACKUP", "value": "false"}]});
    assert_eq!(warnings_for(&cluster, &manifest("plain", switched_off)).await, "");
}

#[tokio::test]
async fn writes_that_the_api_server_refuses_do_not_delay_the_next_reconcile() {
    let (cluster, clock) = (TestCluster::new().await, Clock::default());
    let operator =
        cluster.run(postgres_operator::operator).flags(["--agent-image", AGENTS[0]]).clock(&clock).await;
    let manifest = manifest("shop", json!({}));
    let period = Duration::from_secs(5);
    outage::assert_failures_do_not_slow_it_down::<Postgresql>(&cluster, &operator, &clock, &manifest, period)
        .await;
}
