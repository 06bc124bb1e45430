//! Which version of etcd to run.

use std::fmt;

use windvane::{Error, Result};

/// The patch that a new cluster gets of each minor version.
const USUAL: [Version; 2] = [Version { minor: 6, patch: 18 }, Version { minor: 7, patch: 5 }];

/// A release of etcd 3.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version {
    pub minor: u16,
    patch: u16,
}

impl Version {
    pub fn parse(text: &str) -> Option<Self> {
        let (minor, patch) = text.strip_prefix("3.")?.split_once('.')?;
        Some(Self { minor: minor.parse().ok()?, patch: patch.parse().ok()? })
    }

    /// If `wanted` lacks a patch, it is that of `current`, so that a new operator restarts nothing.
    pub fn choose(wanted: &str, current: Option<Self>) -> Result<Self> {
        let open = || current.into_iter().chain(USUAL).find(|known| format!("3.{}", known.minor) == wanted);
        Self::parse(wanted)
            .or_else(open)
            .ok_or_else(|| Error::invalid(format_args!("etcd {wanted} is not supported")))
    }

    /// Whether this version may open the data of another.
    pub fn check_opens(self, data: Self) -> Result<()> {
        let why = match self.minor.checked_sub(data.minor) {
            Some(0 | 1) => return Ok(()),
            Some(_) => "would skip a minor version",
            None => "cannot open it",
        };
        Err(Error::invalid(format_args!("the data is of etcd {data}, and {self} {why}"))
            .with_reason("VersionRefused"))
    }

    pub fn image(self) -> String {
        format!("gcr.io/etcd-development/etcd:v{self}")
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "3.{}.{}", self.minor, self.patch)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn choose(wanted: &str, held: &str) -> String {
        let (held, version) = (Version::parse(held), Version::choose(wanted, Version::parse(held)).unwrap());
        held.and_then(|held| version.check_opens(held).err())
            .map_or(version.to_string(), |error| error.to_string())
    }

    #[test]
    fn a_cluster_keeps_its_patch_and_rises_one_minor_at_a_time() {
        assert_eq!(choose("3.6", ""), "3.6.18");
        assert_eq!(choose("3.6", "3.6.14"), "3.6.14");
        assert_eq!(choose("3.6.12", "3.6.14"), "3.6.12");
        assert_eq!(choose("3.7", "3.6.14"), "3.7.5");
        assert!(choose("3.6", "3.7.1").contains("cannot open"));
        assert!(choose("3.7", "3.5.30").contains("skip"));
    }
}
