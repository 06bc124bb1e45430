use hosted_cluster_api::HostedCluster;
use windvane::{
    Credentials,
    kube::{Api, Client, Config, config::Kubeconfig},
    prelude::*,
};
use windvane_test::{Storm, storm::Settled};

use crate::rig::lab;

/// Stores a Secret once the cluster is first there, and wants it back after every later step.
async fn keeps_its_objects(at: Settled) -> Result<()> {
    let cluster = Api::<HostedCluster>::all(at.client.clone()).get_opt("team-a").await?;
    if !cluster.is_some_and(|cluster| cluster.is_ready() && !cluster.spec.hibernate) {
        return Ok(());
    }
    let secret =
        Api::<Secret>::namespaced(at.client.clone(), "hosted-team-a").get("team-a-kubeconfig").await?;
    let config = Kubeconfig::from_yaml(Credentials::from(secret).text("value")?)?;
    let client = Client::try_from(Config::from_custom_kubeconfig(config, &Default::default()).await?)?;
    let secrets = Api::<Secret>::namespaced(client, "default");
    let marks = Api::<ConfigMap>::namespaced(at.client.clone(), &at.namespace);
    if marks.get_opt("written").await?.is_none() {
        secrets.create(&Default::default(), &build::secret("kept", [("run", &*at.namespace)])).await?;
        marks.create(&Default::default(), &build::config_map("written", [("kept", "")])).await?;
    }
    let found = Credentials::from(secrets.get("kept").await?).text("run")?.to_owned();
    if found == at.namespace { Ok(()) } else { Err(Error::failed(found)) }
}

#[tokio::test]
#[ignore = "the long run"]
async fn it_weathers_a_storm_and_keeps_its_objects() {
    let Some((lab, _etcd)) = lab().await else { return };
    Storm::new(hosted_cluster_operator::operator)
        .on(&lab)
        .check("its objects", keeps_its_objects)
        .sample(4)
        .passes()
        .await;
}

#[tokio::test]
#[ignore = "the long run"]
async fn it_keeps_its_objects_through_a_restore_and_each_way_of_deleting() {
    let Some((lab, _etcd)) = lab().await else { return };
    Storm::new(hosted_cluster_operator::operator)
        .on(&lab)
        .check("its objects", keeps_its_objects)
        .only("restore,orphan,foreground")
        .passes()
        .await;
}
