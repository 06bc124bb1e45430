use windvane_test::{TestCluster, json};

use super::*;

const SAMPLE: &str = include_str!("../samples/custom-config-map.yaml");

async fn has_data(cluster: &TestCluster, data: &[(&str, &str)]) {
    let wanted = build::config_map("settings", data.iter().copied()).data.filter(|data| !data.is_empty());
    cluster.until::<ConfigMap>("settings", |map| map.data == wanted && map.binary_data.is_none()).await;
}

#[tokio::test]
async fn the_config_map_has_exactly_the_data_whatever_happens_to_it() {
    let cluster = TestCluster::new().await;
    let _operator = cluster.run(operator).await;
    cluster.apply_yaml::<MyCustomConfigMap>(SAMPLE).await;
    has_data(&cluster, &[("colour", "blue")]).await;

    let text = "a: \"b\"\r\n\t$(x) \u{85}\u{7f}\u{2028}\u{feff} 🦀";
    cluster
        .patch::<MyCustomConfigMap>("settings", json!({"spec": {"data": {"colour": null, "odd.txt": text}}}))
        .await;
    has_data(&cluster, &[("odd.txt", text)]).await;

    let vandalism = json!({"data": {"odd.txt": "changed", "stray": "1"}, "binaryData": {"blob": "AA=="}});
    cluster.patch::<ConfigMap>("settings", vandalism).await;
    has_data(&cluster, &[("odd.txt", text)]).await;
    cluster.delete::<ConfigMap>("settings").await;
    has_data(&cluster, &[("odd.txt", text)]).await;

    cluster.patch::<MyCustomConfigMap>("settings", json!({"spec": {"data": null}})).await;
    has_data(&cluster, &[]).await;
    cluster.delete::<MyCustomConfigMap>("settings").await;
    cluster.gone::<ConfigMap>("settings").await;
}

#[tokio::test]
async fn a_key_that_no_config_map_can_have_is_named_and_the_old_data_stays() {
    let cluster = TestCluster::new().await;
    let _operator = cluster.run(operator).await;
    cluster.apply_yaml::<MyCustomConfigMap>(SAMPLE).await;
    cluster.ready::<MyCustomConfigMap>("settings").await;
    cluster
        .patch::<MyCustomConfigMap>("settings", json!({"spec": {"data": {"colour": null, "a b": "c"}}}))
        .await;
    assert!(
        cluster.condition::<MyCustomConfigMap>("settings", "Stalled", "Rejected").await.contains("data[a b]")
    );
    has_data(&cluster, &[("colour", "blue")]).await;
}

#[tokio::test]
async fn it_weathers_a_storm() {
    windvane_test::Storm::new(operator).sample(10).passes().await;
}

#[tokio::test]
async fn it_survives_a_restore_and_every_way_of_deleting() {
    windvane_test::Storm::new(operator).only("restore,orphan,foreground").passes().await;
}
