//! An object as the server sent it, taken apart in one scan and with nothing copied.

use std::{borrow::Cow, fmt, marker::PhantomData};

use serde::{
    Deserialize, Deserializer,
    de::{IgnoredAny, MapAccess, Visitor},
};
use serde_json::value::RawValue;

pub(crate) type Raw<'a> = Members<'a, Metadata<'a>>;
pub(super) type Metadata<'a> = Members<'a, Option<Vec<Managed<'a>>>>;

/// A JSON object, of which one member is decoded and the rest are left as text.
#[derive(Default)]
pub(crate) struct Members<'a, T> {
    pub(super) inner: T,
    /// Names, with their quotes, and values.
    rest: Vec<(&'a str, &'a str)>,
}

/// The member that is decoded.
pub(crate) trait Inner: Default {
    const NAME: &str;
}

impl Inner for Metadata<'_> {
    const NAME: &'static str = r#""metadata""#;
}

impl Inner for Option<Vec<Managed<'_>>> {
    const NAME: &'static str = r#""managedFields""#;
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Managed<'a> {
    #[serde(default, borrow)]
    pub(super) manager: Cow<'a, str>,
    #[serde(default, borrow)]
    pub(super) operation: Cow<'a, str>,
    pub(super) subresource: Option<IgnoredAny>,
    #[serde(borrow)]
    pub(super) fields_v1: Option<&'a RawValue>,
}

impl<'a, T> Members<'a, T> {
    pub(super) fn get<V: Deserialize<'a>>(&self, name: &str) -> serde_json::Result<Option<V>> {
        let found = self.rest.iter().find(|(quoted, _)| quoted.trim_matches('"') == name);
        found.map_or(Ok(None), |(_, value)| serde_json::from_str(value))
    }

    pub(super) fn length(&self) -> usize {
        self.rest.iter().map(|(name, value)| name.len() + value.len() + ",:".len()).sum()
    }

    /// Ends a JSON object that `json` has opened, with the members that are not in `except`.
    pub(super) fn close(&self, json: &mut String, except: &[&str]) {
        for (name, value) in self.rest.iter().filter(|(name, _)| !except.contains(&name.trim_matches('"'))) {
            let comma = if json.ends_with('{') { "" } else { "," };
            json.extend([comma, name, ":", value]);
        }
        json.push('}');
    }
}

impl<'de: 'a, 'a, T: Inner + Deserialize<'de>> Deserialize<'de> for Members<'a, T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Splitter(PhantomData))
    }
}

struct Splitter<'a, T>(PhantomData<Members<'a, T>>);

impl<'de: 'a, 'a, T: Inner + Deserialize<'de>> Visitor<'de> for Splitter<'a, T> {
    type Value = Members<'a, T>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<M: MapAccess<'de>>(self, mut map: M) -> Result<Self::Value, M::Error> {
        let mut members = Members { inner: T::default(), rest: Vec::with_capacity(12) };
        while let Some(name) = map.next_key::<&RawValue>()?.map(RawValue::get) {
            match name == T::NAME {
                true => members.inner = map.next_value()?,
                false => members.rest.push((name, map.next_value::<&RawValue>()?.get())),
            }
        }
        Ok(members)
    }
}
