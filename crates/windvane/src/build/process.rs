use k8s_openapi::{
    api::core::v1::{
        Capabilities, ConfigMapVolumeSource, Container, ContainerPort, EmptyDirVolumeSource, EnvVar,
        EnvVarSource, HTTPGetAction, ObjectFieldSelector, PersistentVolumeClaimVolumeSource, Probe,
        ResourceRequirements, SecretKeySelector, SecretVolumeSource, SecurityContext, TCPSocketAction,
        Volume, VolumeMount,
    },
    apimachinery::pkg::{api::resource::Quantity, util::intstr::IntOrString},
};

use crate::names;

/// One container of a [`Workload`](super::Workload), with the volumes that it mounts.
///
/// It has no capabilities, cannot gain privileges, and has a read-only root: mount
/// [`scratch`](Self::scratch) where it must write. Arguments and values reach it as they are given,
/// with no `$(NAME)` expansion.
#[derive(Clone, Debug)]
#[must_use]
pub struct Process {
    pub(super) container: Container,
    pub(super) volumes: Vec<Volume>,
}

impl Process {
    /// A container that runs an image's own entry point.
    pub fn new(name: &str, image: &str) -> Self {
        let security_context = Some(SecurityContext {
            allow_privilege_escalation: Some(false),
            capabilities: Some(Capabilities { drop: Some(vec!["ALL".to_owned()]), add: None }),
            read_only_root_filesystem: Some(true),
            ..SecurityContext::default()
        });
        let container = Container {
            name: name.into(),
            image: Some(image.into()),
            security_context,
            ..Container::default()
        };
        Self { container, volumes: Vec::new() }
    }

    /// Replaces the entry point.
    pub fn command(mut self, command: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        self.container.command = Some(command.into_iter().map(literal).collect());
        self
    }

    /// Adds arguments.
    pub fn args(mut self, args: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        self.container.args.get_or_insert_default().extend(args.into_iter().map(literal));
        self
    }

    /// Sets an environment variable.
    pub fn env(self, name: &str, value: impl AsRef<str>) -> Self {
        self.variable(EnvVar { name: name.into(), value: Some(literal(value)), value_from: None })
    }

    /// Sets an environment variable from a key of a Secret.
    pub fn env_from_secret(self, name: &str, secret: &str, key: &str) -> Self {
        let secret_key_ref = Some(SecretKeySelector { name: secret.into(), key: key.into(), optional: None });
        let value_from = Some(EnvVarSource { secret_key_ref, ..EnvVarSource::default() });
        self.variable(EnvVar { name: name.into(), value: None, value_from })
    }

    /// Sets an environment variable from a field of the pod, such as `status.podIP`.
    pub fn env_from_field(self, name: &str, path: &str) -> Self {
        let field_ref = Some(ObjectFieldSelector { field_path: path.into(), api_version: None });
        let value_from = Some(EnvVarSource { field_ref, ..EnvVarSource::default() });
        self.variable(EnvVar { name: name.into(), value: None, value_from })
    }

    /// Adds a TCP port, which the workload's Service exposes too. Unless there is another probe, the
    /// container is ready when its first port accepts connections.
    pub fn port(mut self, name: &str, port: u16) -> Self {
        let declared = ContainerPort {
            name: Some(name.into()),
            container_port: port.into(),
            ..ContainerPort::default()
        };
        self.container.ports.get_or_insert_default().push(declared);
        let tcp_socket = Some(TCPSocketAction { port: IntOrString::String(name.into()), host: None });
        self.container.readiness_probe.get_or_insert(Probe { tcp_socket, ..Probe::default() });
        self
    }

    /// The container is ready when a GET of this path on the named port succeeds.
    pub fn ready_when_http(self, port: &str, path: &str) -> Self {
        let get = HTTPGetAction {
            port: IntOrString::String(port.into()),
            path: Some(path.into()),
            ..HTTPGetAction::default()
        };
        self.readiness(Probe { http_get: Some(get), ..Probe::default() })
    }

    /// The container is ready while this probe succeeds.
    pub fn readiness(mut self, probe: Probe) -> Self {
        self.container.readiness_probe = Some(probe);
        self
    }

    /// The container is restarted when this probe fails.
    pub fn liveness(mut self, probe: Probe) -> Self {
        self.container.liveness_probe = Some(probe);
        self
    }

    /// Requests CPU and memory, such as `100m` and `64Mi`.
    pub fn requests(mut self, cpu: &str, memory: &str) -> Self {
        let requests =
            [("cpu", cpu), ("memory", memory)].map(|(name, amount)| (name.into(), Quantity(amount.into())));
        self.container.resources.get_or_insert_default().requests = Some(requests.into());
        self
    }

    /// The requests and limits that the parent's user asks for, if any, in place of those set so far.
    pub fn resources(mut self, resources: Option<&ResourceRequirements>) -> Self {
        self.container.resources = resources.cloned().or(self.container.resources);
        self
    }

    /// Limits memory.
    pub fn memory_limit(self, memory: &str) -> Self {
        self.limit("memory", memory)
    }

    /// Limits CPU.
    pub fn cpu_limit(self, cpu: &str) -> Self {
        self.limit("cpu", cpu)
    }

    fn limit(mut self, resource: &str, amount: &str) -> Self {
        let limits = self.container.resources.get_or_insert_default().limits.get_or_insert_default();
        limits.insert(resource.into(), Quantity(amount.into()));
        self
    }

    /// Mounts an empty, writable folder that lasts as long as the pod.
    pub fn scratch(self, path: &str) -> Self {
        let volume = Volume { empty_dir: Some(EmptyDirVolumeSource::default()), ..Volume::default() };
        self.mount_as(path, names::child("scratch", path.trim_start_matches('/')), volume)
    }

    /// Mounts a ConfigMap.
    pub fn mount_config_map(self, path: &str, name: &str) -> Self {
        let config_map =
            Some(ConfigMapVolumeSource { name: name.into(), ..ConfigMapVolumeSource::default() });
        self.mount_as(path, names::child("config", name), Volume { config_map, ..Volume::default() })
    }

    /// Mounts a Secret.
    pub fn mount_secret(self, path: &str, name: &str) -> Self {
        let secret =
            Some(SecretVolumeSource { secret_name: Some(name.into()), ..SecretVolumeSource::default() });
        self.mount_as(path, names::child("secret", name), Volume { secret, ..Volume::default() })
    }

    /// Mounts a PersistentVolumeClaim.
    pub fn mount_claim(self, path: &str, name: &str) -> Self {
        let claim = Some(PersistentVolumeClaimVolumeSource { claim_name: name.into(), read_only: None });
        self.mount_as(
            path,
            names::child("claim", name),
            Volume { persistent_volume_claim: claim, ..Volume::default() },
        )
    }

    /// Mounts a volume of any kind, under its own name.
    pub fn mount(self, path: &str, volume: Volume) -> Self {
        self.mount_as(path, volume.name.clone(), volume)
    }

    fn mount_as(mut self, path: &str, name: String, volume: Volume) -> Self {
        let mount = VolumeMount { name: name.clone(), mount_path: path.into(), ..VolumeMount::default() };
        self.container.volume_mounts.get_or_insert_default().push(mount);
        self.volumes.push(Volume { name, ..volume });
        self
    }

    fn variable(mut self, variable: EnvVar) -> Self {
        let env = self.container.env.get_or_insert_default();
        env.retain(|earlier| earlier.name != variable.name);
        env.push(variable);
        self
    }
}

impl From<Container> for Process {
    /// Takes a container as it is, with none of the defaults.
    fn from(container: Container) -> Self {
        Self { container, volumes: Vec::new() }
    }
}

/// The kubelet would put a variable's value, perhaps a secret, in place of `$(NAME)`. `$$` is `$`.
fn literal(text: impl AsRef<str>) -> String {
    text.as_ref().replace('$', "$$")
}
