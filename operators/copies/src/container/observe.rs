//! Reading what a container is of, and what is asked of it.

use copies_api::{DataContainer, DataImage, DataReset, DataRevision, Origin, Phase, Recorded, Reference};
use windvane::prelude::*;

use super::{
    Cx,
    plan::{Queue, Request, Wish},
};
use crate::{link::unready, record};

const REVISIONS: Index<DataRevision> =
    Index::new("container", |revision| vec![revision.spec.container.clone()]);
const RESETS: Index<DataReset> = Index::new("container", |reset| vec![reset.spec.container.clone()]);

pub fn revisions(container: &DataContainer) -> Query<DataRevision> {
    Query::all().indexed(&REVISIONS, &container.name_any())
}

pub fn resets(container: &DataContainer) -> Query<DataReset> {
    Query::all().indexed(&RESETS, &container.name_any())
}

pub async fn queue(container: &DataContainer, cx: &Cx, afresh: bool) -> Result<Queue> {
    let (revisions, resets) = (revisions(container), resets(container));
    let (revisions, resets) = match afresh {
        true => tokio::try_join!(cx.fetch_list(revisions), cx.fetch_list(resets))?,
        false => tokio::try_join!(cx.list(revisions), cx.list(resets))?,
    };
    let saves = revisions.iter().filter(|revision| !revision.is_deleted()).map(|revision| {
        let status = revision.status.clone().unwrap_or_default().fields;
        (request(revision, Wish::Save), status.phase, status.container_uid)
    });
    let resets = resets.iter().filter(|reset| !reset.is_deleted()).map(|reset| {
        let unnamed = if reset.spec.to_image { Wish::ToImage } else { Wish::Reset };
        let status = reset.status.clone().unwrap_or_default().fields;
        (
            request(reset, reset.spec.revision.clone().map_or(unnamed, Wish::Load)),
            status.phase,
            status.container_uid,
        )
    });

    let id = record::id(container, cx);
    let mut queue = Queue::default();
    for (request, phase, given_to) in saves.chain(resets) {
        if given_to.is_some_and(|given_to| given_to != id) {
            continue;
        }
        match phase {
            Phase::Running => queue.requests.push(request),
            Phase::Succeeded if request.wish == Wish::Save => queue.revisions.push(request.object),
            _ => {}
        }
    }
    Ok(queue)
}

fn request(object: &impl Recorded, wish: Wish) -> Request {
    Request {
        object: Reference { name: object.name_any(), uid: object.record_id() },
        created: object.first_created().map_or(0, |time| time.0.as_second()),
        wish,
        is_accepted: record::is_saved(object),
    }
}

/// The image that the container's name or tag means now.
pub async fn origin(container: &DataContainer, cx: &Cx) -> Result<Origin> {
    let (own, wanted) = (container.namespace().unwrap_or_default(), &container.spec.image);
    let (namespace, name) = wanted.split_once('/').unwrap_or((&own, wanted));
    let mut images = cx.list(Query::<DataImage>::all().in_namespace(namespace)).await?;
    images.retain(|image| {
        !image.is_deleted()
            && (namespace == own || image.spec.shared_with.iter().flatten().any(|it| *it == own))
    });

    let tagged = images.iter().filter(|image| image.spec.tags.iter().flatten().any(|tag| tag == name));
    let newest = tagged.max_by_key(|image| (built(image).is_some(), image.first_created(), image.name_any()));
    // One answer for both, or names could be guessed.
    let absent = || match namespace == own {
        true => format!("no DataImage has the name or the tag {name}"),
        false => format!("namespace {namespace} shares no DataImage {name} with this one"),
    };
    let image = images.iter().find(|image| image.name_any() == name).or(newest);
    let image = image.ok_or_else(|| Error::waiting(absent()).with_reason("InputMissing"))?;
    built(image).ok_or_else(|| match image.status.as_ref().and_then(|status| status.failure.as_ref()) {
        Some(_) => Error::invalid(format_args!("DataImage {} has failed", image.name_any())),
        // Its message may quote its data.
        None if namespace != own => Error::waiting(format_args!("DataImage {wanted} is being built")),
        None => unready(image),
    })
}

fn built(image: &DataImage) -> Option<Origin> {
    let status = image.status.as_ref().filter(|status| status.phase == Phase::Succeeded)?;
    Some(Origin {
        namespace: image.namespace()?,
        name: image.name_any(),
        uid: image.record_id(),
        pool: status.pool.clone()?,
        contents: status.contents.clone()?,
    })
}
