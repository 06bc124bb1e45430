//! The Secret that clients connect with.

use windvane::{access::Owns, prelude::*};

/// A reference to the Secret that clients connect with, in the servicebinding.io format.
#[windvane::schema]
pub struct Binding {
    /// The name of the Secret that clients connect with.
    pub name: String,
}

impl Binding {
    /// Applies one, with the keys `type` and `provider` besides `entries`.
    pub async fn provide(
        cx: &Context<impl Owns<Secret>>,
        name: String,
        type_: &str,
        entries: impl IntoIterator<Item = (String, String)>,
    ) -> Result<Self> {
        let own = [("type", type_), ("provider", "windvane")].map(|(key, value)| (key.into(), value.into()));
        let secret = build::secret(&name, entries.into_iter().chain(own));
        cx.apply(Secret { type_: Some(format!("servicebinding.io/{type_}")), ..secret }).await?;
        Ok(Self { name })
    }
}
