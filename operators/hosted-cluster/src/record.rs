//! Facts that must survive a restore, stored as JSON in an annotation. A backup tool keeps annotations, and
//! drops the status and the UID.
//!
//! All of this operator's kinds are cluster-scoped, so only an admin can write a record. Records are stored in
//! clusters: later releases must go on reading them.

use serde::{Deserialize, Serialize, de::DeserializeOwned};
use windvane::{prelude::*, serde_json, tracing};

pub const ANNOTATION: &str = "hosted.windvane.dev/record";

/// A record, and the name of the object that it describes.
#[derive(Serialize, Deserialize)]
pub struct Named<T> {
    pub name: String,
    #[serde(flatten)]
    pub record: T,
}

pub fn encode(name: &str, record: &impl Serialize) -> Result<String> {
    Ok(serde_json::to_string(&Named { name: name.to_owned(), record })?)
}

/// A damaged record counts as missing. Every reconciler has to be safe without its record in any case, since
/// an object can be re-created from its manifest alone.
pub fn decode<T: DeserializeOwned>(text: &str) -> Option<Named<T>> {
    serde_json::from_str(text).inspect_err(|error| tracing::warn!("ignored a damaged record: {error}")).ok()
}

/// Reads an object's own record. An object that was copied from another's YAML has that other object's
/// record, which is ignored.
pub fn read<T: DeserializeOwned>(object: &impl ResourceExt) -> Option<T> {
    let named = decode(object.annotations().get(ANNOTATION)?)?;
    (named.name == object.name_any()).then_some(named.record)
}
