//! Removing the original cluster's credentials from a cluster that was restored under another name.
//!
//! New CAs and a new service account key make the original's certificates and signed tokens useless here. But the
//! restored etcd has more: bootstrap tokens, which open both clusters, and service account tokens, which open
//! the original for whoever can read them here. Until those are gone, the API server runs with
//! [`ISOLATION_FLAGS`], no controller runs, and only the operator has a certificate.

use std::fmt::Debug;

use serde::de::DeserializeOwned;
use windvane::{
    k8s_openapi::api::certificates::v1::CertificateSigningRequest,
    kube::{
        self, Api, Client,
        api::{ListParams, Patch, VersionMatch},
        core::ObjectMeta,
    },
    prelude::*,
    serde_json::json,
};

use crate::{machine::absent_is_fine, tenant::PAGE};

/// These take the place of `--enable-bootstrap-token-auth`.
pub const ISOLATION_FLAGS: [&str; 3] = [
    // The tenant's webhooks have no node to run on, and no policy or quota may keep a token from being removed.
    "--disable-admission-plugins=MutatingAdmissionWebhook,ValidatingAdmissionWebhook,MutatingAdmissionPolicy,\
     ValidatingAdmissionPolicy,ResourceQuota,NamespaceLifecycle",
    // See `wait_for_compaction`.
    "--etcd-compaction-interval=1s",
    "--watch-cache=false",
];
const LAST_APPLIED: &str = "kubectl.kubernetes.io/last-applied-configuration";
const COMPACTION_POLL: Duration = Duration::from_millis(250);

/// Whether a pod is an API server that was started with [`ISOLATION_FLAGS`].
pub fn is_isolated(pod: &Pod) -> bool {
    let containers = pod.spec.iter().flat_map(|spec| &spec.containers);
    containers.flat_map(|container| container.args.iter().flatten()).any(|flag| flag == ISOLATION_FLAGS[0])
}

/// Safe to interrupt and to repeat.
pub async fn revoke_credentials(client: Client) -> Result<()> {
    let secrets_in =
        |secret: &Secret| Api::<Secret>::namespaced(client.clone(), &secret.namespace().unwrap_or_default());
    let mut bootstrap_tokens = Pages::new(&client, "type=bootstrap.kubernetes.io/token");
    while let Some(page) = bootstrap_tokens.next::<Secret>().await? {
        for secret in page {
            remove(&secrets_in(&secret), &secret.name_any()).await?;
        }
    }
    let mut account_tokens = Pages::new(&client, "type=kubernetes.io/service-account-token");
    while let Some(page) = account_tokens.next::<Secret>().await? {
        for secret in page {
            clear_token(&secrets_in(&secret), secret).await?;
        }
    }
    // This cluster's CA would sign a request that was approved in the original, for a key that is held there.
    let mut requests = Pages::new(&client, "");
    while let Some(page) = requests.next::<CertificateSigningRequest>().await? {
        for request in page {
            remove(&Api::<CertificateSigningRequest>::all(client.clone()), &request.name_any()).await?;
        }
    }
    // Aggregated API servers trust every CA in this ConfigMap. The API server adds its own CAs to those that are
    // there, and creates the ConfigMap again if it is missing.
    let config_maps = Api::<ConfigMap>::namespaced(client, "kube-system");
    remove(&config_maps, "extension-apiserver-authentication").await?;
    wait_for_compaction(&config_maps).await
}

/// Lists a kind in all namespaces, a few objects at a time.
struct Pages {
    client: Client,
    next: Option<ListParams>,
}

impl Pages {
    fn new(client: &Client, field_selector: &str) -> Self {
        Self { client: client.clone(), next: Some(ListParams::default().fields(field_selector).limit(PAGE)) }
    }

    async fn next<K>(&mut self) -> Result<Option<Vec<K>>>
    where
        K: kube::Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned,
    {
        let Some(params) = self.next.take() else { return Ok(None) };
        let listed = Api::<K>::all(self.client.clone()).list(&params).await?;
        let token = listed.metadata.continue_.filter(|token| !token.is_empty());
        self.next = token.map(|token| params.continue_token(&token));
        Ok(Some(listed.items))
    }
}

/// Deletes an object at once, whatever finalizers it has.
async fn remove<K: Clone + Debug + DeserializeOwned>(api: &Api<K>, name: &str) -> Result<()> {
    let no_finalizers = Patch::Merge(json!({"metadata": {"finalizers": null}}));
    absent_is_fine(api.patch(name, &Default::default(), &no_finalizers).await)?;
    absent_is_fine(api.delete(name, &Default::default()).await)
}

/// Empties a service account's Secret. The controller-manager then fills it with a token of this cluster.
async fn clear_token(secrets: &Api<Secret>, mut secret: Secret) -> Result<()> {
    let name = secret.name_any();
    if secret.data.as_mut().and_then(|data| data.remove("token")).is_none() {
        return Ok(());
    }
    if secret.immutable != Some(true) {
        let patch = json!({"metadata": {"annotations": {LAST_APPLIED: null}}, "data": {"token": null}});
        return absent_is_fine(secrets.patch(&name, &Default::default(), &Patch::Merge(patch)).await);
    }
    remove(secrets, &name).await?;
    if !secret.is_deleted() {
        secret.annotations_mut().remove(LAST_APPLIED);
        let metadata =
            ObjectMeta { uid: None, resource_version: None, managed_fields: None, ..secret.metadata };
        secrets.create(&Default::default(), &Secret { metadata, immutable: None, ..secret }).await?;
    }
    Ok(())
}

/// Waits until etcd has dropped its history. Until then, a list at an earlier `resourceVersion` has the tokens.
async fn wait_for_compaction(config_maps: &Api<ConfigMap>) -> Result<()> {
    let params = ListParams::default().limit(1);
    let now = config_maps.list_metadata(&params).await?.metadata.resource_version.unwrap_or_default();
    let params = params.at(&now).matching(VersionMatch::Exact);
    loop {
        match config_maps.list_metadata(&params).await {
            Ok(_) => tokio::time::sleep(COMPACTION_POLL).await,
            Err(kube::Error::Api(refusal)) if refusal.code == 410 => return Ok(()),
            Err(error) => return Err(error.into()),
        }
    }
}
