//! The manual's manifests are accepted by a real API server, and its field reference matches the CRDs.

#![allow(clippy::unwrap_used, reason = "clippy's exemption for tests does not reach their helpers")]

use std::{
    env, fs,
    path::{Path, PathBuf},
};

use serde_json::{Value, json};
use windvane::{
    Install,
    k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition,
    kube::{
        Api,
        api::{DynamicObject, GroupVersionKind, Patch, PatchParams},
        discovery::{self, Scope},
    },
    prelude::*,
};
use windvane_test::TestCluster;

const DOCS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs");

/// The CRDs of each operator that has any, by the name of the operator's page.
fn crds() -> [(&'static str, Vec<CustomResourceDefinition>); 8] {
    let operators = [
        ("copies", copies_operator::operator()),
        ("custom-config-map", custom_config_map::operator()),
        ("discovery", discovery_operator::operator()),
        ("etcd", etcd_operator::operator()),
        ("hosted-cluster", hosted_cluster_operator::operator()),
        ("postgres", postgres_operator::operator()),
        ("postgres-writer", postgres_writer::operator()),
        ("valkey", valkey_operator::operator()),
    ];
    operators.map(|(name, operator)| (name, operator.manifests(&Install::default()).unwrap().crds))
}

#[test]
fn the_field_reference_matches_the_crds() {
    for (operator, crds) in crds() {
        let page = promises::reference::page(operator, &Vec::from_iter(crds.iter().map(|crd| json!(crd))));
        let path = format!("{DOCS}/reference/{operator}.md");
        if env::var_os("WINDVANE_RECORD").is_some() {
            fs::write(&path, &page).unwrap();
        }
        assert!(
            fs::read_to_string(path).unwrap() == page,
            "docs/reference/{operator}.md is outdated: run `WINDVANE_RECORD=1 scripts/test field_reference`"
        );
    }
}

#[tokio::test]
async fn the_api_server_accepts_every_manifest_in_the_manual() {
    let cluster = TestCluster::new().await;
    for crd in crds().into_iter().flat_map(|(_, crds)| crds) {
        cluster.install_crd(crd).await;
    }
    let mut accepted = 0;
    let mut refusals = Vec::new();
    for page in pages() {
        for manifest in manifests_in(&page) {
            match dry_run(&cluster, manifest.clone()).await {
                Ok(()) => accepted += 1,
                Err(error) => refusals.push(format!("{}: {error}\n{manifest}", page.display())),
            }
        }
    }
    assert!(refusals.is_empty(), "{}", refusals.join("\n\n"));
    assert!(accepted >= crds().len(), "only {accepted} manifests were found in the manual");
}

fn pages() -> Vec<PathBuf> {
    let directories = [DOCS.to_owned(), format!("{DOCS}/operators")];
    let entries = directories.iter().flat_map(|directory| fs::read_dir(directory).unwrap());
    entries.map(|entry| entry.unwrap().path()).filter(|path| path.is_file()).collect()
}

/// A YAML block whose first line is a comment such as `# values.yaml` shows another file. It only has to be valid YAML.
fn manifests_in(page: &Path) -> Vec<Value> {
    let text = fs::read_to_string(page).unwrap();
    let mut manifests = Vec::new();
    for block in text.split("```yaml\n").skip(1) {
        let (yaml, _) = block.split_once("```").unwrap();
        let documents: Vec<Value> = serde_saphyr::from_multiple(yaml)
            .unwrap_or_else(|error| panic!("{} has invalid YAML: {error}", page.display()));
        let first_line = yaml.lines().next().unwrap().trim();
        if !(first_line.starts_with("# ") && first_line.ends_with(".yaml")) {
            manifests.extend(documents);
        }
    }
    manifests
}

/// Applies a manifest in the test's namespace, with unknown fields refused as `kubectl apply` refuses them.
async fn dry_run(cluster: &TestCluster, manifest: Value) -> Result<()> {
    let mut object: DynamicObject = serde_json::from_value(manifest)?;
    object.metadata.namespace = None;
    let types = object.types.as_ref().ok_or_else(|| Error::failed("it lacks `apiVersion` or `kind`"))?;
    let (resource, capabilities) =
        discovery::pinned_kind(&cluster.client(), &GroupVersionKind::try_from(types)?).await?;
    let api: Api<DynamicObject> = match capabilities.scope {
        Scope::Namespaced => Api::namespaced_with(cluster.client(), cluster.namespace(), &resource),
        Scope::Cluster => Api::all_with(cluster.client(), &resource),
    };
    let options = PatchParams::apply("manual").dry_run().validation_strict();
    api.patch(&object.name_any(), &options, &Patch::Apply(&object)).await?;
    Ok(())
}
