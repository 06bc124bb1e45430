//! Checks of what every database deletes: under each propagation policy, and when its cache is out of date.

use std::collections::BTreeSet;

use windvane::{Object, kube::api::PropagationPolicy, prelude::*, serde_json::Value};
use windvane_test::{Link, RunningOperator, TestCluster, json};

use crate::{restore::reconcile_now, uids};

/// Deletes the object with `--cascade=orphan` and applies `manifest` again. Asserts that the new object adopts the pods,
/// and that no pod or PVC is replaced.
pub async fn orphan_and_apply<K: Object>(cluster: &TestCluster, manifest: &Value) {
    let name = manifest["metadata"]["name"].as_str().unwrap();
    let before = (uids::<Pod>(cluster).await, uids::<PersistentVolumeClaim>(cluster).await);
    assert!(!before.0.is_empty());
    cluster.delete_with::<K>(name, PropagationPolicy::Orphan).await;
    cluster.gone::<K>(name).await;
    let uid = cluster.try_apply::<K>(manifest).await.unwrap().uid().unwrap();
    for pod in before.0.keys() {
        cluster.until::<Pod>(pod, |pod| pod.owner_references().iter().any(|owner| owner.uid == uid)).await;
    }
    assert_eq!((uids::<Pod>(cluster).await, uids::<PersistentVolumeClaim>(cluster).await), before);
}

/// Asserts that each policy deletes what it should, also after the children have been orphaned and adopted.
/// `retaining` is a manifest that keeps its data when it is deleted, and `deleting` is the same one that does not.
pub async fn assert_policies_agree<K: Object>(
    cluster: &TestCluster,
    operator: &mut RunningOperator,
    retaining: &Value,
    deleting: &Value,
) {
    let name = retaining["metadata"]["name"].as_str().unwrap();
    for (manifest, is_retained) in [(retaining, true), (deleting, false)] {
        for policy in [PropagationPolicy::Background, PropagationPolicy::Foreground] {
            cluster.try_apply::<K>(manifest).await.unwrap();
            reconcile_now::<K>(operator, name).await;
            orphan_and_apply::<K>(cluster, manifest).await;
            reconcile_now::<K>(operator, name).await;
            let mut expected = children(cluster).await;
            expected.retain(|(_, has_retained_mark)| *has_retained_mark);
            let has = |kind: &str| expected.iter().any(|(child, _)| child.starts_with(kind));
            assert_eq!(
                [has("PersistentVolumeClaim/"), has("Secret/"), has("Pod/")],
                [is_retained, is_retained, false]
            );

            cluster.delete_with::<K>(name, policy.clone()).await;
            cluster.gone::<K>(name).await;
            let what = format!("only {expected:?} to be left after a deletion with {policy:?}");
            cluster.eventually(&what, async || children(cluster).await == expected).await;
        }
    }
}

/// Asserts that a PVC is kept if it is bound just after the operator has decided to delete it as unbound and too large,
/// and that it is deleted if it stays unbound. `manifest` gives the object `name`, with one member and a volume of that size.
pub async fn assert_rereads_a_pvc_before_deleting_it<K: Object>(
    cluster: &TestCluster,
    operator: &mut RunningOperator,
    name: &'static str,
    manifest: impl Fn(&str) -> Value,
) {
    cluster.try_apply::<K>(&manifest("3Gi")).await.unwrap();
    reconcile_now::<K>(operator, name).await;
    let pvc = cluster.list::<PersistentVolumeClaim>().await.remove(0).name_any();
    cluster.try_apply::<K>(&manifest("2Gi")).await.unwrap();
    let is_replaced =
        |pvc: &PersistentVolumeClaim| json!(pvc.spec)["resources"]["requests"]["storage"] == "2Gi";
    cluster.until(&pvc, is_replaced).await;
    reconcile_now::<K>(operator, name).await;

    operator.kill();
    cluster.try_apply::<K>(&manifest("1Gi")).await.unwrap();
    let before = uids::<PersistentVolumeClaim>(cluster).await;
    // This holds back the read of the parent, with which every check before a delete begins.
    let link = Link::default();
    link.lag_lists(name);
    operator.restart_on(link.clone());
    let is_held = async || link.requests().iter().any(|request| request.path.ends_with(name));
    cluster.eventually("the operator to read the parent again", is_held).await;
    cluster
        .patch::<PersistentVolumeClaim>(&pvc, json!({"spec": {"volumeName": cluster.unique("volume")}}))
        .await;
    link.heal();
    operator.has_passed::<K>(name, 1).await;
    assert_eq!(uids::<PersistentVolumeClaim>(cluster).await, before, "a bound PVC was deleted");
}

/// Each child as `Kind/name`, with whether it is retained.
async fn children(cluster: &TestCluster) -> BTreeSet<(String, bool)> {
    async fn of<K: Object>(cluster: &TestCluster) -> Vec<(String, bool)> {
        let all = cluster.list::<K>().await.into_iter();
        all.filter(|object| object.labels().contains_key("windvane.dev/operator"))
            .map(|child| {
                let is_retained = child.annotations().contains_key("windvane.dev/retained");
                (format!("{}/{}", K::kind(&()), child.name_any()), is_retained)
            })
            .collect()
    }

    let kinds = [
        of::<Pod>(cluster).await,
        of::<PersistentVolumeClaim>(cluster).await,
        of::<Secret>(cluster).await,
        of::<ConfigMap>(cluster).await,
        of::<Service>(cluster).await,
        of::<PodDisruptionBudget>(cluster).await,
    ];
    kinds.into_iter().flatten().collect()
}
