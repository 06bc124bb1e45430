//! What an image's spec asks of its build, and the pod that does it.

use copies_api::{Contents, DataImage, DataRevision, Engine, Source};
use windvane::{
    k8s_openapi::api::core::v1::{
        DownwardAPIVolumeFile, DownwardAPIVolumeSource, ObjectFieldSelector, Volume as PodVolume, VolumeMount,
    },
    prelude::*,
    serde_json::{self, json},
};
use windvane_stateful::{
    agent::{Flags, furnish},
    pods::{self, PodSettings},
    store,
};

use super::Cx;
use crate::{
    engine,
    protocol::{Build, Built, Input, MASK, SOURCE, VOLUME},
    volume::{self, Volume},
};

const DEFAULT_DATABASE: &str = "app";

pub struct Plan<'a> {
    image: &'a DataImage,
    source: Source,
    engine: Engine,
    engine_image: String,
    database: String,
}

impl<'a> Plan<'a> {
    pub fn new(image: &'a DataImage, revision: Option<&DataRevision>) -> Result<Self> {
        let (spec, source) = (&image.spec, image.spec.source.clone().unwrap_or_default());
        match (revision.and_then(|revision| revision.status.as_ref()?.contents.clone()), spec.engine) {
            (Some(saved), Some(given)) if saved.engine != given => {
                Err(Error::invalid("its revision is of another engine: leave engine out"))
            }
            (Some(Contents { engine, engine_image, database, .. }), _) => {
                Ok(Self { image, source, engine, engine_image, database })
            }
            (None, Some(engine)) => {
                let version = spec.version.as_deref().unwrap_or(engine::of(engine).facts().default_version);
                let engine_image =
                    spec.engine_image.clone().unwrap_or_else(|| engine::of(engine).image(version));
                let database = spec.database.clone().unwrap_or(DEFAULT_DATABASE.into());
                Ok(Self { image, source, engine, engine_image, database })
            }
            (None, None) => Err(Error::invalid("give an engine")),
        }
    }

    pub fn contents(self, Built { version, bytes, .. }: Built) -> Contents {
        Contents {
            engine: self.engine,
            version,
            engine_image: self.engine_image,
            database: self.database,
            bytes,
        }
    }

    /// A pod that lacks a volume does not say so in its status.
    pub async fn require_inputs(&self, cx: &Cx) -> Result<()> {
        let mask = self.image.spec.mask.as_ref().and_then(|mask| mask.config_map.as_ref());
        for name in self.source.config_map.iter().chain(mask) {
            cx.require::<ConfigMap>(name).await?;
        }
        if let Some(live) = &self.source.live {
            cx.require::<Secret>(&live.binding_secret).await?;
        }
        Ok(())
    }

    pub fn pod(&self, id: &str, flags: &Flags, volume: &Volume, settings: &PodSettings) -> Result<Pod> {
        let (spec, source, mask) = (&self.image.spec, &self.source, self.image.spec.mask.as_ref());
        let build = Build {
            id: id.into(),
            engine: self.engine,
            database: self.database.clone(),
            input: self.input()?,
            is_masked: mask.is_some(),
        };
        let mut process = Process::new("build", &self.engine_image)
            .requests("100m", "256Mi")
            .scratch("/tmp")
            .mount_claim(VOLUME, &volume.claim);
        for (path, name) in
            [(SOURCE, source.config_map.as_ref()), (MASK, mask.and_then(|it| it.config_map.as_ref()))]
        {
            process = name.into_iter().fold(process, |process, name| process.mount_config_map(path, name));
        }
        if let Some(live) = &source.live {
            process = process.mount_secret(SOURCE, &live.binding_secret);
        }
        let (workload, process) = flags.equip(
            Workload::new(self.image, "build"),
            process,
            &["build", &serde_json::to_string(&build)?],
        )?;
        let workload = match &source.dump {
            Some(dump) => dump.from.attach(workload, process)?,
            None => workload.container(process),
        };
        let workload = workload.pod(|pod| {
            furnish(pod);
            pods::set_resources(pod, spec.resources.as_ref());
        });

        let shape =
            pods::digest(json!({"claim": volume.claim, "resources": spec.resources, "pods": spec.pods}));
        let name = names::child(&self.image.name_any(), &format!("build-{}", &shape[..8]));
        let mut pod = volume::fit(flags.users.pod(workload, &name, settings));
        for (path, script) in
            [(SOURCE, source.script.as_ref()), (MASK, mask.and_then(|it| it.script.as_ref()))]
        {
            script.into_iter().for_each(|script| mount_script(&mut pod, path, script));
        }
        Ok(pod)
    }

    fn input(&self) -> Result<Input> {
        Ok(match &self.source {
            Source { script: Some(_), .. } | Source { config_map: Some(_), .. } => Input::Scripts,
            Source { dump: Some(dump), .. } => {
                store::path(&dump.path).map(|_| Input::Stored(dump.path.clone()))?
            }
            Source { live: Some(live), .. } => Input::Live(live.database.clone()),
            Source { revision: Some(_), .. } => Input::Revision,
            Source { upload: Some(_), .. } => Input::Upload,
            _ => Input::Nothing,
        })
    }
}

/// A folder with one file, which is an annotation of the pod.
fn mount_script(pod: &mut Pod, path: &str, script: &str) {
    let name = path.trim_start_matches('/');
    let key = format!("copies.windvane.dev/{name}");
    let field_ref =
        Some(ObjectFieldSelector { field_path: format!("metadata.annotations['{key}']"), api_version: None });
    let file = DownwardAPIVolumeFile { path: format!("{name}.script"), field_ref, ..Default::default() };
    let downward_api = Some(DownwardAPIVolumeSource { items: Some(vec![file]), default_mode: None });
    pod.annotations_mut().insert(key, script.into());
    let spec = pod.spec.get_or_insert_default();
    spec.volumes.get_or_insert_default().push(PodVolume {
        name: name.into(),
        downward_api,
        ..PodVolume::default()
    });
    let mount = VolumeMount { name: name.into(), mount_path: path.into(), ..VolumeMount::default() };
    spec.containers[0].volume_mounts.get_or_insert_default().push(mount);
}
