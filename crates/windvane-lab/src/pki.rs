//! Throwaway certificate authorities.

use std::path::PathBuf;

use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DistinguishedName, DnType, ExtendedKeyUsagePurpose,
    IsCa, KeyPair, KeyUsagePurpose,
};

use crate::{Result, group::Group};

pub(crate) struct Authority {
    issuer: CertifiedIssuer<'static, KeyPair>,
}

/// A certificate and its key, as PEM.
pub(crate) struct Identity {
    pub certificate: String,
    pub key: String,
}

/// Where an [`Identity`] was written.
pub(crate) struct IdentityFiles {
    pub certificate: PathBuf,
    pub key: PathBuf,
}

impl Authority {
    pub fn new(name: &str) -> Result<Self> {
        let mut params = CertificateParams::default();
        params.distinguished_name = subject(name, None);
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::DigitalSignature];
        Ok(Self { issuer: CertifiedIssuer::self_signed(params, new_key()?)? })
    }

    pub fn certificate(&self) -> String {
        self.issuer.pem()
    }

    /// Issues a certificate that serves 127.0.0.1, and that names `user` when shown by a client.
    pub fn issue(&self, user: &str, group: Option<&str>) -> Result<Identity> {
        self.issue_for(&["127.0.0.1"], user, group)
    }

    pub fn issue_for(&self, hosts: &[&str], user: &str, group: Option<&str>) -> Result<Identity> {
        let mut params = CertificateParams::new(hosts.iter().map(ToString::to_string).collect::<Vec<_>>())?;
        params.distinguished_name = subject(user, group);
        params.use_authority_key_identifier_extension = true;
        params.extended_key_usages =
            vec![ExtendedKeyUsagePurpose::ServerAuth, ExtendedKeyUsagePurpose::ClientAuth];
        let key = new_key()?;
        Ok(Identity { certificate: params.signed_by(&key, &self.issuer)?.pem(), key: key.serialize_pem() })
    }
}

impl Identity {
    pub fn write(&self, group: &Group, name: &str) -> Result<IdentityFiles> {
        Ok(IdentityFiles {
            certificate: group.write(&format!("{name}.crt"), &self.certificate)?,
            key: group.write(&format!("{name}.key"), &self.key)?,
        })
    }
}

fn subject(name: &str, organization: Option<&str>) -> DistinguishedName {
    let mut subject = DistinguishedName::new();
    subject.push(DnType::CommonName, name);
    if let Some(organization) = organization {
        subject.push(DnType::OrganizationName, organization);
    }
    subject
}

/// The API server checks a client's certificate at each request. With rcgen's default, P-384, that
/// takes a seventh of its time.
pub(crate) fn new_key() -> Result<KeyPair, rcgen::Error> {
    KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)
}
