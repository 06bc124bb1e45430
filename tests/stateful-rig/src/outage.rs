//! Checks of what every database operator does while the API server refuses its writes. They need no nodes.

use windvane::{
    Object,
    k8s_openapi::api::admissionregistration::v1::{
        ValidatingAdmissionPolicy, ValidatingAdmissionPolicyBinding,
    },
    prelude::*,
    serde_json::Value,
};
use windvane_test::{Clock, Ending, RunningOperator, TestCluster, json};

/// After this many failures in a row, the SDK's backoff has reached its maximum of two minutes.
const FAILURES: usize = 12;

/// Asserts that a cluster with pods is reconciled every `period`, however often its reconciles have failed.
///
/// The operator must run on `clock`.
pub async fn assert_failures_do_not_slow_it_down<K: Object>(
    cluster: &TestCluster,
    operator: &RunningOperator,
    clock: &Clock,
    manifest: &Value,
    period: Duration,
) {
    let name = cluster.try_apply::<K>(manifest).await.unwrap().name_any();
    let has_pods = async || {
        clock.advance(period);
        !cluster.list::<Pod>().await.is_empty()
    };
    cluster.eventually("the first pod", has_pods).await;

    refuse_status_of_operator::<K>(cluster).await;
    let has_failed = || {
        let last = operator.passes::<K>(&*name).pop();
        matches!(last, Some(Ending::Failed { message, .. }) if message.contains("cannot save the status"))
    };
    let fails = async || {
        cluster.patch_status::<K>(&*name, json!({"conditions": null})).await;
        clock.advance(period);
        has_failed()
    };
    cluster.eventually("the policy to take effect", fails).await;

    for _ in 0..FAILURES {
        let reconciles = operator.passes::<K>(&*name).len();
        clock.advance(period);
        operator.has_passed::<K>(&*name, reconciles + 1).await;
    }
    assert!(has_failed());
}

async fn refuse_status_of_operator<K: Object>(cluster: &TestCluster) {
    let namespace = cluster.namespace();
    let rule = json!({
        "apiGroups": [K::group(&())], "apiVersions": ["*"], "operations": ["UPDATE"],
        "resources": [format!("{}/status", K::plural(&()))],
    });
    let policy = json!({"metadata": {"name": namespace}, "spec": {
        "matchConstraints": {"resourceRules": [rule]},
        "validations": [{"expression": "!request.userInfo.username.startsWith('system:serviceaccount:')"}],
    }});
    cluster.try_apply::<ValidatingAdmissionPolicy>(&policy).await.unwrap();
    let binding = json!({"metadata": {"name": namespace}, "spec": {
        "policyName": namespace, "validationActions": ["Deny"],
        "matchResources": {"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": namespace}}},
    }});
    cluster.try_apply::<ValidatingAdmissionPolicyBinding>(&binding).await.unwrap();
}
