//! Objects of every kind, as releases have stored them, are taken by today's CRDs and read by today's types.

#![allow(clippy::unwrap_used, reason = "clippy's exemption for tests does not reach their helpers")]

use std::collections::BTreeSet;

use serde_json::{Value, json};
use stateful_rig::stored;
use windvane::{Install, Managed, prelude::*};
use windvane_test::TestCluster;

/// Returns the name of the CRD.
async fn opens<K: Managed>(cluster: &TestCluster) -> String {
    let crd =
        Operator::new("promises").resource::<K>().manifests(&Install::default()).unwrap().crds.remove(0);
    cluster.install_crd(crd.clone()).await;
    let files = stored::releases().into_iter().map(|folder| folder.join(format!("{}.json", crd.name_any())));
    let samples = Vec::from_iter(files.filter(|file| file.exists()).map(stored::read));
    assert!(!samples.is_empty(), "no release has a sample of {}", crd.name_any());
    for (at, sample) in samples.iter().enumerate() {
        let (name, contents) =
            (format!("old-{at}"), json!({"spec": sample["spec"], "status": sample["status"]}));
        stored::decode_whole::<K>(sample);
        let object =
            json!({"apiVersion": sample["apiVersion"], "metadata": {"name": name}, "spec": sample["spec"]});
        cluster.try_apply::<K>(&object).await.unwrap();
        let taken = cluster.patch_status::<K>(&name, sample["status"].clone()).await;
        stored::assert_within(&contents, &json!(taken), &crd.name_any());
    }
    crd.name_any()
}

#[tokio::test]
async fn a_stored_object_of_every_kind_opens_whole() {
    let cluster = &TestCluster::new().await;
    let opened = BTreeSet::from([
        opens::<copies_api::DataContainer>(cluster).await,
        opens::<copies_api::DataImage>(cluster).await,
        opens::<copies_api::DataPool>(cluster).await,
        opens::<copies_api::DataReset>(cluster).await,
        opens::<copies_api::DataRevision>(cluster).await,
        opens::<custom_config_map::MyCustomConfigMap>(cluster).await,
        opens::<discovery_operator::api::Binding>(cluster).await,
        opens::<etcd_api::EtcdBackup>(cluster).await,
        opens::<etcd_api::EtcdBackupSchedule>(cluster).await,
        opens::<etcd_api::EtcdCluster>(cluster).await,
        opens::<hosted_cluster_api::HostedCluster>(cluster).await,
        opens::<hosted_cluster_api::HostedClusterBackup>(cluster).await,
        opens::<hosted_cluster_api::Machine>(cluster).await,
        opens::<hosted_cluster_api::MachineDeployment>(cluster).await,
        opens::<hosted_cluster_api::SshHost>(cluster).await,
        opens::<postgres_api::PostgresArchive>(cluster).await,
        opens::<postgres_api::Postgresql>(cluster).await,
        opens::<postgres_writer::PostgresWriter>(cluster).await,
        opens::<valkey_operator::api::ValkeyCluster>(cluster).await,
    ]);
    let records = std::fs::read_dir("crds").unwrap().map(|file| stored::read(file.unwrap().path()));
    let paths =
        records.filter_map(|record| Value::as_object(&record).cloned()).flatten().map(|(path, _)| path);
    assert_eq!(opened, paths.map(|path| path.split('/').next().unwrap().to_owned()).collect());
}
