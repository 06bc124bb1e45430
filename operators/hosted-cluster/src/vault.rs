//! The file that makes a snapshot of etcd a backup of a cluster.
//!
//! It is JSON. Its keys are sealed with AES-256-GCM, under a key that PBKDF2-SHA-256 derives from the passphrase and
//! a salt of this file's own. Without them the snapshot's Secrets cannot be read.

use std::{num::NonZero, sync::Arc};

use hosted_cluster_api::{Network, Vault, Version};
use ring::{aead, pbkdf2};
use serde::{Deserialize, Serialize};
use windvane::{
    Credentials,
    access::{Owns, Reads},
    jiff::Timestamp,
    k8s_openapi::ByteString,
    kube::core::ObjectMeta,
    prelude::*,
    serde_json,
};
use windvane_stateful::{
    object_store::{self, ObjectStore, ObjectStoreExt},
    store::{self, Location},
};

use crate::{keys, tenant};

const FORMAT: u32 = 1;
const ROUNDS: NonZero<u32> = NonZero::new(600_000).unwrap();
const MAX_BYTES: u64 = 1 << 20;

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Contents {
    /// The newest that has written to the snapshot.
    pub version: Version,
    pub network: Network,
    /// Its path below the same prefix.
    pub snapshot: String,
    /// In the order of [`keys::ALL`].
    pub keys: [String; 6],
}

impl Contents {
    /// Whether this is a backup of the cluster of that name. The path of etcd's snapshot begins with the
    /// cluster's namespace, and is sealed with the keys.
    pub fn is_of(&self, cluster: &str) -> bool {
        self.snapshot.split_once('/').is_some_and(|(namespace, _)| namespace == tenant::namespace(cluster))
    }

    /// The keys for a cluster that is restored from this backup. A cluster of another name gets new ones, but for
    /// the key that its Secrets are encrypted with.
    pub fn keys_for(&self, cluster: &str, now: Timestamp) -> Result<[Vec<u8>; 6]> {
        let mut chosen = keys::generate(now)?;
        for ((name, own), stored) in keys::ALL.iter().zip(&mut chosen).zip(&self.keys) {
            if self.is_of(cluster) || *name == keys::ENCRYPTION {
                *own = stored.clone().into_bytes();
            }
        }
        Ok(chosen)
    }

    /// Whether `held` can have come from [`Self::keys_for`].
    pub fn has_given(&self, cluster: &str, held: &Credentials) -> bool {
        keys::ALL.iter().zip(&self.keys).all(|(name, stored)| {
            let is_inherited = self.is_of(cluster) || *name == keys::ENCRYPTION;
            held.text(name).is_ok_and(|own| (own == stored) == is_inherited)
        })
    }
}

/// The path of a backup's own file, given that of its snapshot.
pub fn file_beside(snapshot: &str) -> String {
    format!("{}.json", snapshot.trim_end_matches(".db"))
}

#[derive(Serialize, Deserialize)]
struct Envelope {
    format: u32,
    salt: ByteString,
    sealed: ByteString,
}

pub struct Opened {
    store: Arc<dyn ObjectStore>,
    passphrase: String,
}

impl Opened {
    pub async fn new(vault: &Vault, cx: &Context<impl Reads<Secret>>) -> Result<Self> {
        let secret = |name: String| async move {
            cx.require::<Secret>((cx.own_namespace(), &*name)).await.map(Credentials::from)
        };
        let (name, passphrase) = (&vault.passphrase_secret, secret(vault.passphrase_secret.clone()).await?);
        let passphrase = passphrase
            .line("passphrase")
            .map_err(|error| error.context(format_args!("Secret {name}")))?
            .to_owned();
        Ok(Self { store: vault.location.open_with_secrets(secret).await?, passphrase })
    }

    pub async fn write(&self, file: &str, contents: &Contents) -> Result<()> {
        self.store.put(&store::path(file)?, seal(contents, &self.passphrase)?.into()).await.map_err(plain)?;
        if self.read(file).await? == *contents {
            Ok(())
        } else {
            Err(Error::failed("the store has changed the file"))
        }
    }

    pub async fn read(&self, file: &str) -> Result<Contents> {
        let found = self.store.get(&store::path(file)?).await.map_err(|error| plain(error).context(file))?;
        let bytes = if found.meta.size > MAX_BYTES {
            Default::default()
        } else {
            found.bytes().await.map_err(plain)?
        };
        unseal(&bytes, &self.passphrase).map_err(|error| error.context(file))
    }
}

/// Copies a vault's Secrets to a cluster's namespace, where etcd's pods can have them.
pub async fn lend(
    vault: &Vault,
    namespace: &str,
    prefix: &str,
    cx: &Context<impl Owns<Secret> + Reads<Secret>>,
) -> Result<Location> {
    let lent = as_lent(vault, prefix);
    let names = |location: &Location| {
        Vec::from_iter(
            location.s3.iter().flat_map(|s3| s3.credentials_secret.iter().chain(&s3.ca_secret)).cloned(),
        )
    };
    for (own, name) in names(&vault.location).into_iter().zip(names(&lent)) {
        let mut data = cx.require::<Secret>((cx.own_namespace(), &*own)).await?.data;
        data.iter_mut().for_each(|data| data.retain(|key, _| key.starts_with("AWS_") || key == "ca.crt"));
        let metadata = ObjectMeta { namespace: Some(namespace.into()), ..build::metadata(&name) };
        cx.apply(Secret { metadata, data, ..Secret::default() }).await?;
    }
    Ok(lent)
}

/// What [`lend`] returns.
pub fn as_lent(vault: &Vault, prefix: &str) -> Location {
    let mut location = vault.location.clone();
    if let Some(s3) = &mut location.s3 {
        s3.credentials_secret = Some(names::child(prefix, "s3"));
        s3.ca_secret = s3.ca_secret.as_ref().map(|_| names::child(prefix, "s3-ca"));
    }
    location
}

fn plain(error: object_store::Error) -> Error {
    Error::failed(store::plain(&error.into()))
}

/// It seals one message, and so may have a nonce of zeros.
fn key(passphrase: &str, salt: &[u8]) -> Result<(aead::LessSafeKey, aead::Nonce)> {
    let mut key = [0; 32];
    pbkdf2::derive(pbkdf2::PBKDF2_HMAC_SHA256, ROUNDS, salt, passphrase.as_bytes(), &mut key);
    let key = aead::UnboundKey::new(&aead::AES_256_GCM, &key).map_err(Error::failed)?;
    Ok((aead::LessSafeKey::new(key), aead::Nonce::assume_unique_for_key([0; aead::NONCE_LEN])))
}

fn seal(contents: &Contents, passphrase: &str) -> Result<Vec<u8>> {
    let (salt, mut sealed) = (keys::random::<32>()?, serde_json::to_vec(contents)?);
    let (key, nonce) = key(passphrase, &salt)?;
    key.seal_in_place_append_tag(nonce, aead::Aad::empty(), &mut sealed).map_err(Error::failed)?;
    Ok(serde_json::to_vec(&Envelope {
        format: FORMAT,
        salt: ByteString(salt.into()),
        sealed: ByteString(sealed),
    })?)
}

fn unseal(file: &[u8], passphrase: &str) -> Result<Contents> {
    let Envelope { format, salt, mut sealed } = serde_json::from_slice(file)
        .map_err(|_| Error::invalid("it is not the file of a HostedClusterBackup, which ends in .json"))?;
    if format != FORMAT {
        return Err(Error::invalid(format_args!("its format {format} is of a later release")));
    }
    let (key, nonce) = key(passphrase, &salt.0)?;
    let opened = key.open_in_place(nonce, aead::Aad::empty(), &mut sealed.0);
    Ok(serde_json::from_slice(
        opened.map_err(|_| Error::invalid("the passphrase is wrong, or the file is damaged"))?,
    )?)
}

#[cfg(test)]
mod tests {
    use std::fs;

    use stateful_rig::stored;

    use super::*;

    #[test]
    fn the_backup_of_every_release_opens() {
        let (version, snapshot) = ("1.34.3".parse().unwrap(), "a.db".to_owned());
        if let Some(folder) = stored::to_record() {
            let keys = keys::generate(Timestamp::now()).unwrap().map(|key| String::from_utf8(key).unwrap());
            let contents =
                Contents { version, network: Network::default(), snapshot: snapshot.clone(), keys };
            fs::write(folder.join("backup.json"), seal(&contents, "not a secret").unwrap()).unwrap();
        }
        for folder in stored::releases() {
            let opened = unseal(&fs::read(folder.join("backup.json")).unwrap(), "not a secret").unwrap();
            assert_eq!(
                (opened.version, &opened.network, &opened.snapshot),
                (version, &Network::default(), &snapshot)
            );
            for (name, key) in keys::ALL.iter().zip(opened.keys) {
                assert_eq!(key.contains("CERTIFICATE"), name.ends_with(".crt"), "{name}");
                assert_eq!(key.starts_with("-----BEGIN"), *name != keys::ENCRYPTION, "{name}");
            }
        }
    }

    #[test]
    fn a_stored_backup_gives_its_credentials_only_to_a_cluster_of_the_same_name() {
        for folder in stored::releases() {
            let mut contents =
                unseal(&fs::read(folder.join("backup.json")).unwrap(), "not a secret").unwrap();
            contents.snapshot = "hosted-first/etcd/20261227T121500Z-nightly-backup-98a06641.db".into();
            for (cluster, inherited) in [("first", &keys::ALL[..]), ("firs", &[keys::ENCRYPTION])] {
                let chosen = contents.keys_for(cluster, Timestamp::now()).unwrap();
                let same = (0..6).filter(|&at| chosen[at] == contents.keys[at].as_bytes());
                assert_eq!(Vec::from_iter(same.map(|at| keys::ALL[at])), inherited);
                let held = Credentials::from(build::secret("keys", keys::ALL.into_iter().zip(chosen)));
                assert_eq!(contents.has_given("first", &held), cluster == "first");
                assert_eq!(contents.has_given("firs", &held), cluster == "firs");
            }
        }
    }

    #[test]
    fn only_its_passphrase_opens_a_backup() {
        let keys = keys::ALL.map(String::from);
        let contents = Contents {
            version: "1.34.3".parse().unwrap(),
            network: Network::default(),
            snapshot: "a.db".into(),
            keys,
        };
        let file = seal(&contents, "right").unwrap();
        assert_eq!(unseal(&file, "right").unwrap(), contents);
        assert!(unseal(&file, "wrong").unwrap_err().to_string().contains("passphrase is wrong"));
        assert!(unseal(b"\0etcd", "right").unwrap_err().to_string().contains("not the file"));
    }
}
