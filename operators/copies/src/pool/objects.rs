//! The Kubernetes objects of a pool.

use copies_api::DataPool;
use windvane::{
    k8s_openapi::api::core::v1::{HostPathVolumeSource, PodSpec, SecurityContext, Volume, VolumeMount},
    kube::core::ObjectMeta,
    prelude::*,
};
use windvane_stateful::agent::Flags;

use crate::{
    link::secret_name,
    protocol::{DISK, KEYS, POOLS},
};

pub const HOSTNAME: &str = "kubernetes.io/hostname";
const DEFAULT_IMAGE: &str = "docker:28-dind";

pub struct Objects<'a> {
    pub pool: &'a DataPool,
    pub namespace: &'a str,
    pub flags: &'a Flags,
}

impl Objects<'_> {
    pub fn name(&self, suffix: &str) -> String {
        names::child(&format!("pool-{}", self.pool.name_any()), suffix)
    }

    pub fn metadata(&self, name: &str) -> ObjectMeta {
        ObjectMeta { namespace: Some(self.namespace.into()), ..build::metadata(name) }
    }

    pub fn pods(&self) -> Query<Pod> {
        let (all, workload) = (Query::all().in_namespace(self.namespace), Workload::new(self.pool, ""));
        workload.labels().iter().fold(all, |query, (key, value)| query.label(key, value))
    }

    pub fn deployment(&self, hostname: Option<&String>) -> Result<Deployment> {
        let (spec, name) = (&self.pool.spec, self.pool.name_any());
        let path = spec.node.as_ref().map(|node| &*node.path);
        let device = path.filter(|path| path.starts_with("/dev/"));
        let mut agent = Process::new("agent", spec.image.as_deref().unwrap_or(DEFAULT_IMAGE))
            .requests("10m", "64Mi")
            .mount_secret(KEYS, &secret_name(&name));
        if path.is_none() {
            let given = spec.volume.as_ref().and_then(|volume| volume.claim_name.clone());
            agent = agent.mount_claim(DISK, &given.unwrap_or_else(|| self.name("")));
        }
        let args = Vec::from_iter(["pool", &name].into_iter().chain(device));
        let workload =
            self.flags.inject(Workload::new(self.pool, "").replicas(1), agent, &args)?.pod(|pod| {
                let home = format!("{POOLS}/{name}");
                mount_host(pod, "home", &home, &home).mount_propagation = Some("Bidirectional".into());
                // A container's own /dev lacks the loop devices that are made after it has started.
                mount_host(pod, "devices", "/dev", "/dev");
                if let Some(folder) = path.filter(|_| device.is_none()) {
                    mount_host(pod, "disk", folder, DISK);
                }
                pod.containers[0].termination_message_path = Some("/agent/termination-log".into());
                pod.containers[0].security_context = Some(SecurityContext {
                    privileged: Some(true),
                    run_as_non_root: Some(false),
                    run_as_user: Some(0),
                    run_as_group: Some(0),
                    ..SecurityContext::default()
                });
            });

        let mut deployment = workload.deployment();
        let mut template = self.flags.users.template(workload, &spec.pods.clone().unwrap_or_default());
        let wanted = template.spec.get_or_insert_default();
        // The pool's file is for root alone.
        wanted.security_context.get_or_insert_default().fs_group = None;
        wanted.node_selector.get_or_insert_default().extend(hostname.map(|it| (HOSTNAME.into(), it.clone())));
        deployment.spec.get_or_insert_default().template = template;
        Ok(Deployment { metadata: self.metadata(&self.name("")), ..deployment })
    }
}

fn mount_host<'a>(pod: &'a mut PodSpec, name: &str, path: &str, at: &str) -> &'a mut VolumeMount {
    let host_path = Some(HostPathVolumeSource { path: path.into(), type_: Some("DirectoryOrCreate".into()) });
    pod.volumes.get_or_insert_default().push(Volume { name: name.into(), host_path, ..Volume::default() });
    let mount = VolumeMount { name: name.into(), mount_path: at.into(), ..VolumeMount::default() };
    pod.containers[0].volume_mounts.get_or_insert_default().push_mut(mount)
}
