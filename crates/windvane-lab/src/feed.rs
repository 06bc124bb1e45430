//! The simplest watch that never misses an object: it starts over from the present on any trouble.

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
    let api = Api::<K>::all(client.clone());
    let watches = stream::repeat(api).then(|api| async move {
        loop {
            match api.watch(&Default::default(), "0").await {
                Ok(events) => return events,
                Err(_) => tokio::time::sleep(RETRY).await,
            }
        }
    });
    watches.flatten().filter_map(|event| async move {
        match event {
            Ok(WatchEvent::Added(object) | WatchEvent::Modified(object)) => Some(object),
            _ => None,
        }
    })
}
