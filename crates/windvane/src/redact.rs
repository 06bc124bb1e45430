//! Keeps the secrets that a pass has handled out of what it says.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use base64::prelude::{BASE64_STANDARD, Engine};
use k8s_openapi::ByteString;
use parking_lot::RwLock;

const MASK: &str = "[redacted]";

/// Anything shorter would match ordinary words.
const MIN_LENGTH: usize = 4;
/// A Secret often has a switch, such as `ssl: "true"`. Masking it would hide every boolean in the log.
const BOOLEANS: [&[u8]; 2] = [b"true", b"false"];

/// Keys of a Secret that say where to connect, not how to get in. Messages need them.
const PUBLIC_KEYS: &[&str] =
    &["ca.crt", "database", "host", "namespace", "port", "provider", "tls.crt", "type", "user", "username"];

tokio::task_local! {
    /// The secrets of the pass that is running, for the log's writer.
    pub(crate) static CURRENT: Arc<Redactor>;
}

#[derive(Default)]
pub(crate) struct Redactor {
    values: RwLock<BTreeSet<Vec<u8>>>,
}

impl Redactor {
    pub fn learn_data(&self, data: &BTreeMap<String, ByteString>) {
        let secret = data.iter().filter(|(key, _)| !PUBLIC_KEYS.contains(&key.as_str()));
        secret.for_each(|(_, value)| self.learn(&value.0));
    }

    pub fn learn(&self, value: &[u8]) {
        let trimmed = value.trim_ascii();
        if trimmed.len() >= MIN_LENGTH && !BOOLEANS.contains(&trimmed) {
            self.values.write().insert(value.to_vec());
        }
    }

    pub fn scrub(&self, text: &str) -> String {
        // No spelling is shorter than its value, so a short message is spared those of every private key.
        let values = self.values.read();
        let fitting = values.iter().filter(|value| value.trim_ascii().len() <= text.len());
        let mut spellings = Vec::from_iter(fitting.flat_map(|value| spellings(value)));
        // A secret that contains another is masked whole.
        spellings.sort_by_key(|spelling| std::cmp::Reverse(spelling.len()));
        spellings.iter().fold(text.to_owned(), |text, spelling| text.replace(spelling, MASK))
    }
}

/// As text, quoted as in JSON, in base64, and as `{:?}` prints bytes.
fn spellings(value: &[u8]) -> [String; 4] {
    let text = String::from_utf8_lossy(value.trim_ascii()).into_owned();
    let quoted = serde_json::Value::from(text.as_str()).to_string();
    [text, quoted[1..quoted.len() - 1].to_owned(), BASE64_STANDARD.encode(value), format!("{value:?}")]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_switch_in_a_secret_masks_no_boolean() {
        let redactor = Redactor::default();
        redactor.learn_data(&[("ssl".into(), ByteString(b"true".into()))].into());
        assert_eq!(redactor.scrub("is_running: true"), "is_running: true");
    }

    #[test]
    fn a_value_is_masked_however_it_is_printed() {
        let password = ByteString(b"hun\"ter2\n".to_vec());
        let redactor = Redactor::default();
        redactor.learn_data(
            &[("password".into(), password.clone()), ("host".into(), ByteString(b"db-1".into()))].into(),
        );
        let json = serde_json::to_string(&password).unwrap();
        assert_eq!(
            redactor.scrub(&format!(r#"db-1 hun"ter2 "hun\"ter2" {json} {password:?}"#)),
            r#"db-1 [redacted] "[redacted]" "[redacted]" ByteString([redacted])"#
        );
    }
}
