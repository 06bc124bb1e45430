//! Kinds that are known only at run time.
//!
//! `reads(any("example.com"))` and its like declare every kind of an API group. The compiler checks
//! that some group is declared, and these methods check which.

use kube::core::DynamicObject;

use super::{Apply, Context, Delete, Fields, Query, Site};
use crate::{
    Error, Key, Kind, Result,
    access::{Deletes, Edits, Owns, Reads, Role},
    kind::gvk,
};

impl<A: Reads<DynamicObject>> Context<A> {
    /// Finds a kind by a manifest's `apiVersion` and `kind`. While it is not installed, the parent waits.
    pub async fn kind(&self, api_version: &str, kind: &str) -> Result<Kind> {
        let wanted = gvk(api_version, kind);
        let is_name = |text: &str| text.split('.').all(crate::names::is_dns_label);
        if !is_name(&wanted.version) || !wanted.group.is_empty() && !is_name(&wanted.group) {
            return Err(Error::invalid(format_args!("{api_version:?} is not an apiVersion")));
        }
        self.site.check(Role::Reads, &Kind::new(kube::core::ApiResource::from_gvk(&wanted), true))?;
        Ok(self.site.cluster.discover(&wanted).await?)
    }

    /// [`get`](Self::get), for a run-time kind.
    pub async fn get_dynamic(&self, kind: &Kind, key: impl Into<Key>) -> Result<Option<DynamicObject>> {
        self.site.check(Role::Reads, kind)?;
        self.site.hand_out_any(kind, self.site.read(kind, key.into()).await?)
    }

    /// [`list`](Self::list), for a run-time kind.
    pub async fn list_dynamic(&self, kind: &Kind, query: Query<DynamicObject>) -> Result<Vec<DynamicObject>> {
        self.site.check(Role::Reads, kind)?;
        self.site.list(kind, query.filter).await
    }

    /// [`apply`](Self::apply), for a run-time kind. The kind is noted in an annotation on the
    /// parent, so that [`prune`](Self::prune) finds such children after a restart too.
    pub fn apply_dynamic(&self, kind: &Kind, child: DynamicObject) -> Apply<'_, DynamicObject>
    where
        A: Owns<DynamicObject>,
    {
        let wish = self.site.want(kind.clone(), Key::of(&child), &child);
        Apply::new(&self.site, self.site.check(Role::Owns, kind).and(wish))
    }

    /// [`keep`](Self::keep), for a run-time kind.
    pub fn keep_dynamic(&self, kind: &Kind, key: impl Into<Key>) -> Result<()>
    where
        A: Owns<DynamicObject>,
    {
        let site = &self.site;
        if site.is_home()
            && site.access.allows(Role::Owns, kind)
            && !site.access.owned().any(|owned| owned == kind)
        {
            site.pass.ledger().kept_run_time_kinds.push(kind.clone());
        }
        site.keep(kind, key.into()).map(drop)
    }

    /// [`edit`](Self::edit), for a run-time kind.
    pub async fn edit_dynamic(
        &self,
        kind: &Kind,
        key: impl Into<Key>,
        fields: impl Fn(&DynamicObject) -> Fields + Sync,
    ) -> Result<DynamicObject>
    where
        A: Edits<DynamicObject>,
    {
        self.site.check(Role::Edits, kind)?;
        self.site.edit(kind, key.into(), &fields).await
    }

    /// [`withdraw`](Self::withdraw), for a run-time kind.
    pub async fn withdraw_dynamic(&self, kind: &Kind, key: impl Into<Key>) -> Result<()>
    where
        A: Edits<DynamicObject>,
    {
        self.site.check(Role::Edits, kind)?;
        self.site.set_fields(kind, key.into(), &|_| Ok(Fields::new())).await.map(drop)
    }

    /// [`delete`](Self::delete), for a run-time kind.
    pub fn delete_dynamic(&self, kind: &Kind, object: &DynamicObject) -> Delete<'_>
    where
        A: Deletes<DynamicObject>,
    {
        Delete::new(&self.site, kind.clone(), object)
    }
}

impl Site {
    fn check(&self, role: Role, kind: &Kind) -> Result<()> {
        if self.access.allows(role, kind) {
            return Ok(());
        }
        let (role, group) = (format!("{role:?}").to_lowercase(), &kind.resource().group);
        Err(Error::invalid(format_args!(
            "this operator may not use {kind} so: it has not declared `{role}(any({group:?}))`"
        ))
        .with_reason("Undeclared"))
    }
}
