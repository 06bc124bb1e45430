//! Converting between the versions of a kind, by way of the stored one, and losing nothing.
//!
//! Whatever of a spec would not survive the trip there and back is its *remainder*. That travels in
//! an annotation, and is put back on the return, except where the object has since been changed.

use std::{collections::BTreeMap, sync::LazyLock};

use kube::core::{
    CustomResourceExt, Status,
    conversion::{ConversionRequest, ConversionResponse, ConversionReview},
};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Value, json};

use super::{decode, encode};
use crate::{Error, Kind, Managed, Result};

pub(crate) const CONVERSION_PATH: &str = "/convert";

/// With a version after it, the annotation that holds that version's remainder. It is stored in
/// clusters: a JSON object from JSON pointers into the spec to their values, with null for absent.
pub(super) const REMAINDER_PREFIX: &str = "windvane.dev/only-in-";

/// Each entry that is tried alone costs a conversion, and a user can write the annotation.
const MAX_TRIALS: usize = 1024;

/// The struct from which [`#[windvane::resource]`](crate::resource) has made a kind.
pub trait Spec: Serialize + DeserializeOwned + 'static {
    /// That kind.
    type Kind: Managed;

    /// Only the attribute implements this trait, so it may grow.
    #[doc(hidden)]
    const BY_MACRO: ();
}

pub(crate) struct Conversion {
    pub stored: Kind,
    pub other: Kind,
    from_stored: Function,
    to_stored: Function,
}

type Function = Box<dyn Fn(&Value) -> Result<Value> + Send + Sync>;
type Remainder = BTreeMap<String, Value>;

impl Conversion {
    pub(super) fn new<S: Spec, O: Spec>(
        from_stored: impl Fn(S) -> Result<O> + Send + Sync + 'static,
        to_stored: impl Fn(O) -> Result<S> + Send + Sync + 'static,
    ) -> Self {
        Self {
            stored: Kind::of::<S::Kind>(),
            other: Kind::of::<O::Kind>(),
            from_stored: untyped(from_stored),
            to_stored: untyped(to_stored),
        }
    }
}

fn untyped<A: Spec, B: Spec>(function: impl Fn(A) -> Result<B> + Send + Sync + 'static) -> Function {
    let schema = LazyLock::new(|| {
        json!(A::Kind::crd().spec.versions)[0]["schema"]["openAPIV3Schema"]["properties"]["spec"].take()
    });
    Box::new(move |spec| {
        let typed = decode(spec).or_else(|_| {
            let mut spec = spec.clone();
            complete(&mut spec, &schema);
            decode(&spec)
        });
        encode(&function(typed?)?)
    })
}

pub(super) fn answer(conversions: &[Conversion], body: &[u8]) -> Result<Value> {
    let mut request = ConversionRequest::from_review(serde_json::from_slice::<ConversionReview>(body)?)?;
    let mut objects = std::mem::take(&mut request.objects);
    let converted = objects.iter_mut().try_for_each(|object| {
        convert(conversions, object, &request.desired_api_version).map_err(|error| {
            error.context(format_args!("{} {}", text(&object["kind"]), text(&object["metadata"]["name"])))
        })
    });
    let response = ConversionResponse::for_request(request);
    Ok(json!(ConversionReview::from(match converted {
        Ok(()) => response.success(objects),
        Err(error) => response.failure(Status::failure(&error.to_string(), "ConversionFailed")),
    })))
}

fn convert(conversions: &[Conversion], object: &mut Value, wanted: &str) -> Result<()> {
    let find = |object: &Value, api_version: &str| {
        conversions.iter().find(|conversion| {
            let other = conversion.other.resource();
            object["kind"] == other.kind && other.api_version == api_version
        })
    };
    if object["apiVersion"] != wanted
        && let Some(way) = find(object, text(&object["apiVersion"]))
    {
        cross(object, (&way.other, &way.stored), &way.to_stored, &way.from_stored)?;
    }
    if object["apiVersion"] == wanted {
        return Ok(());
    }
    let way = find(object, wanted).filter(|way| object["apiVersion"] == way.stored.resource().api_version);
    let way = way.ok_or_else(|| {
        Error::invalid(format_args!(
            "there is no conversion from {} to {wanted}",
            text(&object["apiVersion"])
        ))
    })?;
    cross(object, (&way.stored, &way.other), &way.from_stored, &way.to_stored)
}

fn cross(object: &mut Value, (from, to): (&Kind, &Kind), there: &Function, back: &Function) -> Result<()> {
    let annotation = |kind: &Kind| format!("{REMAINDER_PREFIX}{}", kind.resource().version);
    let mut annotations: BTreeMap<String, String> =
        decode(&object["metadata"]["annotations"]).unwrap_or_default();
    let carried = annotations.remove(&annotation(to)).and_then(|json| serde_json::from_str(&json).ok());

    // The server converts an empty object as the base of a create by apply.
    if let Some(spec) = object.get_mut("spec") {
        let converted = restore(there(spec)?, &carried.unwrap_or_default(), back);
        let mut remainder = Remainder::new();
        differences("", spec, &back(&converted)?, &mut remainder);
        annotations.remove(&annotation(from));
        annotations.extend((!remainder.is_empty()).then(|| (annotation(from), json!(remainder).to_string())));
        *spec = converted;
    }
    object["apiVersion"] = json!(to.resource().api_version);
    if let Some(metadata) = object["metadata"].as_object_mut() {
        metadata.remove("annotations");
        metadata.extend((!annotations.is_empty()).then(|| ("annotations".to_owned(), json!(annotations))));
    }
    Ok(())
}

/// Puts back those parts of a remainder that make no difference to the version that `spec` came from.
fn restore(spec: Value, remainder: &Remainder, back: &Function) -> Value {
    let Some(view) = (!remainder.is_empty()).then(|| back(&spec).ok()).flatten() else { return spec };
    let mut restorer = Restorer { spec, view, back, trials: MAX_TRIALS };
    if !restorer.attempt(remainder.iter().map(|(pointer, value)| (&**pointer, value))) {
        remainder.iter().for_each(|(pointer, value)| restorer.salvage(pointer, value));
    }
    restorer.spec
}

struct Restorer<'a> {
    spec: Value,
    /// What `back` must go on making of it.
    view: Value,
    back: &'a Function,
    trials: usize,
}

impl Restorer<'_> {
    fn attempt<'v>(&mut self, entries: impl IntoIterator<Item = (&'v str, &'v Value)>) -> bool {
        let Some(left) = self.trials.checked_sub(1) else { return false };
        self.trials = left;
        let candidate = entries.into_iter().fold(self.spec.clone(), put);
        let is_faithful = (self.back)(&candidate).is_ok_and(|seen| seen == self.view);
        if is_faithful {
            self.spec = candidate;
        }
        is_faithful
    }

    /// Restores as much of `old` as still fits.
    fn salvage(&mut self, pointer: &str, old: &Value) {
        let now = self.spec.pointer(pointer).cloned().unwrap_or_default();
        if now == *old || self.attempt([(pointer, old)]) {
            return;
        }
        match (old, &now) {
            (Value::Object(fields), Value::Object(_)) => {
                fields.iter().for_each(|(name, old)| self.salvage(&step(pointer, name), old))
            }
            (Value::Array(olds), Value::Array(items)) => self.salvage_items(pointer, olds, items),
            _ => {}
        }
    }

    /// An item is known by converting to the same, or else by its name, or else by its place in a
    /// list in which it alone has changed.
    fn salvage_items(&mut self, pointer: &str, olds: &[Value], items: &[Value]) {
        let (mut unused, mut changed) = (Vec::from_iter(olds.iter().enumerate()), Vec::new());
        for (at, item) in items.iter().enumerate() {
            let place = format!("{pointer}/{at}");
            let could_be = |old: &Value| old["name"] == item["name"];
            match unused.iter().position(|(_, old)| could_be(old) && self.attempt([(&*place, *old)])) {
                Some(found) => drop(unused.remove(found)),
                None => changed.push((at, place)),
            }
        }
        for (at, place) in &changed {
            let name = &items[*at]["name"];
            let is_it = |(was_at, old): &&(usize, &Value)| match name {
                Value::Null => was_at == at && unused.len() == 1 && changed.len() == 1,
                name => old["name"] == *name,
            };
            unused.iter().filter(is_it).take(1).for_each(|(_, old)| self.salvage(place, old));
        }
    }
}

fn put(mut spec: Value, (pointer, value): (&str, &Value)) -> Value {
    let Some((parent, name)) = pointer.rsplit_once('/') else { return spec };
    let name = name.replace("~1", "/").replace("~0", "~");
    match (spec.pointer_mut(parent), value) {
        (Some(Value::Object(fields)), Value::Null) => drop(fields.remove(&name)),
        (Some(Value::Object(fields)), value) => drop(fields.insert(name, value.clone())),
        (Some(Value::Array(items)), value) => name
            .parse()
            .ok()
            .and_then(|at: usize| items.get_mut(at))
            .into_iter()
            .for_each(|item| item.clone_from(value)),
        _ => {}
    }
    spec
}

fn step(pointer: &str, name: &str) -> String {
    format!("{pointer}/{}", name.replace('~', "~0").replace('/', "~1"))
}

/// Gives each required field that is absent its zero. To work out who owns what in an apply, the
/// server converts specs from which it has taken fields.
fn complete(value: &mut Value, schema: &Value) {
    match value {
        Value::Object(fields) => {
            for name in schema["required"].as_array().into_iter().flatten().filter_map(Value::as_str) {
                let field = &schema["properties"][name];
                fields.entry(name).or_insert_with(|| match field["type"].as_str() {
                    _ if field["enum"].is_array() => field["enum"][0].clone(),
                    Some("object") => json!({}),
                    Some("array") => json!([]),
                    Some("string") => json!(""),
                    Some("boolean") => json!(false),
                    _ => json!(field["minimum"].as_f64().unwrap_or_default() as i64),
                });
            }
            for (name, field) in fields {
                complete(field, schema["properties"].get(name).unwrap_or(&schema["additionalProperties"]));
            }
        }
        Value::Array(items) => items.iter_mut().for_each(|item| complete(item, &schema["items"])),
        _ => {}
    }
}

/// A list is kept whole, since an item can't be told by its place once the list has changed.
fn differences(pointer: &str, original: &Value, returned: &Value, found: &mut Remainder) {
    match (original, returned) {
        _ if original == returned => {}
        (Value::Object(ours), Value::Object(theirs)) => {
            for name in ours.keys().chain(theirs.keys().filter(|name| !ours.contains_key(*name))) {
                differences(&step(pointer, name), &original[name], &returned[name], found);
            }
        }
        _ => drop(found.insert(pointer.to_owned(), original.clone())),
    }
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}
