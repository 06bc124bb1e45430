//! The objects that an earlier reconcile would have left, for an author's unit tests to start from.

use serde_json::Value;

use super::Operator;
use crate::{
    Key, Kind, Object, Result,
    child::{Bond, Lineage, inline_string_data},
};

/// `child` as it would be had `operator` applied it for `parent`, in a namespace with this UID.
pub fn as_child<P: Object, K: Object>(
    operator: &Operator,
    parent: &P,
    child: &K,
    namespace_uid: &str,
) -> Result<Value> {
    let mut lineage = lineage(operator, parent);
    let has_cleanup =
        operator.outlines().any(|outline| outline.kind == Kind::of::<P>() && outline.has_cleanup);
    lineage.second_owner_uid = has_cleanup.then(|| namespace_uid.to_owned());
    let kind = Kind::of::<K>();
    let mut key = Key::of(child);
    key.namespace = key.namespace.or(Key::of(parent).namespace).filter(|_| kind.is_namespaced());
    let bond = if lineage.can_own(&key) { Bond::OwnerReference } else { Bond::Cleanup };
    let mut body = serde_json::to_value(child)?;
    if kind.is_core("Secret") {
        inline_string_data(&mut body)?;
    }
    Ok(lineage.stamp(&kind, &key, body, bond, false))
}

/// The deletion marker that `operator` would have created for `parent`.
pub fn deletion_marker<P: Object>(operator: &Operator, parent: &P) -> Value {
    lineage(operator, parent).marker()
}

fn lineage<P: Object>(operator: &Operator, parent: &P) -> Lineage {
    let mut lineage = Lineage::new(&operator.name().into(), &Kind::of::<P>(), parent.meta());
    lineage.previous_managers.clone_from(&operator.previous.field_managers);
    lineage
}
