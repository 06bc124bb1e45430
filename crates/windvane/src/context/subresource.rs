//! Eviction, scale and other subresources.

use http::Method;
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Value, json};

use super::{Context, Site, read::Purpose};
use crate::{
    Error, Key, Kind, Object, Result,
    access::Calls,
    cluster::{Call, Fault},
};

/// A subresource, for `calls(Kind: Subresource)`. Implement it for one that the SDK does not name.
pub trait Subresource {
    /// The last part of its path.
    const NAME: &'static str;
    /// The RBAC verbs that calling it takes.
    const VERBS: &'static [&'static str];
}

/// A Pod's `eviction`. See [`Context::evict`].
pub struct Eviction;

/// A workload's `scale`.
pub struct Scale;

/// The `status` of somebody else's object.
pub struct StatusOf;

impl Subresource for Eviction {
    const NAME: &'static str = "eviction";
    const VERBS: &'static [&'static str] = &["create"];
}

impl Subresource for Scale {
    const NAME: &'static str = "scale";
    const VERBS: &'static [&'static str] = &["get", "patch"];
}

impl Subresource for StatusOf {
    const NAME: &'static str = "status";
    const VERBS: &'static [&'static str] = &["get", "patch"];
}

impl<A> Context<A> {
    /// Evicts a Pod that was read, and none that has since taken its name. While a disruption
    /// budget forbids it, the parent waits, with the reason `EvictionBlocked`.
    pub async fn evict(&self, pod: &Pod) -> Result<()>
    where
        A: Calls<Pod, Eviction>,
    {
        let call = self.subresource(pod, Eviction);
        let eviction = json!({
            "apiVersion": "policy/v1",
            "kind": "Eviction",
            "metadata": {"name": pod.name_any()},
            "deleteOptions": {"preconditions": {"uid": call.uid()?}},
        });
        self.site.confirm_view(Purpose::Delete(call.uid()?)).await?;
        match call.write(|call| call.json(Method::POST, &eviction)).await? {
            Err(fault) if fault.code() == Some(429) => Err(Error::waiting(fault)
                .with_reason("EvictionBlocked")
                .context(format_args!("Pod {}", call.key))),
            Err(fault) if !matches!(fault.code(), Some(404 | 409)) => Err(call.refused(fault)),
            _ => {
                let mut ledger = self.site.pass.ledger();
                ledger.inputs.retain(|input| (&input.kind, &input.key) != (&call.kind, &call.key));
                ledger.deleted.insert(call.uid()?.into());
                Ok(())
            }
        }
    }

    /// A subresource of an object that was read. Its calls are always sent, so make them only when
    /// the object shows that they are needed.
    pub fn subresource<K: Object, S: Subresource>(&self, object: &K, _which: S) -> SubresourceCall<'_>
    where
        A: Calls<K, S>,
    {
        SubresourceCall {
            site: &self.site,
            kind: Kind::of::<K>(),
            key: Key::of(object),
            uid: object.uid(),
            name: S::NAME,
        }
    }
}

/// One subresource of one object. See [`Context::subresource`].
pub struct SubresourceCall<'a> {
    site: &'a Site,
    kind: Kind,
    key: Key,
    uid: Option<String>,
    name: &'static str,
}

impl SubresourceCall<'_> {
    /// Reads it from the API server.
    pub async fn get<T: DeserializeOwned>(&self) -> Result<T> {
        let call = Call::get(&self.kind, &self.site.locate(&self.kind, self.key.clone())?).segment(self.name);
        self.decode(self.site.cluster.server.send(call).await)
    }

    /// Sets fields by a merge patch, in which a list replaces the whole list.
    pub async fn set<T: DeserializeOwned>(&self, fields: super::Fields) -> Result<T> {
        let mut patch: Value = fields.into_value()?;
        patch["metadata"]["uid"] = json!(self.uid()?);
        self.decode(self.write(|call| call.merge_patch(&patch)).await?)
    }

    /// Posts to it, as for a service account's `token`.
    pub async fn create<T: DeserializeOwned>(&self, body: &impl Serialize) -> Result<T> {
        let body = serde_json::to_value(body)?;
        self.decode(self.write(|call| call.json(Method::POST, &body)).await?)
    }

    async fn write(&self, finish: impl FnOnce(Call) -> Call) -> Result<Result<String, Fault>> {
        let Self { site, kind, .. } = self;
        site.pass.check_running()?;
        let key = site.locate(kind, self.key.clone())?;
        let answer = site.cluster.send_write(&key, finish(Call::get(kind, &key).segment(self.name))).await;
        // The answer is not the object, so the cache must ask what has become of that.
        Ok(answer.inspect(|_| site.cluster.sources(kind).doubt(&key)))
    }

    fn uid(&self) -> Result<&str> {
        let missing =
            || Error::invalid(format_args!("{} {} has no UID: pass what was read", self.kind, self.key));
        self.uid.as_deref().ok_or_else(missing)
    }

    fn decode<T: DeserializeOwned>(&self, answer: Result<String, Fault>) -> Result<T> {
        Ok(serde_json::from_str(&answer.map_err(|fault| self.refused(fault))?)?)
    }

    fn refused(&self, fault: Fault) -> Error {
        Error::from(fault).context(format_args!("cannot call {} of {} {}", self.name, self.kind, self.key))
    }
}
