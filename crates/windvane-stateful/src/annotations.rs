//! Facts about a parent's data, stored as JSON in an annotation on the parent.
//!
//! A backup tool restores annotations and drops the status, so a fact that protects data belongs here. Later
//! releases must go on reading these annotations.

use windvane::{
    Object,
    prelude::*,
    serde::{Deserialize, Serialize, de::DeserializeOwned},
    serde_json,
};

#[derive(Serialize, Deserialize)]
#[serde(crate = "windvane::serde")]
struct Named<T> {
    /// The name of the object that the fact is about.
    name: String,
    #[serde(flatten)]
    fact: T,
}

/// Reads the fact in `annotation`.
///
/// A user who copies an object's YAML under another name copies its annotations too. The copy has none of the
/// original's data, so a fact about another name reads as `None`.
pub fn read<T: DeserializeOwned>(parent: &impl Object, annotation: &str) -> Result<Option<T>> {
    let Some(text) = parent.annotations().get(annotation) else { return Ok(None) };
    let named: Named<T> = serde_json::from_str(text).map_err(|error| {
        Error::invalid(format_args!("cannot read the annotation {annotation}: {error}; fix it or remove it"))
    })?;
    Ok((named.name == parent.name_any()).then_some(named.fact))
}

/// Stores `fact` in `annotation`, unless the annotation has that value already.
pub async fn write<A>(
    cx: &Context<A>,
    parent: &impl Object,
    annotation: &str,
    fact: &impl Serialize,
) -> Result<()> {
    let text = serde_json::to_string(&Named { name: parent.name_any(), fact })?;
    cx.remember(annotation, &text).await
}
