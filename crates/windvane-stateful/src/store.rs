//! S3 and volumes, as places for files. For a namespace's users only [errands](crate::errand) and agents go
//! there, so that the operator dials no address that they have given. It may go itself for an admin's kind.

use std::{env, fs, sync::Arc, time::Duration};

use object_store::{
    Certificate, ClientOptions, ObjectStore, RetryConfig, aws::AmazonS3Builder, local::LocalFileSystem,
    path::Path, prefix::PrefixStore,
};
use windvane::{
    k8s_openapi::api::core::v1::{EnvVar, PodSpec, SecretVolumeSource, Volume, VolumeMount},
    prelude::*,
    serde_json,
};

const LOCATION: &str = "STORE_LOCATION";
const AUTHORITY: &str = "STORE_AUTHORITY";
/// The keys of a bucket's Secret.
pub const KEYS: [&str; 2] = ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"];
const MOUNT: &str = "/store";
const MOUNTED: &str = "/stores";

/// A location for files: an S3 bucket or a PVC.
#[windvane::schema]
#[rule("has(self.s3) != has(self.volume)", "give either s3 or volume")]
pub struct Location {
    /// The S3 bucket that holds the files. Set exactly one of `s3` and `volume`.
    pub s3: Option<S3>,
    /// The PVC that holds the files. Set exactly one of `s3` and `volume`.
    pub volume: Option<Claim>,
    /// The directory in the bucket or volume that holds the files, such as `backups/prod`.
    #[schemars(length(max = 512))]
    pub prefix: Option<String>,
}

/// A bucket in Amazon S3 or in an S3-compatible object store.
#[windvane::schema]
#[rule(
    "has(self.credentialsSecret) != has(self.workloadIdentity)",
    "give either credentialsSecret or workloadIdentity"
)]
pub struct S3 {
    /// The name of the bucket.
    #[schemars(length(max = 255), regex(pattern = "^[A-Za-z0-9._-]+$"))]
    pub bucket: String,
    /// The URL of the S3 server, starting with `https://` or `http://`. Default: AWS.
    #[schemars(length(max = 512), regex(pattern = r"^https?://[^\s@?#]+$"))]
    pub endpoint: Option<String>,
    /// The region of the bucket.
    #[default("us-east-1")]
    #[schemars(length(max = 63), regex(pattern = "^[A-Za-z0-9_-]+$"))]
    pub region: String,
    /// The name of a Secret with the keys `AWS_ACCESS_KEY_ID` and `AWS_SECRET_ACCESS_KEY`. Set exactly one of
    /// `credentialsSecret` and `workloadIdentity`.
    #[schemars(length(min = 1, max = 253))]
    pub credentials_secret: Option<String>,
    /// The name of a ServiceAccount that has an AWS role through IRSA or EKS Pod Identity. Set exactly one of
    /// `credentialsSecret` and `workloadIdentity`.
    #[schemars(length(min = 1, max = 253))]
    pub workload_identity: Option<String>,
    /// The name of a Secret whose `ca.crt` key holds the CA that signed the S3 server's certificate. Not needed if a
    /// public CA signed the certificate.
    #[schemars(length(min = 1, max = 253))]
    pub ca_secret: Option<String>,
}

/// A PVC that the user provides.
#[windvane::schema]
pub struct Claim {
    /// The name of a PVC in the same namespace.
    #[schemars(length(min = 1, max = 253))]
    pub claim_name: String,
}

impl S3 {
    /// With the keys of a Secret, in the default region.
    pub fn new(bucket: &str, endpoint: Option<&str>, credentials_secret: &str) -> Self {
        Self {
            bucket: bucket.into(),
            endpoint: endpoint.map(Into::into),
            region: "us-east-1".into(),
            credentials_secret: Some(credentials_secret.into()),
            workload_identity: None,
            ca_secret: None,
        }
    }
}

impl Location {
    /// In the operator: adds `process` to an errand's workload, with all that [`open`] needs.
    pub fn attach(&self, workload: Workload, process: Process) -> Result<Workload> {
        self.folder()?;
        let mut process = process.env(LOCATION, serde_json::to_string(self)?);
        if let Some(Claim { claim_name }) = &self.volume {
            process = process.mount_claim(MOUNT, claim_name);
        }
        let Some(s3) = &self.s3 else { return Ok(workload.container(process)) };
        if let Some(secret) = &s3.credentials_secret {
            process = KEYS.iter().fold(process, |process, key| process.env_from_secret(key, secret, key));
        }
        if let Some(secret) = &s3.ca_secret {
            process = process.env_from_secret(AUTHORITY, secret, "ca.crt");
        }
        Ok(workload.container(process).pod(|pod| pod.service_account_name.clone_from(&s3.workload_identity)))
    }

    /// The same for the first container of a pod that lasts, and for S3 alone: see [`open_mounted`]. The
    /// Secrets are files, so that new keys reach it, and it starts while they are missing.
    pub fn mount(&self, name: &str, pod: &mut PodSpec) -> Result<()> {
        self.folder()?;
        let s3 = self.s3.as_ref().ok_or_else(|| Error::invalid("it must be in S3"))?;
        let (container, value) = (&mut pod.containers[0], serde_json::to_string(self)?.replace('$', "$$"));
        let variable = EnvVar { name: format!("{LOCATION}_{name}"), value: Some(value), value_from: None };
        container.env.get_or_insert_default().push(variable);
        for (part, secret) in
            [("keys", &s3.credentials_secret), ("ca", &s3.ca_secret)].into_iter().filter(|it| it.1.is_some())
        {
            let (mount_path, name) = (format!("{MOUNTED}/{name}/{part}"), format!("store-{name}-{part}"));
            let secret = Some(SecretVolumeSource {
                secret_name: secret.clone(),
                optional: Some(true),
                ..Default::default()
            });
            pod.volumes.get_or_insert_default().push(Volume {
                name: name.clone(),
                secret,
                ..Volume::default()
            });
            container.volume_mounts.get_or_insert_default().push(VolumeMount {
                name,
                mount_path,
                ..VolumeMount::default()
            });
        }
        pod.service_account_name = pod.service_account_name.take().or(s3.workload_identity.clone());
        Ok(())
    }

    /// In the operator itself, for a small file in S3. `secret` reads a Secret by its name.
    pub async fn open_with_secrets<F>(&self, secret: impl Fn(String) -> F) -> Result<Arc<dyn ObjectStore>>
    where
        F: Future<Output = Result<windvane::Credentials>>,
    {
        let s3 = self.s3.as_ref().filter(|s3| s3.credentials_secret.is_some());
        let s3 = s3.ok_or_else(|| Error::invalid("it must be in S3, with a credentialsSecret"))?;
        let keys = secret(s3.credentials_secret.clone().unwrap_or_default()).await?;
        let authority = match &s3.ca_secret {
            Some(name) => Some(secret(name.clone()).await?.text("ca.crt")?.to_owned()),
            None => None,
        };
        self.open(
            |name| if name == AUTHORITY { authority.clone() } else { keys.text(name).ok().map(Into::into) },
        )
    }

    fn open(&self, value: impl Fn(&str) -> Option<String>) -> Result<Arc<dyn ObjectStore>> {
        let store: Arc<dyn ObjectStore> = match &self.s3 {
            // A value that came from `echo` ends in a line break.
            Some(s3) => Arc::new(bucket(s3, |name| Some(value(name)?.trim().to_owned()))?.build()?),
            None => Arc::new(LocalFileSystem::new_with_prefix(MOUNT)?.with_fsync(true)),
        };
        Ok(Arc::new(PrefixStore::new(store, self.folder()?)))
    }

    /// Its prefix.
    pub fn folder(&self) -> Result<Path> {
        path(self.prefix.as_deref().unwrap_or_default())
    }
}

/// A path below a [`Location`], which cannot lead out of it.
pub fn path(text: &str) -> Result<Path> {
    Path::parse(text.trim()).map_err(Error::invalid)
}

/// In an errand: the location that was [attached](Location::attach).
pub fn open() -> Result<Arc<dyn ObjectStore>> {
    open_with(LOCATION, |name| env::var(name).ok())
}

/// In an agent: the location that was [mounted](Location::mount) under this name.
pub fn open_mounted(store: &str) -> Result<Arc<dyn ObjectStore>> {
    open_with(&format!("{LOCATION}_{store}"), |name| match name {
        AUTHORITY => fs::read_to_string(format!("{MOUNTED}/{store}/ca/ca.crt")).ok(),
        key if KEYS.contains(&key) => fs::read_to_string(format!("{MOUNTED}/{store}/keys/{key}")).ok(),
        _ => env::var(name).ok(),
    })
}

/// A store's error without what differs between attempts, so that one cause is one message in a status.
pub fn plain(error: &Error) -> String {
    let message = error.to_string();
    let between = |start, end| Some(message.split_once(start)?.1.split_once(end)?.0);
    let cause = match message.contains("Error performing") {
        true => between("<Message>", "</Message>").or(message.split_once(" - ").map(|(_, cause)| cause)),
        false => None,
    };
    cause.unwrap_or(&message).trim_end_matches([':', ' ']).chars().take(400).collect()
}

fn open_with(variable: &str, value: impl Fn(&str) -> Option<String>) -> Result<Arc<dyn ObjectStore>> {
    let location: Location =
        serde_json::from_str(&env::var(variable).map_err(|_| Error::failed("the pod has no store"))?)?;
    location.open(value)
}

/// Without credentials the library would ask the cloud's metadata address, for the node's own.
fn bucket(s3: &S3, variable: impl Fn(&str) -> Option<String>) -> Result<AmazonS3Builder> {
    const IDENTITIES: [[&str; 2]; 2] = [
        ["AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_ROLE_ARN"],
        ["AWS_CONTAINER_CREDENTIALS_FULL_URI", "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE"],
    ];
    let (ways, lack) = match &s3.workload_identity {
        Some(account) => {
            (&IDENTITIES[..], format!("the platform gives ServiceAccount {account} no AWS role"))
        }
        None => (&[KEYS][..], format!("its Secret must have {}", KEYS.join(" and "))),
    };
    let value = |name: &&str| variable(name).filter(|value| !value.is_empty());
    let way = ways.iter().find(|names| names.iter().all(|name| value(name).is_some()));
    let mut builder = AmazonS3Builder::new().with_bucket_name(&s3.bucket).with_region(&s3.region);
    for name in way.ok_or_else(|| Error::invalid(lack))? {
        builder = builder.with_config(name.to_lowercase().parse()?, value(name).unwrap_or_default());
    }

    // This fails only if a provider is installed already.
    let _ = (*crate::certificates::provider()).clone().install_default();
    // A limit on silence, and none on the whole, which grows with the file.
    let mut options =
        ClientOptions::new().with_timeout_disabled().with_read_timeout(Duration::from_secs(120));
    for authority in Certificate::from_pem_bundle(variable(AUTHORITY).unwrap_or_default().as_bytes())? {
        options = options.with_root_certificate(authority);
    }
    if let Some(endpoint) = &s3.endpoint {
        options = options.with_allow_http(endpoint.starts_with("http://"));
        builder = builder.with_endpoint(endpoint.trim_end_matches('/'));
    }
    // Not every server has the call that deletes many.
    Ok(builder
        .with_disable_bulk_delete(true)
        .with_client_options(options)
        .with_retry(RetryConfig { max_retries: 4, ..RetryConfig::default() }))
}

#[cfg(test)]
mod tests {
    use object_store::aws::AmazonS3ConfigKey;
    use windvane::serde_json::json;

    use super::*;

    fn builder(way: &str, set: &[&str]) -> Result<AmazonS3Builder> {
        let s3 = serde_json::from_value(json!({"bucket": "b", way: "name"})).unwrap();
        bucket(&s3, |name| set.contains(&name).then(|| name.to_lowercase()))
    }

    #[test]
    fn no_client_is_made_without_the_credentials_that_were_asked_for() {
        let role = ["AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_ROLE_ARN"];
        assert!(builder("credentialsSecret", &KEYS[..1]).is_err());
        assert!(builder("credentialsSecret", &role).is_err());
        assert!(builder("workloadIdentity", &KEYS).unwrap_err().to_string().contains("no AWS role"));

        let pod = ["AWS_CONTAINER_CREDENTIALS_FULL_URI", "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE"];
        for (set, key) in
            [(role, AmazonS3ConfigKey::RoleArn), (pod, AmazonS3ConfigKey::ContainerAuthorizationTokenFile)]
        {
            assert_eq!(
                builder("workloadIdentity", &set).unwrap().get_config_value(&key),
                Some(set[1].to_lowercase())
            );
        }
    }

    #[test]
    fn a_path_is_the_same_with_slashes_around_it_and_cannot_lead_out() {
        assert_eq!(path("/a/b/").unwrap(), path("a/b").unwrap());
        assert_eq!(path("a/../../b").unwrap_err().reason(), "Invalid");
    }
}
