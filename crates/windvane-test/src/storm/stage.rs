//! What all the runs of a campaign share: the lab, what is set up in it, and the admin's way to it.

use std::{
    collections::{BTreeSet, HashMap},
    path::PathBuf,
    sync::{Arc, atomic::AtomicUsize},
    time::Duration,
};

use http::{Method, Request, header::CONTENT_TYPE};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};
use windvane::{
    Error, Manifests, Result,
    kube::{self, Client, Config, api::PropagationPolicy, config::Kubeconfig},
};

use super::{
    Check, Site,
    permissions::Permissions,
    route::{Resource, root},
    scenario::{Action, Name, Scenario},
    subject::Subject,
};

pub(super) const MERGE: &str = "application/merge-patch+json";
/// The field manager of all that a campaign writes itself.
pub(super) const MANAGER: &str = "storm";
pub(super) const CAMPAIGN_LABEL: &str = "storm.windvane.dev/campaign";
const RBAC: &str = "rbac.authorization.k8s.io/v1";

pub(super) struct Stage {
    /// The start of the names of this campaign's namespaces, roles and users.
    pub id: String,
    pub seed: u64,
    pub scenario: Scenario,
    pub subject: Subject,
    pub checks: Vec<Check>,
    pub kubeconfig: PathBuf,
    pub config: Config,
    pub authority: Option<String>,
    pub client: Client,
    pub has_nodes: bool,
    pub crds: Vec<Value>,
    pub permissions: Permissions,
    pub runs: AtomicUsize,
    pub secrets: Mutex<BTreeSet<String>>,
    discovered: Mutex<HashMap<String, Arc<Value>>>,
}

/// Where an object is.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Place {
    pub resource: Resource,
    pub namespace: Option<String>,
    pub name: String,
}

impl Place {
    pub fn path(&self) -> String {
        self.resource.path(self.namespace.as_deref(), Some(&self.name))
    }
}

impl Stage {
    pub async fn new(
        site: &Site,
        scenario: Scenario,
        subject: Subject,
        checks: Vec<Check>,
        seed: u64,
    ) -> Result<Self> {
        let file = Kubeconfig::read_from(&site.kubeconfig)?;
        let authority =
            file.clusters.iter().find_map(|named| named.cluster.as_ref()?.certificate_authority_data.clone());
        let mut config = Config::from_custom_kubeconfig(file, &Default::default()).await?;
        (config.proxy_url, config.default_retry) = (None, false);
        Ok(Self {
            id: format!("storm-{:06x}", fastrand::u32(..1 << 24)),
            client: Client::try_from(config.clone())?,
            kubeconfig: site.kubeconfig.clone(),
            has_nodes: site.controls.has_nodes(),
            crds: Vec::new(),
            permissions: Permissions::default(),
            runs: AtomicUsize::new(0),
            secrets: Mutex::default(),
            discovered: Mutex::default(),
            authority,
            seed,
            scenario,
            subject,
            checks,
            config,
        })
    }

    /// How long a run may be silent and wrong before that counts.
    pub fn patience(&self) -> Duration {
        self.scenario.patience.unwrap_or(Duration::from_secs(if self.has_nodes { 90 } else { 10 }))
    }

    /// Installs the CRDs, and one role with all that the operator's own would grant. Of the rest of
    /// the setup, each run gets a copy of what names no namespace.
    pub async fn set_up(&mut self, own: Option<Manifests>) -> Result<()> {
        let mut manifests = own.unwrap_or_default();
        let main_role = format!("windvane:{}:{}", manifests.operator(), manifests.namespace());
        let mut roles = Vec::from_iter(manifests.objects.iter().map(|object| json!(object)));
        roles.retain(|object| object["metadata"]["name"] == main_role);
        manifests.objects.retain(|object| object.data["webhooks"].is_array());

        let mut setup = std::mem::take(&mut self.scenario.setup);
        for crd in setup.extract_if(.., |object| object["kind"] == "CustomResourceDefinition") {
            manifests.crds.push(serde_json::from_value(crd)?);
        }
        roles.extend(setup.extract_if(.., |object| object["apiVersion"] == RBAC));
        manifests.install(&self.client).await?;
        self.crds = manifests.crds.iter().map(|crd| json!(crd)).collect();
        self.permissions = Permissions::granted_by(&roles, self).await?;
        let role = json!({"apiVersion": RBAC, "kind": "ClusterRole", "metadata": self.metadata(&self.id), "rules": self.permissions.rules()});
        self.act(&Action::Apply(vec![role]), "").await?;

        for object in setup {
            match self.locate(&Name::of(&object), "").await?.namespace.as_deref() {
                Some("") => self.scenario.setup.push(object),
                _ => drop(self.act(&Action::Apply(vec![object]), "").await?),
            }
        }
        Ok(())
    }

    /// Waits until the collector knows the new kinds, or a baseline would learn that children stay.
    pub async fn await_collector(&self, namespace: &str) -> Result<()> {
        // The lab restarts it a moment after a CRD has come.
        sleep(Duration::from_millis(if self.crds.is_empty() { 0 } else { 500 })).await;
        let deadline = Instant::now() + Duration::from_secs(60);
        for crd in &self.crds {
            let (api_version, kind) = (served_version(crd), &crd["spec"]["names"]["kind"]);
            let owner = json!({"apiVersion": api_version, "kind": kind, "name": "gone", "uid": "00000000-0000-0000-0000-000000000000"});
            let orphan = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "orphan", "ownerReferences": [owner]}});
            self.act(&Action::Apply(vec![orphan.clone()]), namespace).await?;
            while self.read(&Name::of(&orphan), namespace).await.is_ok() {
                if Instant::now() > deadline {
                    return Err(Error::failed(format_args!(
                        "the garbage collector does not work for {kind}"
                    )));
                }
                sleep(Duration::from_millis(50)).await;
            }
        }
        Ok(())
    }

    pub fn namespace(&self, run: usize) -> String {
        format!("{}-{run:03}", self.id)
    }

    pub fn metadata(&self, name: &str) -> Value {
        json!({"name": name, "labels": {CAMPAIGN_LABEL: self.id}})
    }

    pub async fn add_namespace(&self, name: &str) -> Result<()> {
        let namespace = json!({"apiVersion": "v1", "kind": "Namespace", "metadata": self.metadata(name)});
        // Admission refuses pods until there is this account, and the controllers may be a moment.
        let account = json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "default"}});
        self.act(&Action::Apply([vec![namespace, account], self.scenario.setup.clone()].concat()), name)
            .await
            .map(drop)
    }

    /// Gives a run's user the operator's role, or takes it away, and waits until that is in force.
    pub async fn bind(&self, user: &str, is_bound: bool) -> Result<()> {
        let role = json!({"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": self.id});
        let subjects = json!([{"apiGroup": "rbac.authorization.k8s.io", "kind": "User", "name": user}]);
        let binding = json!({"apiVersion": RBAC, "kind": "ClusterRoleBinding", "metadata": self.metadata(user), "roleRef": role, "subjects": subjects});
        self.act(
            &if is_bound { Action::Apply(vec![binding]) } else { Action::Delete(vec![Name::of(&binding)]) },
            "",
        )
        .await?;
        let Some(question) = self.permissions.example() else { return Ok(()) };
        let review = json!({"spec": {"user": user, "resourceAttributes": question}});
        for _ in 0..500 {
            let answer = self
                .call(
                    Method::POST,
                    "/apis/authorization.k8s.io/v1/subjectaccessreviews",
                    "application/json",
                    &review,
                )
                .await?;
            if answer["status"]["allowed"] == is_bound {
                return Ok(());
            }
            sleep(Duration::from_millis(20)).await;
        }
        Err(Error::failed("the operator's role does not come into force"))
    }

    /// Removes what the campaign has left in a lab that goes on.
    pub async fn clear(&self) {
        let ours = format!("?labelSelector={CAMPAIGN_LABEL}%3D{}", self.id);
        let admission = "admissionregistration.k8s.io/v1";
        for (api_version, plural) in [
            (admission, "mutatingwebhookconfigurations"),
            (admission, "validatingwebhookconfigurations"),
            (RBAC, "clusterrolebindings"),
            (RBAC, "clusterroles"),
            ("v1", "namespaces"),
        ] {
            let resource = Resource::new(api_version, plural);
            let list = self.get(&(resource.path(None, None) + &ours)).await.unwrap_or_default();
            for object in list["items"].as_array().into_iter().flatten() {
                let _ = self
                    .call(
                        Method::DELETE,
                        &resource.path(None, object["metadata"]["name"].as_str()),
                        "",
                        &Value::Null,
                    )
                    .await;
            }
        }
    }

    /// Does what a user does, in a run's namespace. Returns the cluster's revision after it, if that is told.
    pub async fn act(&self, action: &Action, namespace: &str) -> Result<Option<String>> {
        self.act_with(action, namespace, PropagationPolicy::Background).await
    }

    /// The same, with this policy if the action is a deletion.
    pub async fn act_with(
        &self,
        action: &Action,
        namespace: &str,
        policy: PropagationPolicy,
    ) -> Result<Option<String>> {
        let mut revision = None;
        for (at, target) in action.targets().iter().enumerate() {
            let place = self.locate(target, namespace).await?;
            let fill = |value: &Value| -> Result<Value> {
                self.note_secrets(&target.kind, value);
                Ok(serde_json::from_str(&value.to_string().replace("{namespace}", namespace))?)
            };
            let answer = match action {
                Action::Apply(objects) => {
                    let mut object = fill(&objects[at])?;
                    object["metadata"]["namespace"] = json!(place.namespace);
                    let path = format!("{}?fieldManager={MANAGER}&force=true", place.path());
                    self.call(Method::PATCH, &path, "application/apply-patch+yaml", &object).await
                }
                Action::Patch(patch) => {
                    let part = patch.subresource.as_ref().map(|part| format!("/{part}")).unwrap_or_default();
                    let path =
                        format!("{}{part}?fieldManager={MANAGER}&fieldValidation=Strict", place.path());
                    self.call(Method::PATCH, &path, MERGE, &fill(&patch.with)?).await
                }
                Action::Delete(_) => self.delete(&place, &policy).await,
            };
            let answer = answer.map_err(|error| error.context(target))?;
            revision = answer["metadata"]["resourceVersion"].as_str().map(str::to_owned);
        }
        Ok(revision)
    }

    pub async fn delete(&self, place: &Place, policy: &PropagationPolicy) -> Result<Value> {
        self.call(Method::DELETE, &place.path(), "application/json", &json!({"propagationPolicy": policy}))
            .await
    }

    pub async fn read(&self, name: &Name, namespace: &str) -> Result<Value> {
        self.get(&self.locate(name, namespace).await?.path()).await
    }

    pub async fn get(&self, path: &str) -> Result<Value> {
        self.call(Method::GET, path, "", &Value::Null).await
    }

    pub async fn call(&self, method: Method, path: &str, content_type: &str, body: &Value) -> Result<Value> {
        let body = if body.is_null() { Vec::new() } else { body.to_string().into() };
        let request =
            Request::builder().method(method).uri(path).header(CONTENT_TYPE, content_type).body(body)?;
        self.client.request(request).await.map_err(|error| match error {
            kube::Error::Api(status) => Error::failed(status.message),
            error => error.into(),
        })
    }

    /// An object that names no namespace, or `default`, is in the run's.
    pub async fn locate(&self, name: &Name, namespace: &str) -> Result<Place> {
        let applied = self
            .scenario
            .steps
            .iter()
            .flat_map(|step| step.action.targets())
            .filter_map(|known| known.api_version);
        let guesses = applied
            .chain(self.crds.iter().map(served_version))
            .chain(["v1", "apps/v1", "batch/v1"].map(String::from));
        for api_version in name.api_version.clone().map_or_else(|| guesses.collect(), |given| vec![given]) {
            let is_it = |served: &Value| {
                served["kind"].as_str().is_some_and(|kind| kind.eq_ignore_ascii_case(&name.kind))
            };
            if let Some(served) = self.discover(&api_version, is_it).await {
                let given =
                    name.namespace.as_deref().filter(|given| !["default", "{namespace}"].contains(given));
                return Ok(Place {
                    resource: Resource::new(&api_version, served["name"].as_str().unwrap_or_default()),
                    namespace: (served["namespaced"] == true).then(|| given.unwrap_or(namespace).to_owned()),
                    name: name.name.replace("{namespace}", namespace),
                });
            }
        }
        Err(Error::invalid(format_args!(
            "the lab has no kind {}: add its CRD to `setup`, or give its `apiVersion`",
            name.kind
        )))
    }

    /// What discovery says of a resource.
    pub async fn describe(&self, resource: &Resource) -> Option<Value> {
        self.discover(&resource.api_version(), |served| served["name"] == resource.plural).await
    }

    async fn discover(&self, api_version: &str, wanted: impl Fn(&Value) -> bool) -> Option<Value> {
        let find = |list: &Value| {
            let is_whole = |served: &&Value| served["name"].as_str().is_some_and(|name| !name.contains('/'));
            list["resources"].as_array()?.iter().filter(is_whole).find(|served| wanted(served)).cloned()
        };
        let known = self.discovered.lock().get(api_version).cloned();
        if let Some(found) = known.as_deref().and_then(find) {
            return Some(found);
        }
        let list = Arc::new(self.get(&root(api_version)).await.ok()?);
        self.discovered.lock().insert(api_version.to_owned(), list.clone());
        find(&list)
    }

    /// The schema of an object whose CRD is in the setup.
    pub fn schema(&self, object: &Value) -> Option<&Value> {
        let (group, version) = object["apiVersion"].as_str()?.split_once('/')?;
        let crd = self
            .crds
            .iter()
            .find(|crd| crd["spec"]["group"] == group && crd["spec"]["names"]["kind"] == object["kind"])?;
        Some(
            &crd["spec"]["versions"].as_array()?.iter().find(|served| served["name"] == version)?["schema"]["openAPIV3Schema"],
        )
    }
}

fn served_version(crd: &Value) -> String {
    let stored =
        crd["spec"]["versions"].as_array().into_iter().flatten().find(|version| version["storage"] == true);
    let text = |value: Option<&Value>| value.and_then(Value::as_str).unwrap_or_default().to_owned();
    format!("{}/{}", text(Some(&crd["spec"]["group"])), text(stored.map(|version| &version["name"])))
}
