//! A machine's bootstrap token, and the approval of its kubelet's certificates.

use std::net::IpAddr;

use hosted_cluster_api::Machine;
use rustls::pki_types::{CertificateSigningRequestDer, pem::PemObject};
use windvane::{
    Credentials,
    k8s_openapi::api::certificates::v1::{CertificateSigningRequest, CertificateSigningRequestSpec},
    kube::{
        self, Api, Client,
        api::{ListParams, Patch},
    },
    prelude::*,
    serde_json::json,
};
use x509_cert::{
    der::{Decode, oid::AssociatedOid},
    ext::pkix::{SubjectAltName, name::GeneralName},
    request::{CertReq, ExtensionReq},
};

use crate::{keys, tenant::PAGE};

/// The group of each token.
pub const JOINERS: &str = "system:bootstrappers:windvane";
const CLIENT: &str = "kubernetes.io/kube-apiserver-client-kubelet";
const SERVING: &str = "kubernetes.io/kubelet-serving";

pub struct Joining<'a> {
    pub machine: &'a Machine,
    /// The machine's `status.id`.
    pub id: String,
    pub client: Client,
}

impl Joining<'_> {
    /// The same for as long as it is not withdrawn.
    pub async fn token(&self) -> Result<String> {
        let (id, name) = self.token_names();
        let secret = match self.tokens().get_opt(&name).await? {
            Some(secret) => secret,
            None => {
                let entries = [
                    ("token-id", id.clone()),
                    ("token-secret", hex::encode(keys::random::<8>()?)),
                    ("usage-bootstrap-authentication", "true".into()),
                    ("auth-extra-groups", JOINERS.into()),
                    ("description", format!("for the machine {}", self.machine.name_any())),
                ];
                let secret = Secret {
                    type_: Some("bootstrap.kubernetes.io/token".into()),
                    ..build::secret(&name, entries)
                };
                self.tokens().create(&Default::default(), &secret).await?
            }
        };
        Ok(format!("{id}.{}", Credentials::from(secret).text("token-secret")?))
    }

    pub async fn withdraw_token(&self) -> Result<()> {
        absent_is_fine(self.tokens().delete(&self.token_names().1, &Default::default()).await)
    }

    /// Returns whether there is a request for a serving certificate, which is the kubelet's last.
    pub async fn approve(&self, addresses: &[String]) -> Result<bool> {
        let (requests, node) =
            (Api::<CertificateSigningRequest>::all(self.client.clone()), self.machine.name_any());
        let (mut page, mut is_serving) = (ListParams::default().limit(PAGE), false);
        loop {
            let listed = requests.list(&page).await?;
            for request in
                listed.items.iter().filter(|it| is_fair(&it.spec, &node, &self.token_names().0, addresses))
            {
                is_serving |= request.spec.signer_name == SERVING;
                if request.status.iter().all(|status| status.conditions.iter().flatten().next().is_none()) {
                    let condition = json!({"type": "Approved", "status": "True", "reason": "MachineMatches"});
                    let version = json!({"resourceVersion": request.resource_version()});
                    let approval =
                        Patch::Merge(json!({"metadata": version, "status": {"conditions": [condition]}}));
                    requests.patch_approval(&request.name_any(), &Default::default(), &approval).await?;
                }
            }
            page.continue_token = listed.metadata.continue_.filter(|token| !token.is_empty());
            if page.continue_token.is_none() {
                return Ok(is_serving);
            }
        }
    }

    fn tokens(&self) -> Api<Secret> {
        Api::namespaced(self.client.clone(), "kube-system")
    }

    /// Its id, and its Secret.
    fn token_names(&self) -> (String, String) {
        let id = names::digest(&self.id)[..6].to_owned();
        let secret = format!("bootstrap-token-{id}");
        (id, secret)
    }
}

pub fn absent_is_fine<T>(answer: Result<T, kube::Error>) -> Result<()> {
    match answer {
        Err(kube::Error::Api(refusal)) if refusal.code == 404 => Ok(()),
        answer => Ok(answer.map(drop)?),
    }
}

/// Whether this machine asks, and only to be itself. With another's address it could pose as the API server. The
/// signer checks the signature, the group and the usages.
fn is_fair(
    request: &CertificateSigningRequestSpec,
    node: &str,
    token_id: &str,
    addresses: &[String],
) -> bool {
    let user = format!("system:node:{node}");
    let asker = match &*request.signer_name {
        CLIENT => format!("system:bootstrap:{token_id}"),
        SERVING => user.clone(),
        _ => return false,
    };
    let is_own = |name: &GeneralName| match name {
        GeneralName::DnsName(name) => name.as_str() == node,
        GeneralName::IpAddress(bytes) => addresses.iter().any(|address| match address.parse() {
            Ok(IpAddr::V4(address)) => address.octets() == bytes.as_bytes(),
            Ok(IpAddr::V6(address)) => address.octets() == bytes.as_bytes(),
            Err(_) => false,
        }),
        _ => false,
    };
    request.username == Some(asker)
        && read(&request.request.0)
            .is_ok_and(|(common, others)| common == [user.into_bytes()] && others.iter().all(is_own))
}

/// A request's common names, and its other names.
fn read(pem: &[u8]) -> Result<(Vec<Vec<u8>>, Vec<GeneralName>)> {
    let info =
        CertReq::from_der(&CertificateSigningRequestDer::from_pem_slice(pem)?).map_err(Error::failed)?.info;
    let parts = info.subject.0.iter().flat_map(|part| part.0.iter());
    let common = parts
        .filter(|part| part.oid == x509_cert::der::oid::db::rfc4519::CN)
        .map(|part| part.value.value().to_vec());
    let mut others = Vec::new();
    for value in
        info.attributes.iter().filter(|it| it.oid == ExtensionReq::OID).flat_map(|it| it.values.iter())
    {
        let extensions = value.decode_as::<Vec<x509_cert::ext::Extension>>().map_err(Error::failed)?;
        for extension in extensions.iter().filter(|it| it.extn_id == SubjectAltName::OID) {
            others
                .extend(SubjectAltName::from_der(extension.extn_value.as_bytes()).map_err(Error::failed)?.0);
        }
    }
    Ok((common.collect(), others))
}

#[cfg(test)]
mod tests {
    use windvane::k8s_openapi::ByteString;

    use super::*;

    #[test]
    fn a_machine_gets_a_certificate_only_as_itself() {
        let is_approved = |signer: &str, asker: &str, name: &str, hosts: &[&str]| {
            let mut params =
                rcgen::CertificateParams::new(Vec::from_iter(hosts.iter().map(|it| it.to_string()))).unwrap();
            params.distinguished_name.push(rcgen::DnType::CommonName, name);
            let pem = params.serialize_request(&rcgen::KeyPair::generate().unwrap()).unwrap().pem().unwrap();
            let request = CertificateSigningRequestSpec {
                request: ByteString(pem.into()),
                signer_name: signer.into(),
                username: Some(asker.into()),
                ..Default::default()
            };
            is_fair(&request, "a", "abc123", &["10.0.0.5".into()])
        };
        let (token, node) = ("system:bootstrap:abc123", "system:node:a");
        assert!(
            is_approved(CLIENT, token, node, &[]) && is_approved(SERVING, node, node, &["a", "10.0.0.5"])
        );
        assert!(!is_approved(CLIENT, token, "system:node:b", &[]));
        assert!(!is_approved(CLIENT, "system:bootstrap:other1", node, &[]));
        assert!(!is_approved("kubernetes.io/kube-apiserver-client", token, node, &[]));
        assert!(!is_approved(SERVING, token, node, &["a"]));
        assert!(!is_approved(SERVING, node, node, &["a", "10.96.0.1"]));
        assert!(!is_approved(SERVING, node, node, &["kubernetes"]));
    }
}
