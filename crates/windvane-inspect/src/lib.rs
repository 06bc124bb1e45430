//! Looking at anyone's operators. It knows none of them, and is behind both `windvane man`, `tree` and `check`
//! and the discovery server.
//!
//! ```text
//! a name, as typed ──▶ catalog ──▶ ServedKind ──┬──▶ man ───▶ a page
//!                                               └──▶ tree ──▶ Nodes ──▶ text, DOT, Mermaid
//! files or a cluster ──▶ check::Subject ──▶ rules ──▶ check::Report ──▶ text, JSON, SARIF
//! ```

mod catalog;
pub mod check;
mod inspector;
mod man;
mod readiness;
pub mod render;
mod tree;

pub use catalog::ServedKind;
pub use inspector::{Inspector, Right};
pub use tree::{Forest, Node};
use windvane::serde_json::Value;

/// The items of a list, and none of anything else.
fn list(value: &Value) -> impl Iterator<Item = &Value> + Clone {
    value.as_array().into_iter().flatten()
}

/// Which of KubePlus's annotations a CRD has, under its present name or its first.
fn annotation<'a>(annotations: &'a Value, what: &str) -> Option<&'a str> {
    ["resource", "platform-as-code"]
        .iter()
        .find_map(|prefix| annotations[format!("{prefix}/{what}")].as_str())
}

/// Whether the CRD with this metadata was made by Windvane's SDK.
fn is_the_sdks(metadata: &Value) -> bool {
    metadata["labels"]["windvane.dev/part-of"].is_string()
}
