//! The fields that a Binding sets on a workload.

use windvane::{
    prelude::*,
    serde_json::{Value, json},
};

use crate::api::{Binding, WorkloadKind};

const ROOT_VARIABLE: &str = "SERVICE_BINDING_ROOT";
const DEFAULT_ROOT: &str = "/bindings";
const CONTAINER_LISTS: [&str; 2] = ["initContainers", "containers"];

/// On a bound Secret: the salt of the digest in the pod template. It is the UID that the Secret first had. A restore
/// changes the UID, and a changed digest would replace the pods.
pub const SALT_ANNOTATION: &str = "discovery.windvane.dev/salt";

pub fn salt(secret: &Secret) -> String {
    secret.annotations().get(SALT_ANNOTATION).cloned().or_else(|| secret.uid()).unwrap_or_default()
}

pub struct Projection<'a> {
    pub binding: &'a Binding,
    pub secret: &'a Secret,
}

fn list(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

fn variable<'a>(container: &'a Value, name: &str) -> Option<&'a Value> {
    list(&container["env"]).find(|variable| variable["name"] == name)
}

impl Projection<'_> {
    /// Refuses what would take the place of something that the workload has, since undoing it would not bring that back.
    pub fn check(&self, workload: &Value) -> Result<()> {
        let spec = &self.binding.spec;
        let refuse = |why: String| {
            Err(Error::invalid(format_args!("{:?} {} {why}", spec.workload.kind, spec.workload.name))
                .with_reason("Conflict"))
        };
        let containers =
            Vec::from_iter(CONTAINER_LISTS.iter().flat_map(|field| self.chosen(workload, field)));
        let mut named = spec.workload.containers.iter().flatten();
        if let Some(name) = named.find(|name| !containers.iter().any(|container| container["name"] == **name))
        {
            return refuse(format!("has no container {name}"));
        }
        let is_rival = |volume: &Value| {
            volume["name"] == self.volume() && volume["secret"]["secretName"] != self.secret.name_any()
        };
        if spec.files && list(&self.template(workload)["spec"]["volumes"]).any(is_rival) {
            return refuse(format!("has the volume {} already", self.volume()));
        }
        for container in containers {
            let is_theirs = |it: &Value| it["valueFrom"]["secretKeyRef"]["name"] != self.secret.name_any();
            if let Some((name, _)) =
                spec.env.iter().flatten().find(|(name, _)| variable(container, name).is_some_and(is_theirs))
            {
                return refuse(format!("has the variable {name} already"));
            }
            if spec.files && variable(container, ROOT_VARIABLE).is_some_and(|root| !root["value"].is_string())
            {
                return refuse(format!("has a {ROOT_VARIABLE} that is not a plain value"));
            }
            let is_in_the_way = |mount: &Value| {
                mount["mountPath"] == self.folder(container) && mount["name"] != self.volume()
            };
            if spec.files && list(&container["volumeMounts"]).any(is_in_the_way) {
                return refuse(format!("has a volume at {} already", self.folder(container)));
            }
        }
        Ok(())
    }

    pub fn fields(&self, workload: &Value) -> Fields {
        let (spec, secret) = (&self.binding.spec, self.secret.name_any());
        let additions = |container: &Value| {
            let from_entry = |(name, key)| json!({"name": name, "valueFrom": {"secretKeyRef": {"name": secret, "key": key}}});
            let root = spec.files.then(|| json!({"name": ROOT_VARIABLE, "value": root(container)}));
            let mount =
                json!([{"name": self.volume(), "mountPath": self.folder(container), "readOnly": true}]);
            let env = Value::from_iter(root.into_iter().chain(spec.env.iter().flatten().map(from_entry)));
            json!({"name": container["name"], "env": env, "volumeMounts": spec.files.then_some(mount)})
        };
        let volumes = json!([{"name": self.volume(), "secret": {"secretName": secret}}]);
        let mut template = json!({"spec": {"volumes": spec.files.then_some(volumes)}});
        for field in CONTAINER_LISTS {
            let containers = Vec::from_iter(self.chosen(workload, field).map(additions));
            template["spec"][field] = json!(Some(containers).filter(|all| !all.is_empty()));
        }
        // The kubelet renews files, but not variables. The salt keeps the workload's readers from guessing a password.
        if let Some(env) = spec.env.as_ref().filter(|env| !env.is_empty()) {
            let values = Vec::from_iter(env.values().map(|key| self.secret.data.as_ref()?.get(key)));
            template["metadata"]["annotations"][format!("discovery.windvane.dev/{}", self.volume())] =
                json!(names::digest(json!([salt(self.secret), values]).to_string()));
        }
        Fields::new().set(self.path().iter().copied(), template)
    }

    fn path(&self) -> &'static [&'static str] {
        match self.binding.spec.workload.kind {
            WorkloadKind::CronJob => &["spec", "jobTemplate", "spec", "template"],
            _ => &["spec", "template"],
        }
    }

    fn template<'a>(&self, workload: &'a Value) -> &'a Value {
        self.path().iter().fold(workload, |at, step| &at[step])
    }

    fn chosen<'a>(&'a self, workload: &'a Value, field: &str) -> impl Iterator<Item = &'a Value> + use<'a> {
        let (template, named) = (self.template(workload), &self.binding.spec.workload.containers);
        let is_chosen = move |container: &&Value| {
            named.iter().all(|names| names.iter().any(|name| container["name"] == *name))
        };
        list(&template["spec"][field]).filter(is_chosen)
    }

    fn volume(&self) -> String {
        names::child("binding", &self.binding.name_any())
    }

    fn folder(&self, container: &Value) -> String {
        format!("{}/{}", root(container).trim_end_matches('/'), self.binding.name_any())
    }
}

fn root(container: &Value) -> &str {
    variable(container, ROOT_VARIABLE).and_then(|root| root["value"].as_str()).unwrap_or(DEFAULT_ROOT)
}
