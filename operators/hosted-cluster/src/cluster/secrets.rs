//! Each program's certificates and files. None gets a key that it does not need.

use hosted_cluster_api::Machine;
use windvane::{
    Credentials,
    prelude::*,
    serde_json::{Value, json},
};
use windvane_stateful::{
    certificates::{Authority, Identity, Subject},
    pods,
};

use super::{
    Cx,
    objects::{API_PORT, API_SERVER, CONTROLLER_MANAGER, KONNECTIVITY, Objects, SCHEDULER, SOCKET},
    observe::Address,
};
use crate::{
    keys::{ACCOUNTS, AUTHORITY, ENCRYPTION, FRONT_PROXY},
    machine, tenant,
};

pub const FRONT_PROXY_USER: &str = "front-proxy-client";
pub const KUBELET_USER: &str = "kube-apiserver-kubelet-client";
pub const KONNECTIVITY_USER: &str = "system:konnectivity-server";
const ADMINS: Option<&str> = Some("system:masters");

/// A digest of what each Deployment's pods read once, at their start.
pub struct Digests {
    pub api_server: String,
    pub controller_manager: String,
    pub scheduler: String,
}

pub struct Issuer<'a> {
    pub cx: &'a Cx,
    pub objects: &'a Objects<'a>,
    pub keys: &'a Credentials,
    pub address: &'a Address,
    pub machines: &'a [Machine],
    /// Whether the admin's kubeconfig is withheld, because the cluster has another's credentials in it.
    pub is_isolated: bool,
}

type Entries = Vec<(String, String)>;

impl Issuer<'_> {
    pub async fn provide(&self) -> Result<Digests> {
        let inner = format!("https://{}:{API_PORT}", self.address.inner);
        let client = |name, group| Subject { name, group, hosts: &[] };
        let (api_server, konnectivity, controller_manager, scheduler, ..) = tokio::try_join!(
            self.api_server(),
            async {
                let mut entries = self
                    .login(
                        KONNECTIVITY,
                        client(KONNECTIVITY_USER, None),
                        &format!("https://localhost:{API_PORT}"),
                    )
                    .await?;
                entries.extend(
                    self.identity(KONNECTIVITY, "serving-", AUTHORITY, self.server(&self.hosts()?))
                        .await?
                        .entries("serving-"),
                );
                self.apply(KONNECTIVITY, entries).await
            },
            async {
                let mut entries = self
                    .login(CONTROLLER_MANAGER, client("system:kube-controller-manager", None), &inner)
                    .await?;
                entries.extend([self.key(AUTHORITY.keys[1])?, self.key(ACCOUNTS)?]);
                self.apply(CONTROLLER_MANAGER, entries).await
            },
            async {
                self.apply(
                    SCHEDULER,
                    self.login(SCHEDULER, client("system:kube-scheduler", None), &inner).await?,
                )
                .await
            },
            async {
                self.apply(
                    tenant::SECRET,
                    self.login(tenant::SECRET, client("windvane", ADMINS), &inner).await?,
                )
                .await
            },
            async {
                let Some(outer) = self.address.outer.as_ref().filter(|_| !self.is_isolated) else {
                    return Ok(String::new());
                };
                let name = &self.objects.kubeconfig();
                self.apply(name, self.login(name, client("kubernetes-admin", ADMINS), &outer.url()).await?)
                    .await
            },
        )?;
        Ok(Digests { api_server: api_server + &konnectivity, controller_manager, scheduler })
    }

    async fn api_server(&self) -> Result<String> {
        let (mut entries, hosts) = (vec![self.key(ACCOUNTS)?], self.hosts()?);
        entries
            .push(("sa.pub".into(), rcgen::KeyPair::from_pem(self.keys.text(ACCOUNTS)?)?.public_key_pem()));
        for (prefix, authority, subject) in [
            ("", AUTHORITY, self.server(&hosts)),
            ("kubelet-", AUTHORITY, Subject { name: KUBELET_USER, group: None, hosts: &[] }),
            ("front-proxy-", FRONT_PROXY, Subject { name: FRONT_PROXY_USER, group: None, hosts: &[] }),
        ] {
            entries.extend(self.identity(API_SERVER, prefix, authority, subject).await?.entries(prefix));
        }
        let providers =
            json!([{"secretbox": {"keys": [{"name": "1", "secret": self.keys.text(ENCRYPTION)?}]}}]);
        let encryption = json!({
            "apiVersion": "apiserver.config.k8s.io/v1", "kind": "EncryptionConfiguration",
            "resources": [{"resources": ["secrets"], "providers": providers}],
        });
        // `controlplane` is the way to a webhook that is given by its URL, and `cluster` to all else of a tenant's.
        let tunnel = json!({"proxyProtocol": "GRPC", "transport": {"uds": {"udsName": SOCKET}}});
        let egress = json!({
            "apiVersion": "apiserver.k8s.io/v1beta1", "kind": "EgressSelectorConfiguration",
            "egressSelections": (["cluster", "controlplane"].map(|name| json!({"name": name, "connection": tunnel}))),
        });
        let file = |(name, value): (&str, Value)| (name.to_owned(), value.to_string());
        entries.extend([("encryption.json", encryption), ("egress.json", egress)].map(file));
        self.apply(API_SERVER, entries).await
    }

    fn server<'a>(&self, hosts: &'a [String]) -> Subject<'a> {
        Subject { name: "server", group: None, hosts }
    }

    fn hosts(&self) -> Result<Vec<String>> {
        let (objects, inside) =
            (self.objects, ["localhost", "kubernetes", "kubernetes.default", "kubernetes.default.svc"]);
        let mut hosts = Vec::from(inside.map(String::from));
        hosts
            .extend(["kubernetes.default.svc.cluster.local".into(), objects.service_address(1)?.to_string()]);
        hosts.extend([self.address.inner.to_string(), format!("{API_SERVER}.{}.svc", objects.namespace)]);
        hosts.extend(self.address.outer.iter().map(|outer| outer.host.clone()));
        hosts.extend(objects.cluster.spec.expose.other_names.iter().flatten().cloned());
        // Until they are replaced, machines go on using the address that they were given.
        let given = self.machines.iter().filter_map(|machine| machine::state(machine).endpoint);
        hosts.extend(
            given.filter_map(|url| Some(url.strip_prefix("https://")?.rsplit_once(':')?.0.to_owned())),
        );
        hosts.sort();
        hosts.dedup();
        Ok(hosts)
    }

    async fn login(&self, secret: &str, subject: Subject<'_>, server: &str) -> Result<Entries> {
        let identity = self.identity(secret, "", AUTHORITY, subject).await?;
        let config = tenant::kubeconfig(
            &self.objects.cluster.name_any(),
            server,
            &identity.authority,
            tenant::user(&identity),
        );
        Ok(identity.entries("").chain([(tenant::KUBECONFIG.into(), config)]).collect())
    }

    async fn identity(
        &self,
        secret: &str,
        prefix: &str,
        authority: Authority,
        subject: Subject<'_>,
    ) -> Result<Identity> {
        authority.keep(self.cx, self.keys, (&*self.objects.namespace, secret), prefix, &subject).await
    }

    fn key(&self, name: &str) -> Result<(String, String)> {
        Ok((name.into(), self.keys.text(name)?.into()))
    }

    async fn apply(&self, name: &str, entries: Entries) -> Result<String> {
        let digest = pods::digest(json!(entries));
        self.cx
            .apply(Secret { metadata: self.objects.metadata(name), ..build::secret(name, entries) })
            .await
            .and(Ok(digest))
    }
}
