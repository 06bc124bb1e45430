//! Moving a node's pods away.

use windvane::{
    kube::{
        self, Api, Client,
        api::{ListParams, Patch},
    },
    prelude::*,
    serde_json::json,
};
use windvane_stateful::pods::PodReading;

use super::joining::absent_is_fine;
use crate::{teardown::Drain, tenant::PAGE};

const AGAIN: Duration = Duration::from_secs(1);

/// Returns once the node has no pods but those that belong to it.
pub async fn drain(client: Client, node: &str, how: Drain) -> Result<()> {
    let cordon = Patch::Merge(json!({"spec": {"unschedulable": true}}));
    absent_is_fine(Api::<Node>::all(client.clone()).patch(node, &Default::default(), &cordon).await)?;
    let mut page = ListParams::default().fields(&format!("spec.nodeName={node}")).limit(PAGE);
    let mut obstacles = Vec::new();
    loop {
        let listed = Api::<Pod>::all(client.clone()).list(&page).await?;
        for pod in listed.items {
            let is_fixed =
                pod.owner_references().iter().any(|owner| ["DaemonSet", "Node"].contains(&&*owner.kind));
            if is_fixed || pod.has_finished() || pod.is_deleted() && how.is_node_lost {
                continue;
            }
            let (namespace, name) = (pod.namespace().unwrap_or_default(), pod.name_any());
            let pods = Api::<Pod>::namespaced(client.clone(), &namespace);
            let answer = if pod.is_deleted() {
                Ok(())
            } else if how.respects_budgets {
                pods.evict(&name, &Default::default()).await.map(drop)
            } else {
                pods.delete(&name, &Default::default()).await.map(drop)
            };
            match answer {
                Err(kube::Error::Api(refusal)) if refusal.code != 404 => {
                    obstacles.insert(0, format!("pod {namespace}/{name}: {}", refusal.message));
                }
                answer => absent_is_fine(answer).map(|()| obstacles.push("its pods are stopping".into()))?,
            }
        }
        page.continue_token = listed.metadata.continue_.filter(|token| !token.is_empty());
        if page.continue_token.is_none() {
            return obstacles
                .first()
                .map_or(Ok(()), |why| Err(Error::poll(why, AGAIN).with_reason("Draining")));
        }
    }
}
