use std::collections::BTreeMap;

use k8s_openapi::{
    api::{
        apps::v1::{DaemonSet, DaemonSetSpec, Deployment, DeploymentSpec, StatefulSet, StatefulSetSpec},
        batch::v1::{Job, JobSpec},
        core::v1::{
            PodAffinityTerm, PodAntiAffinity, PodSecurityContext, PodSpec, PodTemplateSpec, SeccompProfile,
            Service, ServicePort, ServiceSpec, TopologySpreadConstraint, Volume, WeightedPodAffinityTerm,
        },
        policy::v1::PodDisruptionBudget,
    },
    apimachinery::pkg::{apis::meta::v1::LabelSelector, util::intstr::IntOrString},
};
use kube::{ResourceExt, core::ObjectMeta};

use super::{PodSettings, Process};
use crate::{Object, names};

const INPUTS_ANNOTATION: &str = "windvane.dev/inputs";
const HOSTNAME: &str = "kubernetes.io/hostname";

/// A set of like pods that belongs to a parent, and the objects that run and expose it.
///
/// The pods pass the `restricted` Pod Security level, get no service account token, and spread over
/// nodes and zones where they can. All the
/// objects have one name, [`names::child`] of the parent and the component.
#[derive(Clone, Debug)]
#[must_use]
pub struct Workload {
    name: String,
    labels: BTreeMap<String, String>,
    replicas: Option<i32>,
    pod: PodSpec,
    /// Besides those that select the pods.
    pod_labels: BTreeMap<String, String>,
    pod_annotations: BTreeMap<String, String>,
}

impl Workload {
    /// `component` tells a parent's workloads apart, and may be empty if there is one.
    pub fn new<K: Object>(parent: &K, component: &str) -> Self {
        let (kind, instance) = (K::kind(&()).to_lowercase(), parent.name_any());
        // An empty component has a label too, or this selector would match the other components.
        let labels = [("name", &*kind), ("instance", &instance), ("component", component)]
            .map(|(key, value)| (format!("app.kubernetes.io/{key}"), names::label_value(value)));
        let security_context = Some(PodSecurityContext {
            run_as_non_root: Some(true),
            seccomp_profile: Some(SeccompProfile { type_: "RuntimeDefault".into(), localhost_profile: None }),
            ..PodSecurityContext::default()
        });
        let labels = BTreeMap::from(labels);
        let spread = |key: &str| TopologySpreadConstraint {
            topology_key: key.into(),
            max_skew: 1,
            when_unsatisfiable: "ScheduleAnyway".into(),
            label_selector: Some(LabelSelector {
                match_labels: Some(labels.clone()),
                match_expressions: None,
            }),
            ..TopologySpreadConstraint::default()
        };
        let topology_spread_constraints = Some([HOSTNAME, "topology.kubernetes.io/zone"].map(spread).into());
        let pod = PodSpec {
            security_context,
            topology_spread_constraints,
            automount_service_account_token: Some(false),
            ..PodSpec::default()
        };
        Self {
            name: names::child(&instance, component),
            labels,
            replicas: None,
            pod,
            pod_labels: BTreeMap::new(),
            pod_annotations: BTreeMap::new(),
        }
    }

    /// Selects the pods by these labels and no others, for objects that exist already. The selector of a Deployment,
    /// StatefulSet or DaemonSet cannot be changed, so one that an earlier operator or a Helm chart made must keep it.
    ///
    /// The labels must select the pods of this workload alone.
    ///
    /// ```
    /// # use windvane::prelude::*;
    /// # let shop = build::config_map("corner", [("", "")]);
    /// let web = Workload::new(&shop, "web").keep_selector([("app", "shop"), ("shop", &shop.name_any())]);
    /// assert_eq!(web.service().spec.unwrap().selector.unwrap().len(), 2);
    /// ```
    pub fn keep_selector<'a>(mut self, labels: impl IntoIterator<Item = (&'a str, &'a str)>) -> Self {
        let old = Some(self.selector());
        self.labels = labels.into_iter().map(|(key, value)| (key.to_owned(), value.to_owned())).collect();
        let new = Some(self.selector());
        let spread =
            self.pod.topology_spread_constraints.iter_mut().flatten().map(|rule| &mut rule.label_selector);
        let anti_affinity = self.pod.affinity.iter_mut().flat_map(|affinity| &mut affinity.pod_anti_affinity);
        let apart = anti_affinity
            .flat_map(|rules| rules.preferred_during_scheduling_ignored_during_execution.iter_mut().flatten())
            .map(|rule| &mut rule.pod_affinity_term.label_selector);
        for selector in spread.chain(apart).filter(|selector| **selector == old) {
            selector.clone_from(&new);
        }
        self
    }

    /// Gives the objects this name in place of the parent's and the component's, for objects that exist already.
    pub fn named(self, name: &str) -> Self {
        Self { name: name.to_owned(), ..self }
    }

    /// Adds a container: a [`Process`], or a plain `Container`.
    pub fn container(mut self, process: impl Into<Process>) -> Self {
        let Process { container, volumes } = process.into();
        self.pod.containers.push(container);
        self.with_volumes(volumes)
    }

    /// Adds a container that runs to its end before the others start.
    pub fn init_container(mut self, process: impl Into<Process>) -> Self {
        let Process { container, volumes } = process.into();
        self.pod.init_containers.get_or_insert_default().push(container);
        self.with_volumes(volumes)
    }

    fn with_volumes(mut self, volumes: Vec<Volume>) -> Self {
        for volume in volumes {
            let all = self.pod.volumes.get_or_insert_default();
            all.extend((!all.contains(&volume)).then_some(volume));
        }
        self
    }

    /// How many pods to run. Left unset, that is for an autoscaler to say, and until it does the number stays as it is.
    pub fn replicas(self, replicas: i32) -> Self {
        Self { replicas: Some(replicas), ..self }
    }

    /// Runs as this user and group, for an image whose own user is root or has no number.
    pub fn user(mut self, id: u32) -> Self {
        let (context, id) = (self.pod.security_context.get_or_insert_default(), Some(id.into()));
        (context.run_as_user, context.run_as_group, context.fs_group) = (id, id, id);
        self
    }

    /// Places and marks the pods as the parent's user asks. With `None` they still keep off each other's nodes
    /// where they can.
    pub fn settings(mut self, settings: Option<&PodSettings>) -> Self {
        let given = settings.cloned().unwrap_or_default();
        let apart = PodAffinityTerm {
            topology_key: HOSTNAME.into(),
            label_selector: Some(self.selector()),
            ..PodAffinityTerm::default()
        };
        let pod = &mut self.pod;
        pod.affinity = given.affinity.or(pod.affinity.take());
        pod.affinity.get_or_insert_default().pod_anti_affinity.get_or_insert(PodAntiAffinity {
            preferred_during_scheduling_ignored_during_execution: Some(vec![WeightedPodAffinityTerm {
                weight: 100,
                pod_affinity_term: apart,
            }]),
            required_during_scheduling_ignored_during_execution: None,
        });
        pod.topology_spread_constraints =
            given.topology_spread_constraints.or(pod.topology_spread_constraints.take());
        pod.node_selector = given.node_selector.or(pod.node_selector.take());
        pod.tolerations = given.tolerations.or(pod.tolerations.take());
        pod.priority_class_name = given.priority_class_name.or(pod.priority_class_name.take());
        pod.image_pull_secrets = given.image_pull_secrets.or(pod.image_pull_secrets.take());
        self.pod_labels.extend(given.labels.into_iter().flatten());
        self.pod_annotations.extend(given.annotations.into_iter().flatten());
        given.user.into_iter().fold(self, Self::user)
    }

    /// Has the pods replaced when this changes: for what they read only as they start, such as a mounted file.
    /// A digest of it is on each pod, so a weak secret could be guessed from that.
    pub fn restart_on(mut self, input: impl AsRef<[u8]>) -> Self {
        let digest = self.pod_annotations.entry(INPUTS_ANNOTATION.into()).or_default();
        *digest = names::digest([digest.as_bytes(), input.as_ref()].concat());
        self
    }

    /// Changes anything else about the pods.
    pub fn pod(mut self, change: impl FnOnce(&mut PodSpec)) -> Self {
        change(&mut self.pod);
        self
    }

    /// The name of its objects.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The labels that select its pods.
    pub fn labels(&self) -> &BTreeMap<String, String> {
        &self.labels
    }

    /// A Deployment.
    pub fn deployment(&self) -> Deployment {
        let (replicas, selector, template) = (self.replicas, self.selector(), self.template());
        let spec = DeploymentSpec { replicas, selector, template, ..DeploymentSpec::default() };
        Deployment { metadata: self.metadata(), spec: spec.into(), status: None }
    }

    /// A StatefulSet, whose pods get their names from [`headless_service`](Self::headless_service).
    pub fn stateful_set(&self) -> StatefulSet {
        let (replicas, selector, template) = (self.replicas, self.selector(), self.template());
        let spec = StatefulSetSpec {
            replicas,
            selector,
            template,
            service_name: Some(self.name.clone()),
            ..StatefulSetSpec::default()
        };
        StatefulSet { metadata: self.metadata(), spec: spec.into(), status: None }
    }

    /// A DaemonSet: one pod on each node.
    pub fn daemon_set(&self) -> DaemonSet {
        let mut template = self.template();
        template.spec.get_or_insert_default().topology_spread_constraints = None;
        let spec = DaemonSetSpec { selector: self.selector(), template, ..DaemonSetSpec::default() };
        DaemonSet { metadata: self.metadata(), spec: spec.into(), status: None }
    }

    /// A Job whose failed pods are replaced, not restarted, so that their logs stay.
    pub fn job(&self) -> Job {
        let mut template = self.template();
        template.spec.get_or_insert_default().restart_policy.get_or_insert("Never".into());
        Job {
            metadata: self.metadata(),
            spec: JobSpec { template, ..JobSpec::default() }.into(),
            status: None,
        }
    }

    /// A Service for all the containers' ports.
    pub fn service(&self) -> Service {
        let ports = self.pod.containers.iter().flat_map(|container| container.ports.iter().flatten());
        let ports = ports.map(|port| ServicePort {
            name: port.name.clone(),
            port: port.container_port,
            protocol: port.protocol.clone(),
            target_port: port.name.clone().map(IntOrString::String),
            ..ServicePort::default()
        });
        let spec = ServiceSpec {
            selector: Some(self.labels.clone()),
            ports: Some(ports.collect()),
            ..ServiceSpec::default()
        };
        Service { metadata: self.metadata(), spec: Some(spec), status: None }
    }

    /// The same with no address of its own, so that DNS gives those of the pods.
    pub fn headless_service(&self) -> Service {
        let mut service = self.service();
        service.spec.get_or_insert_default().cluster_ip = Some("None".into());
        service
    }

    /// A drain must leave `least` of its pods ready.
    pub fn disruption_budget(&self, least: i32) -> PodDisruptionBudget {
        super::disruption_budget(&self.name, self.labels.clone(), least)
    }

    fn metadata(&self) -> ObjectMeta {
        ObjectMeta { labels: Some(self.labels.clone()), ..super::metadata(&self.name) }
    }

    fn selector(&self) -> LabelSelector {
        LabelSelector { match_labels: Some(self.labels.clone()), match_expressions: None }
    }

    /// What each of its pods is made from.
    pub fn template(&self) -> PodTemplateSpec {
        let mut labels = self.pod_labels.clone();
        labels.extend(self.labels.clone());
        let annotations = Some(self.pod_annotations.clone()).filter(|all| !all.is_empty());
        let metadata = ObjectMeta { labels: Some(labels), annotations, ..ObjectMeta::default() };
        PodTemplateSpec { metadata: Some(metadata), spec: Some(self.pod.clone()) }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn web() -> Workload {
        Workload::new(&crate::build::config_map("shop", [("", "")]), "web")
    }

    #[test]
    fn a_users_settings_reach_the_pods_and_cannot_change_what_selects_them() {
        let given = json!({"labels": {"a": "b", "app.kubernetes.io/component": "x"}, "nodeSelector": {"c": "d"}, "user": 7});
        let workload = web().user(1).settings(Some(&serde_json::from_value(given).unwrap()));
        let (pod, mut labels) = (json!(workload.template()), web().labels().clone());
        assert_eq!(workload.deployment().spec.unwrap().selector.match_labels.as_ref(), Some(&labels));
        labels.insert("a".into(), "b".into());
        assert_eq!(pod["metadata"], json!({"labels": labels}));
        assert_eq!(
            (&pod["spec"]["nodeSelector"]["c"], &pod["spec"]["securityContext"]["runAsUser"]),
            (&json!("d"), &json!(7))
        );
    }

    #[test]
    fn a_change_to_any_input_changes_the_template() {
        let of = |one, other| web().restart_on(one).restart_on(other).template();
        assert_eq!(of("a", "b"), of("a", "b"));
        assert!(of("a", "b") != of("c", "b") && of("a", "b") != of("a", "c"));
    }
}
