//! Keeping a cluster's address when its Service is created again.
//!
//! Backup tools restore a Service without its cluster IP and node ports. Every kubelet and every kubeconfig has
//! the old address, and a new one would have all Machines replaced.

use std::collections::BTreeMap;

use hosted_cluster_api::ServiceType;
use serde::{Deserialize, Serialize};
use windvane::{kube::api::PropagationPolicy, prelude::*};

use super::{
    Cx,
    objects::{API_SERVER, Objects},
    record::ClusterRecord,
};

/// What the API server has allocated to a Service.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ServiceAddress {
    /// As long as the Service has this UID, an admin may change its node ports.
    service_uid: Option<String>,
    cluster_ip: Option<String>,
    /// By the name of the port.
    node_ports: BTreeMap<String, i32>,
}

impl ServiceAddress {
    fn of(service: &Service) -> Self {
        let spec = service.spec.clone().unwrap_or_default();
        let ports = spec.ports.into_iter().flatten();
        Self {
            service_uid: service.uid(),
            cluster_ip: spec.cluster_ip,
            node_ports: ports.filter_map(|port| port.name.zip(port.node_port)).collect(),
        }
    }

    /// The Service with this address, or `None` if clients do not use an address that can be asked for.
    fn requested(&self, objects: &Objects) -> Option<Service> {
        let mut service = objects.service();
        let spec = service.spec.as_mut()?;
        match objects.cluster.spec.expose.type_ {
            None | Some(ServiceType::ClusterIP) => spec.cluster_ip = Some(self.cluster_ip.clone()?),
            Some(ServiceType::NodePort) => {
                for port in spec.ports.as_mut()? {
                    port.node_port = Some(*self.node_ports.get(port.name.as_ref()?)?);
                }
            }
            Some(ServiceType::LoadBalancer) => return None,
        }
        Some(service)
    }
}

/// Applies the Service, at its recorded address if that is still free.
pub async fn apply(objects: &Objects<'_>, record: &mut ClusterRecord, cx: &Cx) -> Result<Service> {
    let live = cx.child::<Service>((&*objects.namespace, API_SERVER)).await?;
    let live_uid = live.and_then(|service| service.uid());
    let lost = record.address.as_ref().filter(|address| address.service_uid != live_uid);
    let service = match lost.and_then(|address| address.requested(objects)) {
        None => cx.apply(objects.service()).await?,
        Some(requested) => {
            match cx.apply(requested).replace_if_immutable(PropagationPolicy::Background).await {
                Err(error) if error.is_invalid() && error.reason() != "Conflict" => {
                    cx.warning("AddressLost", format_args!("the cluster gets a new address: {error}"));
                    record.update(objects, cx, |record| record.address = None).await?;
                    return Err(Error::poll("its Service is getting a new address", Duration::ZERO));
                }
                applied => applied?,
            }
        }
    };
    record.update(objects, cx, |record| record.address = Some(ServiceAddress::of(&service))).await?;
    Ok(service)
}
