use std::{borrow::Cow, fmt, str::FromStr};

use windvane::{
    schemars::{JsonSchema, Schema, SchemaGenerator, json_schema},
    serde::{Deserialize, Serialize},
};

/// A Kubernetes 1.x version, written as `1.34.3` or, as in Cluster API, `v1.34.3`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(crate = "windvane::serde", try_from = "String", into = "String")]
pub struct Version {
    /// The minor version, such as 34 in `1.34.3`.
    pub minor: u16,
    /// The patch version, such as 3 in `1.34.3`.
    pub patch: u16,
}

impl FromStr for Version {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let parse = || {
            let (minor, patch) =
                text.strip_prefix('v').unwrap_or(text).strip_prefix("1.")?.split_once('.')?;
            Some(Self { minor: minor.parse().ok()?, patch: patch.parse().ok()? })
        };
        parse().ok_or_else(|| format!("{text:?} is no version such as 1.34.3"))
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "1.{}.{}", self.minor, self.patch)
    }
}

impl TryFrom<String> for Version {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<Version> for String {
    fn from(version: Version) -> Self {
        version.to_string()
    }
}

impl JsonSchema for Version {
    fn schema_name() -> Cow<'static, str> {
        "Version".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({"type": "string", "maxLength": 10, "pattern": r"^v?1\.[1-9][0-9]{0,2}\.(0|[1-9][0-9]{0,2})$"})
    }
}
