//! An instance's pod.

use std::path::Path;

use postgres_api::{AGENT_IMAGE_ANNOTATION, AdditionalVolume, Sidecar};
use windvane::{
    k8s_openapi::api::core::v1::{
        Affinity, Container, EmptyDirVolumeSource, EnvVar, EnvVarSource, ObjectFieldSelector, PodSpec,
        ResourceRequirements, SecretKeySelector, SecurityContext, Volume, VolumeMount,
    },
    k8s_openapi::apimachinery::pkg::api::resource::Quantity,
    prelude::*,
    serde_json::{self, json},
};
use windvane_stateful::{
    agent,
    pods::{self, PodSettings},
    store::Location,
    volume,
};

use super::{Objects, SEAT_LABEL, archive_folder, login_secret};
use crate::{
    agent::protocol::{
        ARCHIVE, DATA_FOLDER, IDENTITY_FOLDER, ORIGIN, PLAIN_PORT, PORT, RUN_FOLDER, VOLUME_FOLDER,
    },
    catalog::SUPERUSER,
    ledger::Seat,
    wanted::{Complaints, given},
};

/// A digest of the store that a founder restores from.
const ORIGIN_ANNOTATION: &str = "postgres.windvane.dev/origin";
const MAIN: &str = "postgres";
/// Enough for each way in which the agent tries to stop PostgreSQL.
const GRACE_SECONDS: i64 = 60;

impl Objects<'_> {
    /// Without its role, which changes. `origin` is the store that the founder of a restored cluster reads.
    pub fn pod(&self, seat: Seat, origin: Option<&Location>, left_out: &mut Complaints) -> Result<Pod> {
        let (spec, name) = (&self.cluster.spec, self.pod_name(seat));
        let (process, arguments) = self.process(seat);
        let flags = self.flags.with_agent(self.agent_image());
        let workload =
            flags.inject(self.workload(), process, &Vec::from_iter(arguments.iter().map(String::as_str)))?;
        let mut settings = PodSettings::default();
        settings.labels =
            Some(self.labels().into_iter().chain([(SEAT_LABEL.into(), seat.to_string())]).collect());
        settings.annotations = spec.pod_annotations.clone();
        settings.tolerations = spec.tolerations.clone();
        settings.affinity =
            Some(Affinity { node_affinity: spec.node_affinity.clone(), ..Affinity::default() });
        settings.topology_spread_constraints = spec.topology_spread_constraints.clone();
        settings.priority_class_name = spec.pod_priority_class_name.clone();
        settings.user = spec.spilo_run_as_user;
        let mut pod = flags.users.pod(workload, &name, &settings);
        pods::stamp(&mut pod, self.digest());
        pod.annotations_mut().extend(origin.map(|it| (ORIGIN_ANNOTATION.into(), pods::digest(json!(it)))));

        let inner = pod.spec.get_or_insert_default();
        (inner.hostname, inner.subdomain) = (Some(name), Some(self.subdomain()));
        (inner.scheduler_name, inner.termination_grace_period_seconds) =
            (spec.scheduler_name.clone(), Some(GRACE_SECONDS));
        let security = inner.security_context.get_or_insert_default();
        security.run_as_group = spec.spilo_run_as_group.map(i64::from).or(security.run_as_group);
        security.fs_group = spec.spilo_fs_group.map(i64::from).or(security.fs_group);
        pods::set_resources(inner, spec.resources.clone().map(lenient).as_ref());
        agent::furnish(inner);
        let stores = [(ORIGIN, origin), (ARCHIVE, self.archive.map(|archive| &archive.spec.to))];
        for (name, location) in stores.into_iter().filter_map(|(name, location)| Some((name, location?))) {
            left_out.absorb(location.mount(name, inner));
        }
        self.add_users_parts(inner, left_out);
        Ok(pod)
    }

    pub fn is_outdated(&self, pod: &Pod, origin: Option<&Location>) -> bool {
        pods::is_outdated(pod, &self.digest())
            || origin
                .is_some_and(|it| pod.annotations().get(ORIGIN_ANNOTATION) != Some(&pods::digest(json!(it))))
    }

    fn digest(&self) -> String {
        let spec = &self.cluster.spec;
        pods::digest(json!({
            "image": self.wanted.image, "agentImage": self.agent_image(), "team": spec.team_id, "tls": self.own_tls(),
            "archive": self.archive.map(|archive| &archive.spec.to),
            "subPath": spec.volume.sub_path, "isSubPathExpr": spec.volume.is_sub_path_expr,
            "resources": spec.resources, "env": spec.env, "envFrom": spec.env_from, "sidecars": spec.sidecars,
            "initContainers": spec.init_containers, "volumes": spec.additional_volumes,
            "noShm": spec.enable_shm_volume.filter(|is_on| !is_on),
            "nodeAffinity": spec.node_affinity, "tolerations": spec.tolerations, "spread": spec.topology_spread_constraints,
            "priority": spec.pod_priority_class_name, "scheduler": spec.scheduler_name, "annotations": spec.pod_annotations,
            "user": spec.spilo_run_as_user, "group": spec.spilo_run_as_group, "fsGroup": spec.spilo_fs_group,
        }))
    }

    fn agent_image(&self) -> Option<&String> {
        self.cluster.annotations().get(AGENT_IMAGE_ANNOTATION)
    }

    /// With the agent's arguments.
    fn process(&self, seat: Seat) -> (Process, Vec<String>) {
        let mut process = Process::new(MAIN, &self.wanted.image)
            .port("postgresql", PORT)
            .port("pg-metrics", PLAIN_PORT)
            .requests("100m", "256Mi")
            // For `kubectl exec … psql`.
            .env("PGHOST", RUN_FOLDER)
            .env("PGUSER", SUPERUSER)
            .env("PGDATA", DATA_FOLDER)
            .mount_claim(VOLUME_FOLDER, &self.claim_name(seat))
            .mount_secret(IDENTITY_FOLDER, &self.own_name("tls"))
            .scratch(RUN_FOLDER)
            .scratch("/tmp");
        let mut arguments = vec!["instance".to_owned(), seat.to_string()];
        arguments.extend(
            self.archive.map(|_| format!("--archive={}", archive_folder(self.cluster, &self.name()))),
        );
        if let Some(tls) = self.own_tls() {
            let path = |folder: &str, file: &str| Path::new(folder).join(file).display().to_string();
            let files = [(&tls.certificate_file, "tls.crt"), (&tls.private_key_file, "tls.key")];
            process = process.mount_secret("/tls", tls.secret_name.trim());
            arguments.push("--certificate".to_owned());
            arguments.extend(files.map(|(file, default)| path("/tls", given(file).unwrap_or(default))));
            if let Some(file) = given(&tls.ca_file) {
                let secret = given(&tls.ca_secret_name);
                process = secret
                    .into_iter()
                    .fold(process, |process, secret| process.mount_secret("/tlsca", secret));
                arguments.push(format!(
                    "--authority={}",
                    path(if secret.is_some() { "/tlsca" } else { "/tls" }, file)
                ));
            }
        }
        (process, arguments)
    }

    fn add_users_parts(&self, pod: &mut PodSpec, left_out: &mut Complaints) {
        let (spec, main) = (&self.cluster.spec, &mut pod.containers[0]);
        main.readiness_probe = Some(pods::probe(PLAIN_PORT, "/readyz", 1, 3));
        main.env_from.clone_from(&spec.env_from);
        let ours = main.env.take().unwrap_or_default().into_iter().chain(names_of_pod());
        main.env = Some(merge(ours.collect(), &spec.env));
        let data = main.volume_mounts.iter_mut().flatten().find(|mount| mount.mount_path == VOLUME_FOLDER);
        let data = data.map(|data| {
            *data = mount(&data.name, VOLUME_FOLDER, &spec.volume.sub_path, spec.volume.is_sub_path_expr);
            data.clone()
        });
        let volumes = pod.volumes.get_or_insert_default();
        if spec.enable_shm_volume != Some(false) {
            let empty_dir = Some(EmptyDirVolumeSource { medium: Some("Memory".into()), size_limit: None });
            volumes.push(Volume { name: "dshm".into(), empty_dir, ..Volume::default() });
            main.volume_mounts.get_or_insert_default().push(mount("dshm", "/dev/shm", &None, None));
        }

        // Without this, a `restricted` namespace would refuse them.
        let confined = main
            .security_context
            .clone()
            .map(|ours| SecurityContext { read_only_root_filesystem: None, ..ours });
        let confine = |container: Container| Container {
            security_context: container.security_context.clone().or(confined.clone()),
            ..container
        };
        let sidecars = spec.sidecars.iter().flatten().enumerate();
        pod.containers.extend(sidecars.map(|(at, sidecar)| confine(self.sidecar(at, sidecar, &data))));
        pod.init_containers
            .get_or_insert_default()
            .extend(spec.init_containers.iter().flatten().cloned().map(confine));

        for added in spec.additional_volumes.iter().flatten() {
            let Some(volume) =
                left_out.absorb(volume(added).map_err(|error| {
                    Error::invalid(error).context(format_args!("the volume {}", added.name))
                }))
            else {
                continue;
            };
            volumes.extend((!volumes.contains(&volume)).then_some(volume));
            let targets = added
                .target_containers
                .clone()
                .filter(|targets| !targets.is_empty())
                .unwrap_or(vec![MAIN.into()]);
            for container in pod
                .containers
                .iter_mut()
                .filter(|it| targets.iter().any(|target| target == "all" || *target == it.name))
            {
                let mount = mount(&added.name, &added.mount_path, &added.sub_path, added.is_sub_path_expr);
                let mounts = container.volume_mounts.get_or_insert_default();
                mounts.retain(|ours| ours.mount_path != mount.mount_path);
                mounts.push(mount);
            }
        }
    }

    fn sidecar(&self, at: usize, sidecar: &Sidecar, data: &Option<VolumeMount>) -> Container {
        let Sidecar { name, image, command, args, env, ports, resources } = sidecar.clone();
        let login = [("POSTGRES_USER", "username"), ("POSTGRES_PASSWORD", "password")].map(|(name, key)| {
            let secret = SecretKeySelector {
                name: login_secret(&self.name(), SUPERUSER),
                key: key.into(),
                optional: None,
            };
            variable(name, EnvVarSource { secret_key_ref: Some(secret), ..EnvVarSource::default() })
        });
        let (name, env) =
            (name.unwrap_or(format!("sidecar-{at}")), Some(merge([names_of_pod(), login].concat(), &env)));
        let resources = Some(lenient(resources.unwrap_or_default()));
        let volume_mounts = Some(Vec::from_iter(data.clone()));
        Container { name, image, command, args, env, ports, resources, volume_mounts, ..Container::default() }
    }
}

/// As Zalando's operator reads them: `0` is unset, a missing request has a default, and a limit is no lower than its request.
fn lenient(ResourceRequirements { requests, limits, claims }: ResourceRequirements) -> ResourceRequirements {
    let amount = |quantity: &Quantity| volume::amount(&quantity.0).unwrap_or(0.0);
    let [mut requests, mut limits] = [requests, limits].map(|all| all.unwrap_or_default());
    [&mut requests, &mut limits].into_iter().for_each(|all| all.retain(|_, it| !["", "0"].contains(&&*it.0)));
    for (name, least) in
        [("cpu", "100m"), ("memory", "100Mi")].into_iter().filter(|(name, _)| !limits.contains_key(*name))
    {
        requests.entry(name.into()).or_insert(Quantity(least.into()));
    }
    for (name, limit) in &mut limits {
        if let Some(request) = requests.get(name).filter(|request| amount(request) > amount(limit)) {
            limit.clone_from(request);
        }
    }
    ResourceRequirements { requests: Some(requests), limits: Some(limits), claims }
}

fn volume(added: &AdditionalVolume) -> Result<Volume> {
    if [VOLUME_FOLDER, RUN_FOLDER, IDENTITY_FOLDER].contains(&added.mount_path.trim_end_matches('/')) {
        return Err(Error::invalid("its mountPath is taken"));
    }
    // Zalando's own example starts the kind with a capital.
    let source = added.volume_source.as_object().into_iter().flatten().map(|(kind, source)| {
        let (first, rest) = kind.split_at_checked(1).unwrap_or((kind, ""));
        (first.to_lowercase() + rest, source.clone())
    });
    let volume: Volume =
        serde_json::from_value(source.chain([("name".into(), json!(added.name))]).collect())?;
    match volume == (Volume { name: added.name.clone(), ..Volume::default() }) {
        true => Err(Error::invalid("its volumeSource is of no kind that Kubernetes has")),
        false => Ok(volume),
    }
}

fn mount(name: &str, path: &str, sub_path: &Option<String>, is_expression: Option<bool>) -> VolumeMount {
    let [sub_path, sub_path_expr] = [false, true]
        .map(|it| given(sub_path).filter(|_| is_expression.unwrap_or(false) == it).map(str::to_owned));
    VolumeMount {
        name: name.into(),
        mount_path: path.into(),
        sub_path,
        sub_path_expr,
        ..VolumeMount::default()
    }
}

/// Ours go first, and win.
fn merge(mut ours: Vec<EnvVar>, theirs: &Option<Vec<EnvVar>>) -> Vec<EnvVar> {
    for variable in theirs.iter().flatten() {
        ours.extend(ours.iter().all(|earlier| earlier.name != variable.name).then(|| variable.clone()));
    }
    ours
}

fn names_of_pod() -> [EnvVar; 2] {
    [("POD_NAME", "metadata.name"), ("POD_NAMESPACE", "metadata.namespace")].map(|(name, path)| {
        let field_ref = Some(ObjectFieldSelector { field_path: path.into(), api_version: None });
        variable(name, EnvVarSource { field_ref, ..EnvVarSource::default() })
    })
}

fn variable(name: &str, source: EnvVarSource) -> EnvVar {
    EnvVar { name: name.into(), value: None, value_from: Some(source) }
}
