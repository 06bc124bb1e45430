//! The simplest watch that never misses an object: it starts over from a list on any trouble.

use std::{fmt::Debug, time::Duration};

use futures::{Stream, StreamExt, stream};
use k8s_openapi::serde::de::DeserializeOwned;
use kube::{Api, Client, Resource, api::WatchEvent};

const RETRY: Duration = Duration::from_millis(200);

/// Every object of a kind that exists, and then each one that is made or changed, for ever.
pub(crate) fn objects<K>(client: &Client) -> impl Stream<Item = K> + use<K>
where
    K: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug + Send + 'static,
{
    let rounds = stream::repeat(Api::<K>::all(client.clone())).enumerate().then(|(round, api)| async move {
        if round > 0 {
            tokio::time::sleep(RETRY).await;
        }
        // A watch from version 0 would need no list, but with etcd 3.4 it fails in mid-stream.
        let list = api.list(&Default::default()).await.ok()?;
        let events = api.watch(&Default::default(), list.metadata.resource_version.as_deref()?).await.ok()?;
        let written = events.filter_map(|event| async move {
            match event {
                Ok(WatchEvent::Added(object) | WatchEvent::Modified(object)) => Some(object),
                _ => None,
            }
        });
        Some(stream::iter(list.items).chain(written))
    });
    rounds.filter_map(std::future::ready).flatten()
}
