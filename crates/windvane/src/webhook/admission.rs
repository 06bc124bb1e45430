//! Validating and defaulting.

use std::cell::RefCell;

use k8s_openapi::api::authentication::v1::UserInfo;
use kube::core::{
    DynamicObject,
    admission::{AdmissionRequest, AdmissionResponse, AdmissionReview, Operation},
};
use serde_json::{Value, json};

use super::{Webhooks, decode, encode};
use crate::{Error, Kind, Object, Result, child::ParentRecord, controller::CLAIM_PREFIX, names};

/// The API server may cut warnings that are longer.
const MAX_WARNING: usize = 256;
const MAX_MESSAGE: usize = 4096;

/// The request that a webhook is called for.
pub struct Review<K> {
    old: Option<K>,
    user: UserInfo,
    is_dry_run: bool,
    warnings: RefCell<Vec<String>>,
}

impl<K> Review<K> {
    /// A request by nobody in particular, for a unit test. `old` makes it an update.
    pub fn new(old: Option<K>) -> Self {
        Self { old, user: UserInfo::default(), is_dry_run: false, warnings: RefCell::default() }
    }

    /// In an update, the object as it is stored, unless that no longer decodes.
    pub fn old(&self) -> Option<&K> {
        self.old.as_ref()
    }

    /// Who asks.
    pub fn user(&self) -> &UserInfo {
        &self.user
    }

    /// Whether nothing will be stored.
    pub fn is_dry_run(&self) -> bool {
        self.is_dry_run
    }

    /// Shows the user a warning, whatever the verdict.
    pub fn warn(&self, message: impl std::fmt::Display) {
        // The server drops a warning that has a control character.
        let line = message.to_string().replace(char::is_control, " ");
        self.warnings.borrow_mut().push(names::cut(line, MAX_WARNING));
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stage {
    Default,
    Validate,
}

/// One webhook: the functions of one stage for one kind, in the order in which they were added.
pub(crate) struct Admission {
    pub stage: Stage,
    pub kind: Kind,
    steps: Vec<(&'static [&'static str], Step)>,
}

type Request = AdmissionRequest<DynamicObject>;
/// Takes the object, which it may change, and the warnings so far.
type Step = Box<dyn Fn(&Request, &mut Value, &mut Vec<String>) -> Result<()> + Send + Sync>;

impl Webhooks {
    pub(super) fn validate<K: Object>(
        &mut self,
        operations: &'static [&'static str],
        check: impl Fn(&K, &Review<K>) -> Result<()> + Send + Sync + 'static,
    ) {
        self.add(Stage::Validate, operations, move |object, review| check(&decode(object)?, review));
    }

    pub(super) fn defaults<K: Object>(
        &mut self,
        fill: impl Fn(&mut K, &Review<K>) -> Result<()> + Send + Sync + 'static,
    ) {
        self.add(Stage::Default, &["CREATE", "UPDATE"], move |object, review| {
            let mut typed: K = decode(object)?;
            let before = encode(&typed)?;
            fill(&mut typed, review)?;
            *object = overlay(object, &before, &encode(&typed)?);
            Ok(())
        });
    }

    fn add<K: Object>(
        &mut self,
        stage: Stage,
        operations: &'static [&'static str],
        call: impl Fn(&mut Value, &Review<K>) -> Result<()> + Send + Sync + 'static,
    ) {
        let step: Step = Box::new(move |request, object, warnings| {
            let old = request.old_object.as_ref().filter(|_| request.operation == Operation::Update);
            let review = Review {
                user: request.user_info.clone(),
                is_dry_run: request.dry_run,
                ..Review::new(old.and_then(|old| decode(&json!(old)).ok()))
            };
            let verdict = call(object, &review);
            warnings.extend(review.warnings.take());
            verdict
        });
        let kind = Kind::of::<K>();
        match self.admissions.iter_mut().find(|hook| hook.stage == stage && hook.kind == kind) {
            Some(hook) => hook.steps.push((operations, step)),
            None => self.admissions.push(Admission { stage, kind, steps: vec![(operations, step)] }),
        }
    }
}

impl Admission {
    /// What a refused user sees. With a slash in front, it is the path too.
    pub fn name(&self) -> String {
        let verb = if self.stage == Stage::Default { "default" } else { "validate" };
        format!("{verb}.{}.{}", self.kind.resource().version, self.kind.qualified())
    }

    pub fn operations(&self) -> Vec<&'static str> {
        let is_used =
            |operation: &&str| self.steps.iter().any(|(operations, _)| operations.contains(operation));
        ["CREATE", "UPDATE", "DELETE"].into_iter().filter(is_used).collect()
    }

    pub(super) fn answer(&self, body: &[u8]) -> Result<Value> {
        let request: Request = serde_json::from_slice::<AdmissionReview<_>>(body)?.try_into()?;
        let mut response = AdmissionResponse::from(&request);
        let (new, old) = (request.object.as_ref(), request.old_object.as_ref());
        if new.zip(old).is_some_and(|(new, old)| substance(new) == substance(old)) {
            return Ok(json!(response.into_review()));
        }

        let (given, operation) = (json!(new.or(old)), json!(request.operation));
        let (mut object, mut warnings) = (given.clone(), Vec::new());
        let mut steps =
            self.steps.iter().filter(|(operations, _)| operations.iter().any(|one| operation == *one));
        match steps.try_for_each(|(_, step)| step(&request, &mut object, &mut warnings)) {
            Ok(()) if object == given => {}
            Ok(()) => response = response.with_patch(json_patch::diff(&given, &object))?,
            Err(error) => response = refuse(response, &error),
        }
        response.warnings = Some(warnings);
        Ok(json!(response.into_review()))
    }
}

fn refuse(response: AdmissionResponse, error: &Error) -> AdmissionResponse {
    let mut response = response.deny(names::cut(error.to_string(), MAX_MESSAGE));
    (response.result.code, response.result.reason) = (403, "Forbidden".into());
    response
}

/// An object without what the server, the collector and the SDK keep on it.
fn substance(object: &DynamicObject) -> impl PartialEq {
    let annotations = object.metadata.annotations.iter().flatten();
    let is_ours = |name: &str| name.starts_with("windvane.dev/") || ParentRecord::is_one(name);
    let is_converted = |name: &str| name.starts_with(super::conversion::REMAINDER_PREFIX);
    let theirs: Vec<_> = annotations.filter(|(name, _)| !is_ours(name) || is_converted(name)).collect();
    let labels = object.metadata.labels.iter().flatten().filter(|(name, _)| !name.starts_with(CLAIM_PREFIX));
    (&object.data, Vec::from_iter(labels), theirs)
}

/// `raw` with the changes from `before` to `after`, which are its typed form and so may lack parts of it.
fn overlay(raw: &Value, before: &Value, after: &Value) -> Value {
    match (raw, before, after) {
        _ if before == after && !raw.is_null() => raw.clone(),
        (Value::Object(fields), Value::Object(was), Value::Object(is)) => {
            let mut fields = fields.clone();
            fields.retain(|name, _| is.contains_key(name) || !was.contains_key(name));
            for (name, value) in is.iter().filter(|(name, value)| was.get(*name) != Some(value)) {
                fields.insert(name.clone(), overlay(&raw[name], &before[name], value));
            }
            fields.into()
        }
        (Value::Array(items), Value::Array(was), Value::Array(is)) if items.len() == was.len() => {
            let origin = |at: usize, item: &Value| {
                let by_name =
                    || was.iter().position(|old| !old["name"].is_null() && old["name"] == item["name"]);
                let in_place = (was.len() == is.len()).then_some(at);
                was.iter().position(|old| old == item).or_else(by_name).or(in_place)
            };
            let merge = |(at, item): (usize, &Value)| {
                origin(at, item).map_or_else(|| item.clone(), |from| overlay(&items[from], &was[from], item))
            };
            is.iter().enumerate().map(merge).collect()
        }
        _ => after.clone(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_the_type_does_not_know_survives_a_change_beside_it() {
        let raw = json!({"new": 1, "gone": 1, "list": [{"name": "a", "new": 2}]});
        let before = json!({"gone": 1, "implied": 0, "list": [{"name": "a"}]});
        let after = json!({"implied": 0, "list": [{"name": "first"}, {"name": "a", "set": true}]});
        assert_eq!(
            overlay(&raw, &before, &after),
            json!({"new": 1, "list": [{"name": "first"}, {"name": "a", "new": 2, "set": true}]})
        );
    }
}
