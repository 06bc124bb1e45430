//! Making a copy, saving it and going back.

use anyhow::Result;
use clap::Args;
use copies_api::{
    DataContainer, DataContainerSpec, DataReset, DataResetSpec, DataRevision, DataRevisionSpec, Recorded,
};
use windvane::{k8s_openapi::apimachinery::pkg::util::intstr::IntOrString, kube::ResourceExt, names};

use super::session::{Session, Time};

#[derive(Args)]
pub(super) struct Wish {
    /// An image's name or tag, or NAMESPACE/NAME for one that is shared
    #[arg(long)]
    image: String,
    /// One of the engine's settings
    #[arg(long = "set", value_name = "NAME=VALUE", value_parser = setting)]
    settings: Vec<(String, String)>,
    /// A Secret with the admin's password, and perhaps username. Default: one for this copy alone
    #[arg(long, value_name = "SECRET")]
    credentials_secret: Option<String>,
    /// Its pool. Default: the image's
    #[arg(long)]
    pool: Option<String>,
    /// The most that it may hold, such as 50Gi. Default: the image's size and 10Gi
    #[arg(long)]
    size: Option<String>,
}

fn setting(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(name, value)| (name.into(), value.into())).ok_or("give NAME=VALUE")
}

impl Wish {
    pub fn container(self, name: &str, lifetime: Option<Time>) -> DataContainer {
        let Self { image, settings, credentials_secret, pool, size } = self;
        let settings = settings.into_iter().map(|(name, value)| (name, IntOrString::String(value)));
        let (lifetime, settings) = (lifetime.map(|it| it.to_string()), Some(settings.collect()));
        let spec = DataContainerSpec {
            image,
            lifetime,
            settings,
            credentials_secret,
            pool,
            size,
            ..Default::default()
        };
        DataContainer::new(name, spec)
    }
}

/// Oldest first.
pub(super) async fn revisions(session: &Session, container: &str) -> Result<Vec<DataRevision>> {
    let mut revisions = session.list::<DataRevision>().await?;
    revisions.retain(|revision| revision.spec.container == container);
    revisions.sort_by_key(|revision| (revision.first_created(), number(container, &revision.name_any())));
    Ok(revisions)
}

/// Returns the revision's name.
pub(super) async fn save(
    session: &Session,
    container: &str,
    name: Option<String>,
    note: Option<String>,
) -> Result<String> {
    session.get::<DataContainer>(container).await?;
    let all = session.list::<DataRevision>().await?;
    let last = all.iter().filter_map(|revision| number(container, &revision.name_any())).max().unwrap_or(0);
    let name = name.unwrap_or_else(|| format!("{}{}", stem(container), last.saturating_add(1)));
    session.make(&DataRevision::new(&name, DataRevisionSpec { container: container.into(), note })).await?;
    Ok(name)
}

pub(super) async fn reset(
    session: &Session,
    container: &str,
    revision: Option<String>,
    to_image: bool,
) -> Result<()> {
    session.get::<DataContainer>(container).await?;
    let revision = match revision {
        Some(revision) => Some(full_name(session, container, revision).await?),
        None => None,
    };
    let mut reset = DataReset::new("", DataResetSpec { container: container.into(), revision, to_image });
    (reset.metadata.name, reset.metadata.generate_name) = (None, Some(stem(container)));
    let done = session.make(&reset).await?;
    session.discard::<DataReset>(&done.name_any()).await?;
    let loaded = done.status.and_then(|status| status.fields.revision);
    eprintln!("{container} is at {}", loaded.as_ref().map_or("its image", |it| &it.name));
    Ok(())
}

/// A revision may be given by its number alone.
pub(super) async fn full_name(session: &Session, container: &str, given: String) -> Result<String> {
    let is_name = revisions(session, container).await?.iter().any(|revision| revision.name_any() == given);
    Ok(if !is_name && given.parse::<u32>().is_ok() { stem(container) + &given } else { given })
}

fn stem(container: &str) -> String {
    format!("{}-", names::child(container, ""))
}

fn number(container: &str, revision: &str) -> Option<u32> {
    revision.strip_prefix(&stem(container))?.parse().ok()
}
