//! The facts that the SDK stores in annotations on a parent. Unlike the status, annotations survive a restore.

use std::{collections::BTreeSet, sync::Arc};

use kube::core::GroupVersionKind;
use serde_json::json;

use super::Pass;
use crate::{
    Kind, Result,
    cache::Stored,
    child::{Marks, ParentRecord},
    cluster::Fault,
};

impl Pass {
    /// Sets an annotation on the parent, or removes it. Fails if the parent has changed since the reconcile began.
    pub async fn annotate(&self, name: &str, value: Option<&str>) -> Result<()> {
        self.check_running()?;
        self.swap_annotation(&mut *self.latest.lock().await, name, value)
            .await
            .map_err(|fault| self.lost_race(fault))
    }

    pub(super) async fn swap_annotation(
        &self,
        latest: &mut Arc<Stored>,
        name: &str,
        value: Option<&str>,
    ) -> Result<(), Fault> {
        if Marks::of(latest).get(name) == value {
            return Ok(());
        }
        let mut annotations = latest.meta().annotations.unwrap_or_default();
        match value {
            Some(value) => annotations.insert(name.to_owned(), value.to_owned()),
            None => annotations.remove(name),
        };
        self.swap(latest, "/metadata/annotations", json!(annotations)).await
    }

    /// The name of the annotation that holds this record for this operator.
    pub(super) fn record_name(&self, record: ParentRecord) -> String {
        record.annotation(&self.home().server.operator)
    }

    /// The items of a record that is a list with commas between.
    pub async fn recorded(&self, record: ParentRecord) -> BTreeSet<String> {
        self.items(&*self.latest.lock().await, record)
    }

    /// Adds an item to such a record.
    pub async fn record(&self, record: ParentRecord, item: &str) -> Result<()> {
        let mut latest = self.latest.lock().await;
        let mut items = self.items(&latest, record);
        if !items.insert(item.to_owned()) {
            return Ok(());
        }
        self.check_running()?;
        let listed = Vec::from_iter(items).join(",");
        let written = self.swap_annotation(&mut latest, &self.record_name(record), Some(&listed)).await;
        written.map_err(|fault| self.lost_race(fault))
    }

    fn items(&self, parent: &Stored, record: ParentRecord) -> BTreeSet<String> {
        let marks = Marks::of(parent);
        marks
            .get(&self.record_name(record))
            .unwrap_or_default()
            .split_terminator(',')
            .map(str::to_owned)
            .collect()
    }

    /// Whether a record says that something has been done for this very parent, and not for one that it is a copy of.
    pub fn is_done(&self, record: ParentRecord) -> bool {
        self.annotation(&self.record_name(record)) == Some(&self.parent.uid)
    }

    pub async fn record_done(&self, record: ParentRecord) -> Result<()> {
        self.annotate(&self.record_name(record), Some(&self.parent.uid)).await
    }

    /// Records a run-time kind on the parent, before the first child of that kind is created.
    pub async fn record_kind(&self, kind: &Kind) -> Result<()> {
        self.check_may_mark("a child of a run-time kind is noted in an annotation")?;
        self.record(ParentRecord::Kinds, &format!("{}/{kind}", kind.resource().api_version)).await
    }

    pub async fn recorded_kinds(&self) -> Vec<GroupVersionKind> {
        let listed = self.recorded(ParentRecord::Kinds).await;
        let names = listed.iter().filter_map(|name| name.rsplit_once('/'));
        names.map(|(version, kind)| crate::kind::gvk(version, kind)).collect()
    }
}
