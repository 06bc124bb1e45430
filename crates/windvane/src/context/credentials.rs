//! Secrets whose values are generated once.

use std::{collections::BTreeMap, fmt, sync::Arc};

use futures::future::BoxFuture;
use k8s_openapi::{ByteString, api::core::v1::Secret};
use kube::core::ObjectMeta;
use ring::rand::{SecureRandom, SystemRandom};

use super::{Context, Site, apply::Wish};
use crate::{
    Error, Key, Kind, REGENERATE_ANNOTATION, Result, access::Owns, build, cache::Stored, child::Marks,
};

/// 32 of 62 letters and digits is 190 bits, and needs no quoting in a URL, a shell or SQL.
const PASSWORD_LENGTH: usize = 32;

type Data = BTreeMap<String, ByteString>;
type Generator<'a> = Box<dyn FnOnce() -> Result<Vec<Vec<u8>>> + Send + 'a>;

impl<A> Context<A> {
    /// A child Secret whose values are generated once, and from then on read back. A value that a
    /// user has changed is kept.
    ///
    /// If a value is missing while the parent has retained data, new credentials would not open
    /// that data. The parent then stalls with the reason `CredentialsLost` until the Secret is
    /// restored, or a user sets [`REGENERATE_ANNOTATION`]. So ask for credentials before applying
    /// the data that they guard.
    ///
    /// ```
    /// # use windvane::prelude::*;
    /// # async fn example<A: windvane::access::Owns<Secret>>(cx: &Context<A>) -> Result<()> {
    /// let login = cx.credentials("db-login").value("username", "app").password("password").retained().await?;
    /// let password: &str = login.text("password")?;
    /// # Ok(()) }
    /// ```
    pub fn credentials(&self, key: impl Into<Key>) -> EnsureCredentials<'_>
    where
        A: Owns<Secret>,
    {
        let (fixed, generators) = (Data::new(), Vec::new());
        EnsureCredentials {
            site: &self.site,
            key: key.into(),
            fixed,
            generators,
            labels: None,
            retained: false,
            in_use: None,
        }
    }
}

/// A request for credentials, made when awaited. See [`Context::credentials`].
#[must_use = "credentials are not made until this is awaited"]
pub struct EnsureCredentials<'a> {
    site: &'a Site,
    key: Key,
    fixed: Data,
    generators: Vec<(Vec<String>, Generator<'a>)>,
    labels: Option<BTreeMap<String, String>>,
    retained: bool,
    in_use: Option<bool>,
}

impl<'a> EnsureCredentials<'a> {
    /// A random password of 32 letters and digits.
    pub fn password(self, key: &str) -> Self {
        self.generate([key], || Ok([password()?]))
    }

    /// Values that are made together, such as a CA's certificate and key. If one is missing, all are.
    pub fn generate<const N: usize>(
        mut self,
        keys: [&str; N],
        make: impl FnOnce() -> Result<[Vec<u8>; N]> + Send + 'a,
    ) -> Self {
        self.generators.push((keys.map(str::to_owned).into(), Box::new(|| make().map(Vec::from))));
        self
    }

    /// A value that is not generated, and is applied like any other field.
    pub fn value(mut self, key: &str, value: impl AsRef<[u8]>) -> Self {
        self.fixed.insert(key.to_owned(), ByteString(value.as_ref().into()));
        self
    }

    /// The Secret's labels.
    pub fn labels(self, labels: BTreeMap<String, String>) -> Self {
        Self { labels: Some(labels), ..self }
    }

    /// See [`Apply::retained`](super::Apply::retained). Credentials for retained data need this.
    pub fn retained(self) -> Self {
        Self { retained: true, ..self }
    }

    /// As [`retained`](Self::retained), for when that is the user's choice.
    pub fn retained_if(self, retained: bool) -> Self {
        if retained { self.retained() } else { self }
    }

    /// Says whether any data depends on the generated values, where the author knows better than
    /// the default: that any retained child other than a Secret does.
    pub fn in_use(self, in_use: bool) -> Self {
        Self { in_use: Some(in_use), ..self }
    }

    async fn ensure(self) -> Result<Credentials> {
        let Self { site, key, fixed: mut data, generators, labels, retained, in_use } = self;
        let kind = Kind::of::<Secret>();
        let wish = site.want(kind.clone(), key, &Secret::default())?;
        let stored = |secret: &Option<Arc<Stored>>| -> Data {
            secret.as_ref().and_then(|secret| secret.member("data")).unwrap_or_default()
        };
        let has_all = |data: &Data, keys: &[String]| {
            keys.iter().all(|key| data.get(key).is_some_and(|v| !v.0.is_empty()))
        };

        let mut live = site.child(&kind, &wish.key).await?;
        if !generators.iter().all(|(keys, _)| has_all(&stored(&live), keys)) {
            // It may be restored without our labels, and we must hear of that.
            site.read_unrecorded(&kind, &wish.key).await??;
            live = site.cluster.sources(&kind).fetch(&wish.key).await?;
            if let Some(live) = live.as_ref().filter(|live| !site.is_usable(live)) {
                return Err(site.obstacle(&kind, live).await);
            }
        }
        let existing = stored(&live);
        for (keys, generate) in generators {
            let values = if has_all(&existing, &keys) {
                keys.iter().map(|key| existing[key].0.clone()).collect()
            } else {
                site.check_may_generate(&wish.key, &keys, in_use).await?;
                generate()?
            };
            let generated: Data = keys.into_iter().zip(values.into_iter().map(ByteString)).collect();
            site.pass.credentials.learn_data(&generated);
            data.extend(generated);
        }
        site.pass.secrets.learn_data(&data);

        let secret = Secret {
            metadata: ObjectMeta { labels, ..build::metadata(wish.key.name()) },
            data: Some(data.clone()),
            ..Secret::default()
        };
        let based_on = Some(live.map(|live| live.version));
        site.grant(Wish {
            body: serde_json::to_value(secret)?,
            retained,
            holds_credentials: true,
            based_on,
            ..wish
        })
        .await?;
        Ok(Credentials(data))
    }
}

impl<'a> IntoFuture for EnsureCredentials<'a> {
    type Output = Result<Credentials>;
    type IntoFuture = BoxFuture<'a, Result<Credentials>>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(self.ensure())
    }
}

impl Site {
    async fn check_may_generate(&self, secret: &Key, keys: &[String], in_use: Option<bool>) -> Result<()> {
        if (self.pass.annotation(REGENERATE_ANNOTATION))
            .is_some_and(|names| names.split(',').any(|name| name.trim() == secret.name()))
        {
            return Ok(());
        }
        let data = match in_use {
            Some(in_use) => in_use.then(|| "data that needs it".to_owned()),
            None => (self.all_children(true).await?.into_iter())
                .find(|(kind, child)| !kind.is_core("Secret") && Marks::of(child).is_retained())
                .map(|(kind, child)| format!("the retained {kind} {}", child.key)),
        };
        let Some(data) = data else { return Ok(()) };
        Err(Error::invalid(format_args!(
            "Secret {secret} has no {}, but {data} exists: restore the Secret, or annotate this {} with \
             {REGENERATE_ANNOTATION}={} to have new credentials made",
            keys.join(" and "),
            self.pass.kind(),
            secret.name(),
        ))
        .with_reason("CredentialsLost"))
    }
}

/// The values of a Secret. `Debug` shows only their keys.
#[derive(Clone)]
pub struct Credentials(Data);

impl Credentials {
    /// One value.
    pub fn bytes(&self, key: &str) -> Result<&[u8]> {
        let value = self.0.get(key).map(|value| &value.0[..]);
        value.ok_or_else(|| Error::invalid(format_args!("the credentials have no {key}")))
    }

    /// One value, as text.
    pub fn text(&self, key: &str) -> Result<&str> {
        str::from_utf8(self.bytes(key)?)
            .map_err(|_| Error::invalid(format_args!("the credentials' {key} is not UTF-8")))
    }

    /// One that a user may have typed, such as a password: without the line's end that `echo` leaves, and not empty.
    pub fn line(&self, key: &str) -> Result<&str> {
        match self.text(key)?.trim_end_matches(['\r', '\n']) {
            "" => Err(Error::invalid(format_args!("the credentials' {key} is empty"))),
            line => Ok(line),
        }
    }
}

impl From<Secret> for Credentials {
    fn from(secret: Secret) -> Self {
        Self(secret.data.unwrap_or_default())
    }
}

impl fmt::Debug for Credentials {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Credentials").field(&self.0.keys()).finish()
    }
}

fn password() -> Result<Vec<u8>> {
    let mut password = Vec::new();
    // Keeping only the random bytes that are letters or digits leaves each as likely as the next.
    while password.len() < PASSWORD_LENGTH {
        let mut bytes = [0; 256];
        SystemRandom::new()
            .fill(&mut bytes)
            .map_err(|_| Error::failed("the system gives no random numbers"))?;
        password.extend(bytes.into_iter().filter(u8::is_ascii_alphanumeric));
    }
    password.truncate(PASSWORD_LENGTH);
    Ok(password)
}
