use postgres_api::Postgresql;
use windvane::{kube::Api, prelude::*};
use windvane_test::{Storm, storm::Settled};

use crate::{
    client::{Door, query},
    rig::{AGENTS, lab},
};

/// Commits a row once the cluster is first there, and wants it back after every later step.
async fn keeps_its_data(at: Settled) -> Result<()> {
    let marks = Api::<ConfigMap>::namespaced(at.client.clone(), &at.namespace);
    let cluster = Api::<Postgresql>::namespaced(at.client.clone(), &at.namespace).get_opt("shop").await?;
    let Some(binding) = cluster.filter(Managed::is_ready).and_then(|it| it.status?.fields.binding) else {
        return Ok(());
    };
    let client = Door(Api::<Secret>::namespaced(at.client, &at.namespace).get(&binding.name).await?.into())
        .connect()
        .await?;
    if marks.get_opt("written").await?.is_none() {
        query(&client, &format!("create table if not exists kept as select '{}'", at.namespace)).await?;
        marks.create(&Default::default(), &build::config_map("written", [("row", "")])).await?;
    }
    let found = query(&client, "select * from kept").await?;
    if found == [at.namespace] { Ok(()) } else { Err(Error::failed(format_args!("{found:?}"))) }
}

#[tokio::test]
async fn it_weathers_a_storm_and_keeps_its_data() {
    let Some(lab) = lab().await else { return };
    let storm = Storm::new(postgres_operator::operator).flags(["--agent-image", AGENTS[0]]).on(&lab);
    storm.check("its data", keeps_its_data).sample(2).passes().await;
}

#[tokio::test]
#[ignore = "takes minutes"]
async fn it_keeps_its_data_through_the_faults_restore_orphan_and_foreground() {
    let Some(lab) = lab().await else { return };
    let storm = Storm::new(postgres_operator::operator).flags(["--agent-image", AGENTS[0]]).on(&lab);
    storm.check("its data", keeps_its_data).only("restore,orphan,foreground").passes().await;
}
