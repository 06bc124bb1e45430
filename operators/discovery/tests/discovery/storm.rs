use windvane::{k8s_openapi::api::apps::v1::ReplicaSet, kube::Api, prelude::*};
use windvane_test::{Storm, storm::Settled};

/// Each pod template that the Deployment has had leaves a ReplicaSet, and has replaced the pods.
async fn pods_are_replaced_only_by_the_steps(at: Settled) -> Result<()> {
    let replica_sets = Api::<ReplicaSet>::namespaced(at.client, &at.namespace);
    let found = replica_sets.list(&Default::default()).await?.items.len();
    // The first is from before the Binding, and the deletion in step 4 goes back to it.
    let wanted = [2, 3, 4, 4, 5][at.step - 1];
    if found > wanted {
        return Err(Error::failed(format_args!(
            "the Deployment has had {found} pod templates, and not {wanted}"
        )));
    }
    Ok(())
}

#[tokio::test]
async fn a_binding_survives_a_restore_and_every_way_of_deleting() {
    Storm::new(discovery_operator::controller)
        .check("no needless rollout", pods_are_replaced_only_by_the_steps)
        .only("restore,orphan,foreground")
        .passes()
        .await;
}
