//! A private certificate authority, and certificates that renew themselves.
//!
//! Nothing is recorded about a certificate. It is kept for as long as a peer would still accept it,
//! now and half a life from now, under every name that it needs.

use std::{path::Path, sync::Arc, time::Duration};

use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose,
};
use rustls::{
    ClientConfig, RootCertStore, ServerConfig,
    client::{verify_server_cert_signed_by_trust_anchor, verify_server_name},
    crypto::CryptoProvider,
    pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime, pem::PemObject},
    server::{ParsedCertificate, WebPkiClientVerifier, danger::ClientCertVerifier},
};
use windvane::{Context, Credentials, Error, Key, Result, access::Owns, jiff::Timestamp, prelude::Secret};

const DAY: Duration = Duration::from_secs(24 * 3600);
/// So a database goes on for at least half a year with no operator.
const LIFE: Duration = DAY.saturating_mul(365);
/// A new authority must reach every client at once, so this one is made to outlast its cluster.
const AUTHORITY_LIFE: Duration = LIFE.saturating_mul(50);
/// For machines whose clocks are behind ours.
const BACKDATING: Duration = DAY;

/// The keys of an [`Identity`] in a Secret, each after a prefix.
const KEYS: [&str; 3] = ["ca.crt", "tls.crt", "tls.key"];

/// Who signs certificates. Its own certificate and key are among a cluster's credentials.
pub struct Authority {
    /// It must never change.
    pub name: &'static str,
    /// Where the Secret has its certificate and its key.
    pub keys: [&'static str; 2],
}

/// Whom a certificate is for. With `hosts` it is a server's as well as a client's.
pub struct Subject<'a> {
    /// The common name.
    pub name: &'a str,
    /// The organization, which Kubernetes takes as a group.
    pub group: Option<&'a str>,
    /// Addresses, and DNS names, which may start with `*.`.
    pub hosts: &'a [String],
}

/// One side of mutual TLS, as PEM.
#[derive(Clone, PartialEq)]
pub struct Identity {
    /// Whom it trusts.
    pub authority: String,
    /// What it shows.
    pub certificate: String,
    /// The certificate's private key.
    pub key: String,
}

impl Authority {
    /// One that is kept as `ca.crt` and `ca.key`.
    pub const fn new(name: &'static str) -> Self {
        Self { name, keys: ["ca.crt", "ca.key"] }
    }

    /// A new certificate and key, for [`generate`](windvane::EnsureCredentials::generate).
    pub fn generate(&self, now: Timestamp) -> Result<[Vec<u8>; 2]> {
        let key = new_key()?;
        let certificate = lasting(authority_params(self.name), now, AUTHORITY_LIFE).self_signed(&key)?;
        Ok([certificate.pem().into(), key.serialize_pem().into()])
    }

    /// [Renews](Self::renew) the identity that a child Secret has under a prefix. The caller applies that Secret.
    pub async fn keep(
        &self,
        cx: &Context<impl Owns<Secret>>,
        credentials: &Credentials,
        secret: impl Into<Key>,
        prefix: &str,
        subject: &Subject<'_>,
    ) -> Result<Identity> {
        let current =
            cx.child::<Secret>(secret).await?.and_then(|secret| Identity::from_secret(&secret, prefix));
        self.renew(credentials, current, subject, cx.now())
    }

    /// `current` if it is still good for `subject`, or else a new one.
    pub fn renew(
        &self,
        credentials: &Credentials,
        current: Option<Identity>,
        subject: &Subject,
        now: Timestamp,
    ) -> Result<Identity> {
        let own = [credentials.text(self.keys[0])?, credentials.text(self.keys[1])?];
        let current = current.map(|current| Identity { authority: own[0].into(), ..current });
        match current.filter(|current| current.check(subject, now).is_ok()) {
            Some(current) => Ok(current),
            None => self.issue(own, subject, now).map_err(|error| {
                Error::invalid(format_args!(
                    "the authority of {} is not the one that was made: {error}",
                    self.name
                ))
            }),
        }
    }

    fn issue(&self, [authority, own_key]: [&str; 2], subject: &Subject, now: Timestamp) -> Result<Identity> {
        let mut params = lasting(CertificateParams::new(subject.hosts)?, now, LIFE);
        params.distinguished_name.push(DnType::CommonName, subject.name);
        subject
            .group
            .into_iter()
            .for_each(|group| params.distinguished_name.push(DnType::OrganizationName, group));
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ClientAuth];
        params
            .extended_key_usages
            .extend((!subject.hosts.is_empty()).then_some(ExtendedKeyUsagePurpose::ServerAuth));
        params.use_authority_key_identifier_extension = true;
        let (key, issuer) =
            (new_key()?, Issuer::new(authority_params(self.name), KeyPair::from_pem(own_key)?));
        let certificate = params.signed_by(&key, &issuer)?.pem();
        let issued = Identity { authority: authority.into(), certificate, key: key.serialize_pem() };
        // Or one that does not pass would be issued again in every pass.
        issued.check(subject, now).map(|()| issued)
    }
}

impl Identity {
    /// From `<prefix>ca.crt`, `<prefix>tls.crt` and `<prefix>tls.key`, if all are there.
    pub fn from_secret(secret: &Secret, prefix: &str) -> Option<Self> {
        let value =
            |key| String::from_utf8(secret.data.as_ref()?.get(&format!("{prefix}{key}"))?.0.clone()).ok();
        let [authority, certificate, key] = KEYS.map(value);
        Some(Self { authority: authority?, certificate: certificate?, key: key? })
    }

    /// The same from a mounted Secret.
    pub fn from_folder(folder: impl AsRef<Path>, prefix: &str) -> Result<Self> {
        let [authority, certificate, key] = KEYS.map(|key| {
            let file = folder.as_ref().join(format!("{prefix}{key}"));
            std::fs::read_to_string(&file).map_err(|error| Error::from(error).context(file.display()))
        });
        Ok(Self { authority: authority?, certificate: certificate?, key: key? })
    }

    /// What to put in a Secret.
    pub fn entries(&self, prefix: &str) -> impl Iterator<Item = (String, String)> {
        let values = [&self.authority, &self.certificate, &self.key];
        KEYS.into_iter().zip(values).map(move |(key, value)| (format!("{prefix}{key}"), value.clone()))
    }

    /// For connecting.
    pub fn client(&self) -> Result<ClientConfig> {
        let builder =
            ClientConfig::builder_with_provider(provider()).with_safe_default_protocol_versions()?;
        Ok(builder
            .with_root_certificates(self.roots()?)
            .with_client_auth_cert(vec![self.der()?], self.private()?)?)
    }

    /// For connecting without presenting the certificate.
    pub fn anonymous_client(&self) -> Result<ClientConfig> {
        let builder =
            ClientConfig::builder_with_provider(provider()).with_safe_default_protocol_versions()?;
        Ok(builder.with_root_certificates(self.roots()?).with_no_client_auth())
    }

    /// For accepting only those who have a certificate of the same authority.
    pub fn server(&self) -> Result<ServerConfig> {
        let builder =
            ServerConfig::builder_with_provider(provider()).with_safe_default_protocol_versions()?;
        Ok(builder
            .with_client_cert_verifier(self.doorman()?)
            .with_single_cert(vec![self.der()?], self.private()?)?)
    }

    fn check(&self, subject: &Subject, now: Timestamp) -> Result<()> {
        let [now, later] = [Duration::ZERO, LIFE / 2]
            .map(|on| UnixTime::since_unix_epoch(now.as_duration().unsigned_abs() + on));
        // This compares the key with the certificate.
        self.client()?;
        let (certificate, doorman) = (self.der()?, self.doorman()?);
        for time in [now, later] {
            doorman.verify_client_cert(&certificate, &[], time)?;
        }
        let parsed = ParsedCertificate::try_from(&certificate)?;
        if !subject.hosts.is_empty() {
            let algorithms = provider().signature_verification_algorithms.all;
            verify_server_cert_signed_by_trust_anchor(&parsed, &*self.roots()?, &[], later, algorithms)?;
        }
        for host in subject.hosts {
            verify_server_name(&parsed, &ServerName::try_from(host.replace('*', "any"))?)?;
        }
        Ok(())
    }

    fn doorman(&self) -> Result<Arc<dyn ClientCertVerifier>> {
        Ok(WebPkiClientVerifier::builder_with_provider(self.roots()?, provider()).build()?)
    }

    fn roots(&self) -> Result<Arc<RootCertStore>> {
        let mut roots = RootCertStore::empty();
        roots.add(CertificateDer::from_pem_slice(self.authority.as_bytes())?)?;
        Ok(roots.into())
    }

    fn der(&self) -> Result<CertificateDer<'static>> {
        Ok(CertificateDer::from_pem_slice(self.certificate.as_bytes())?)
    }

    fn private(&self) -> Result<PrivateKeyDer<'static>> {
        Ok(PrivateKeyDer::from_pem_slice(self.key.as_bytes())?)
    }
}

#[allow(deprecated, reason = "kube uses ring, and a second provider beside it makes rustls panic")]
pub(crate) fn provider() -> Arc<CryptoProvider> {
    rustls::crypto::ring::default_provider().into()
}

/// Go checks a signature by rcgen's default, P-384, many times more slowly.
fn new_key() -> Result<KeyPair> {
    Ok(KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)?)
}

fn authority_params(name: &str) -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name.push(DnType::CommonName, name);
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    params
}

fn lasting(mut params: CertificateParams, now: Timestamp, life: Duration) -> CertificateParams {
    let now = rcgen::date_time_ymd(1970, 1, 1) + now.as_duration().unsigned_abs();
    (params.not_before, params.not_after) = (now - BACKDATING, now + life);
    params
}

#[cfg(test)]
mod tests {
    use windvane::build;

    use super::*;

    const AUTHORITY: Authority = Authority::new("a");

    fn credentials(now: Timestamp) -> Credentials {
        build::secret("ca", AUTHORITY.keys.into_iter().zip(AUTHORITY.generate(now).unwrap())).into()
    }

    #[test]
    fn a_certificate_is_kept_until_half_its_life_has_passed_or_it_no_longer_fits() {
        let now = Timestamp::now();
        let (ours, theirs) = (credentials(now), credentials(now));
        let hosts = ["*.db.svc".to_owned(), "other.svc".to_owned()];
        let renew = |credentials, current, hosts, days| {
            AUTHORITY
                .renew(credentials, current, &Subject { name: "db", group: None, hosts }, now + DAY * days)
                .unwrap()
        };
        let first = renew(&ours, None, &hosts[..1], 0);
        let is_kept =
            |credentials, hosts, days| renew(credentials, Some(first.clone()), hosts, days) == first;
        assert!(is_kept(&ours, &hosts[..1], 182));
        assert!(!is_kept(&ours, &hosts[..1], 183));
        assert!(!is_kept(&ours, &hosts, 0));
        let early = renew(&ours, None, &hosts[..1], 30);
        assert!(renew(&ours, Some(early.clone()), &hosts[..1], 0) != early);
        assert!(!is_kept(&theirs, &hosts[..1], 0));

        let mismatched = Identity { key: new_key().unwrap().serialize_pem(), ..first.clone() };
        assert!(renew(&ours, Some(mismatched), &hosts[..1], 0).certificate != first.certificate);
    }

    #[test]
    fn an_authority_with_the_wrong_key_is_refused() {
        let now = Timestamp::now();
        let (one, other) = (credentials(now), credentials(now));
        let mixed = build::secret(
            "ca",
            [("ca.crt", one.text("ca.crt").unwrap()), ("ca.key", other.text("ca.key").unwrap())],
        );
        let error = AUTHORITY
            .renew(&mixed.into(), None, &Subject { name: "db", group: None, hosts: &[] }, now)
            .err()
            .unwrap();
        assert_eq!(error.reason(), "Invalid");
    }
}
