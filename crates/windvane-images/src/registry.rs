//! Pushing and pulling, with the credentials that Docker would use.

use docker_credential::{CredentialRetrievalError, DockerCredential};
use oci_client::{
    Client, Reference,
    client::{ClientConfig, ClientProtocol},
    manifest::{IMAGE_MANIFEST_MEDIA_TYPE, ImageIndexEntry},
    secrets::RegistryAuth,
};
use windvane_lab::image::{Image, MANIFEST, digest, host_architecture};

use crate::{Error, Result};

/// An image's name in full, as a node knows it: `redis` is `docker.io/library/redis:latest`. A digest takes the
/// place of the tag.
pub fn full_name(name: &str) -> Result<String> {
    let name = parse(name)?;
    Ok(name.digest().map_or_else(|| name.whole(), |digest| name.clone_with_digest(digest.into()).whole()))
}

/// Pushes an image under this name.
pub async fn push(image: &Image, name: &str) -> Result<()> {
    let (client, reference, auth) = connect(name)?;
    client.auth(&reference, &auth, oci_client::RegistryOperation::Push).await?;
    for blob in &image.blobs {
        client.push_blob(&reference, blob.clone(), &digest(blob)).await?;
    }
    let media_type = image
        .media_type
        .parse()
        .map_err(|_| Error::Unfit(format!("{:?} is not a media type", image.media_type)))?;
    Ok(client.push_manifest_raw(&reference, image.manifest.clone(), media_type).await.map(drop)?)
}

/// Pulls an image for Linux on this machine's architecture. Each part is checked against its digest.
pub async fn pull(name: &str) -> Result<Image> {
    let (client, reference, auth) = connect(name)?;
    let (manifest, manifest_digest) = client.pull_image_manifest(&reference, &auth).await?;
    let exact = reference.clone_with_digest(manifest_digest);
    let (bytes, _) = client.pull_manifest_raw(&exact, &auth, &[MANIFEST, IMAGE_MANIFEST_MEDIA_TYPE]).await?;
    let mut blobs = Vec::new();
    for part in [&manifest.config].into_iter().chain(&manifest.layers) {
        client.pull_blob(&reference, part, blobs.push_mut(Vec::new())).await?;
    }
    Ok(Image::new(bytes.into(), manifest.media_type.as_deref().unwrap_or(MANIFEST), blobs))
}

fn parse(name: &str) -> Result<Reference> {
    name.parse().map_err(|error| Error::Unfit(format!("{name:?} is not the name of an image: {error}")))
}

fn connect(name: &str) -> Result<(Client, Reference, RegistryAuth)> {
    let reference = parse(name)?;
    // This fails only if a provider is installed already.
    #[allow(deprecated, reason = "kube uses ring, and a second provider beside it makes rustls panic")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    let is_loopback = matches!(reference.registry().split(':').next(), Some("localhost" | "127.0.0.1"));
    let for_this_machine = |entries: &[ImageIndexEntry]| {
        let fits = |entry: &&ImageIndexEntry| {
            let platform =
                entry.platform.as_ref().map(|platform| format!("{}/{}", platform.os, platform.architecture));
            platform == Some(format!("linux/{}", host_architecture()))
        };
        entries.iter().find(fits).map(|entry| entry.digest.clone())
    };
    let config = ClientConfig {
        protocol: if is_loopback { ClientProtocol::Http } else { ClientProtocol::Https },
        platform_resolver: Some(Box::new(for_this_machine)),
        ..ClientConfig::default()
    };
    Ok((Client::try_from(config)?, reference.clone(), credentials(reference.registry())?))
}

fn credentials(registry: &str) -> Result<RegistryAuth> {
    use CredentialRetrievalError::{ConfigNotFound, ConfigReadError, HelperFailure, NoCredentialConfigured};

    // Docker keeps its own registry's under this old name.
    let server = if registry == "docker.io" { "https://index.docker.io/v1/" } else { registry };
    let unfit = |why: &dyn std::fmt::Display| {
        Error::Unfit(format!("cannot get Docker's credentials for {registry}: {why}"))
    };
    let folder = std::env::var_os("DOCKER_CONFIG")
        .map(Into::into)
        .or_else(|| Some(std::env::home_dir()?.join(".docker")));
    let has_file = folder.is_some_and(|folder: std::path::PathBuf| folder.join("config.json").exists());
    match docker_credential::get_credential(server) {
        Ok(DockerCredential::UsernamePassword(user, password)) => Ok(RegistryAuth::Basic(user, password)),
        Ok(DockerCredential::IdentityToken(_)) => {
            Err(unfit(&"identity tokens are not supported; log in with a user and a password"))
        }
        Err(ConfigReadError) if has_file => Err(unfit(&"its config.json is not readable JSON")),
        Err(ConfigNotFound | ConfigReadError | NoCredentialConfigured) => Ok(RegistryAuth::Anonymous),
        // This is how the helpers' protocol says "none".
        Err(HelperFailure { stdout, .. }) if stdout.contains("credentials not found") => {
            Ok(RegistryAuth::Anonymous)
        }
        Err(error) => Err(unfit(&error)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_is_spelt_as_a_node_looks_it_up() {
        assert_eq!(full_name("redis").unwrap(), "docker.io/library/redis:latest");
        let digest = digest(b"");
        let pinned = full_name(&format!("example.com/shop:1@{digest}")).unwrap();
        assert_eq!(pinned, format!("example.com/shop@{digest}"));
    }
}
