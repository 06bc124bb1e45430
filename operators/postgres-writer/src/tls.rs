//! libpq's `sslmode` and certificate settings, on rustls.

use std::sync::Arc;

use rustls::{
    ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme,
    client::{
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
        verify_server_cert_signed_by_trust_anchor, verify_server_name,
    },
    crypto::{WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature_with_raw_key},
    pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime, pem::PemObject},
    server::ParsedCertificate,
};
use tokio_postgres::config::SslMode;
use tokio_postgres_rustls::MakeRustlsConnect;
use windvane::{Error, Result};
use x509_cert::{
    Certificate,
    der::{Decode, Encode},
};

use crate::connection::Parameters;

/// Takes out the TLS parameters, most of which tokio-postgres does not know.
pub(crate) fn take_from(parameters: &mut Parameters) -> Result<(SslMode, MakeRustlsConnect)> {
    let [mode, root, certificate, key] =
        ["sslmode", "sslrootcert", "sslcert", "sslkey"].map(|name| parameters.remove(name));
    let is_system = root.as_deref() == Some("system");
    let mode = mode.as_deref().unwrap_or(if is_system { "verify-full" } else { "prefer" });
    let wire = match mode {
        "disable" => SslMode::Disable,
        "allow" | "prefer" => SslMode::Prefer,
        "require" | "verify-ca" | "verify-full" => SslMode::Require,
        _ => {
            return Err(Error::invalid(
                "sslmode must be disable, allow, prefer, require, verify-ca or verify-full",
            ));
        }
    };
    let checks_name = mode == "verify-full";
    // As in libpq, a root certificate that is given is always used.
    let roots = match root.filter(|_| !is_system) {
        Some(file) => Some(certificates("sslrootcert", &file)?),
        None if checks_name => Some(rustls_native_certs::load_native_certs().certs),
        None if is_system || mode == "verify-ca" => {
            return Err(Error::invalid(format_args!(
                "sslmode={mode} with the system's roots would trust any public certificate: \
                 name a file in sslrootcert, or use verify-full"
            )));
        }
        None => None,
    };

    #[allow(deprecated, reason = "kube uses ring, and a second provider beside it makes rustls panic")]
    let provider = rustls::crypto::ring::default_provider();
    let verifier =
        Arc::new(Verifier { roots, checks_name, algorithms: provider.signature_verification_algorithms });
    let builder =
        ClientConfig::builder_with_provider(provider.into()).with_safe_default_protocol_versions()?;
    let builder = builder.dangerous().with_custom_certificate_verifier(verifier);
    let mut config = match (certificate, key) {
        (None, None) => builder.with_no_client_auth(),
        (Some(certificate), Some(key)) => {
            let private =
                PrivateKeyDer::from_pem_file(&key).map_err(|error| unreadable("sslkey", &key, error))?;
            builder.with_client_auth_cert(certificates("sslcert", &certificate)?, private)?
        }
        _ => return Err(Error::invalid("sslcert and sslkey must be given together")),
    };
    config.alpn_protocols = vec![b"postgresql".to_vec()];
    Ok((wire, MakeRustlsConnect::new(config)))
}

fn certificates(setting: &str, file: &str) -> Result<Vec<CertificateDer<'static>>> {
    match CertificateDer::pem_file_iter(file).and_then(Iterator::collect::<Result<Vec<_>, _>>) {
        Ok(all) if all.is_empty() => Err(unreadable(setting, file, "it holds no PEM certificate")),
        all => all.map_err(|error| unreadable(setting, file, error)),
    }
}

fn unreadable(setting: &str, file: &str, cause: impl std::fmt::Display) -> Error {
    Error::invalid(format_args!("cannot read {setting} {file}: {cause}"))
}

/// Checks as much of the server's certificate as `sslmode` asks for.
#[derive(Debug)]
struct Verifier {
    roots: Option<Vec<CertificateDer<'static>>>,
    checks_name: bool,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        end_entity: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        server_name: &ServerName<'_>,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        if let Some(roots) = &self.roots {
            let certificate = ParsedCertificate::try_from(end_entity)?;
            // A self-signed certificate that is given as the root is trusted as it is, as by libpq.
            if !roots.contains(end_entity) {
                let mut store = RootCertStore::empty();
                store.add_parsable_certificates(roots.iter().cloned());
                verify_server_cert_signed_by_trust_anchor(
                    &certificate,
                    &store,
                    intermediates,
                    now,
                    self.algorithms.all,
                )?;
            }
            if self.checks_name {
                verify_server_name(&certificate, server_name)?;
            }
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        // By the bare key, since rustls parses no X.509 v1 certificate, and many servers have one.
        let key = Certificate::from_der(certificate)
            .and_then(|parsed| parsed.tbs_certificate.subject_public_key_info.to_der());
        let key = key.map_err(|_| rustls::CertificateError::BadEncoding)?;
        verify_tls13_signature_with_raw_key(message, &key.into(), signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
