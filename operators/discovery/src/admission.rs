//! The two webhooks: when the API server calls them, and how it is answered. Both fail closed.

use windvane::{
    Call, Extension,
    k8s_openapi::{
        api::admissionregistration::v1::{
            MatchCondition, MutatingWebhook, MutatingWebhookConfiguration, RuleWithOperations,
            ServiceReference, ValidatingWebhook, ValidatingWebhookConfiguration, WebhookClientConfig,
        },
        apimachinery::pkg::apis::meta::v1::LabelSelector,
    },
    kube::{
        Client, Resource,
        core::{
            DynamicObject,
            admission::{AdmissionRequest, AdmissionResponse, AdmissionReview},
        },
    },
    prelude::*,
    serde_json::{self, Value, json},
};
use windvane_inspect::{Inspector, Right};

use crate::{api::Binding, functions, guard, server::Discovery};

/// With the value `enabled`, a namespace has functions.
const OPT_IN_LABEL: &str = "discovery.windvane.dev/functions";
/// Who the API server is to itself.
const API_SERVER: &str = "system:apiserver";
/// An owner that is not there has a Binding deleted, a pause stops its work, and a lost finalizer its undoing.
/// A Binding that loses the annotation `not-admitted` is admitted by the next restore.
const CHANGES_WHAT_IS_BOUND: &str = "object == null || oldObject == null || object.spec != oldObject.spec \
    || object.metadata.?ownerReferences.orValue([]) != oldObject.metadata.?ownerReferences.orValue([]) \
    || object.metadata.?annotations[?'windvane.dev/paused'].orValue('') \
        != oldObject.metadata.?annotations[?'windvane.dev/paused'].orValue('') \
    || oldObject.metadata.?annotations[?'discovery.windvane.dev/not-admitted'].hasValue() \
        && !object.metadata.?annotations[?'discovery.windvane.dev/not-admitted'].hasValue() \
    || oldObject.metadata.?finalizers.orValue([]).exists(it, !(it in object.metadata.?finalizers.orValue([])))";

#[derive(Clone, Copy)]
pub enum Hook {
    Guard,
    Functions,
}

impl Hook {
    pub fn at(path: &str) -> Option<Self> {
        [Self::Guard, Self::Functions].into_iter().find(|hook| hook.path() == path)
    }

    fn path(self) -> &'static str {
        match self {
            Self::Guard => "bindingreviews",
            Self::Functions => "functionreviews",
        }
    }

    pub fn name(self) -> String {
        format!("{}.discovery.windvane.dev", self.path())
    }

    fn client(self) -> WebhookClientConfig {
        let path = Some(format!("/apis/{}/{}/{}", Discovery::GROUP, Discovery::VERSION, self.path()));
        let service = ServiceReference {
            namespace: "default".into(),
            name: "kubernetes".into(),
            port: Some(443),
            path,
        };
        WebhookClientConfig { service: Some(service), ..WebhookClientConfig::default() }
    }

    pub async fn answer(self, call: Call, client: Client) -> Result<Value> {
        if call.user.username.as_deref() != Some(API_SERVER) {
            return Err(Error::invalid("only the API server says who asks").with_reason("Forbidden"));
        }
        let review: AdmissionReview<DynamicObject> =
            serde_json::from_slice(&call.body).map_err(Error::invalid)?;
        let request: AdmissionRequest<_> = review.try_into()?;
        let mut response = AdmissionResponse::from(&request);
        let (given, old) = (json!(request.object), json!(request.old_object));
        let inspector = async || Inspector::new(client.clone(), Some(request.user_info.clone())).await;
        let verdict = async {
            let mut object = given.clone();
            match self {
                Self::Guard => guard::judge(&inspector().await?, &given, &old).await?,
                Self::Functions => {
                    let calls = functions::find(&given, &old)?;
                    if !calls.is_empty() {
                        functions::run(&inspector().await?, calls, &mut object, request.dry_run).await?;
                    }
                }
            }
            Ok::<_, Error>(object)
        };
        match verdict.await {
            Ok(object) if object == given => {}
            Ok(object) => response = response.with_patch(json_patch::diff(&given, &object))?,
            Err(error) => {
                response = response.deny(error.to_string());
                (response.result.code, response.result.reason) = (403, "Forbidden".into());
            }
        }
        Ok(json!(response.into_review()))
    }
}

/// Fails unless the requester has that right.
pub async fn demand(inspector: &Inspector, right: Right<'_>) -> Result<()> {
    if inspector.allows(right).await? {
        return Ok(());
    }
    let Right { verb, resource, namespace, name, .. } = right;
    let place = namespace.map(|namespace| format!(" in namespace {namespace}")).unwrap_or_default();
    let what = name.map_or(format!("all {resource}"), |name| format!("{resource}/{name}"));
    Err(Error::invalid(format_args!("you may not {verb} {what}{place} yourself")))
}

fn rule(operations: &[&str], group: &str, resources: &[&str]) -> RuleWithOperations {
    let list = |words: &[&str]| Some(words.iter().map(ToString::to_string).collect());
    RuleWithOperations {
        operations: list(operations),
        api_groups: list(&[group]),
        api_versions: list(&["*"]),
        resources: list(resources),
        scope: Some("Namespaced".into()),
    }
}

fn conditions<const N: usize>(all: [(&str, &str); N]) -> Option<Vec<MatchCondition>> {
    Some(
        all.map(|(name, expression)| MatchCondition { name: name.into(), expression: expression.into() })
            .into(),
    )
}

pub fn validating() -> ValidatingWebhookConfiguration {
    let webhook = ValidatingWebhook {
        name: Hook::Guard.name(),
        client_config: Hook::Guard.client(),
        rules: Some(vec![rule(
            &["CREATE", "UPDATE", "DELETE"],
            &Binding::group(&()),
            &[&Binding::plural(&())],
        )]),
        match_conditions: conditions([
            ("changes-what-is-bound", CHANGES_WHAT_IS_BOUND),
            (
                "not-the-collector-nor-a-namespace-that-goes",
                "!request.userInfo.username.matches('^system:(kube-controller-manager|serviceaccount:kube-system:(namespace-controller|generic-garbage-collector))$')",
            ),
        ]),
        admission_review_versions: vec!["v1".into()],
        failure_policy: Some("Fail".into()),
        side_effects: "None".into(),
        ..ValidatingWebhook::default()
    };
    ValidatingWebhookConfiguration {
        metadata: build::metadata(&Hook::Guard.name()),
        webhooks: Some(vec![webhook]),
    }
}

/// It sees little that a cluster needs in order to come back, and no Secret.
pub fn mutating() -> MutatingWebhookConfiguration {
    let webhook = MutatingWebhook {
        name: Hook::Functions.name(),
        client_config: Hook::Functions.client(),
        rules: Some(vec![rule(&["CREATE", "UPDATE"], "*", &["*"])]),
        namespace_selector: Some(LabelSelector {
            match_labels: Some([(OPT_IN_LABEL.into(), "enabled".into())].into()),
            match_expressions: None,
        }),
        match_conditions: conditions([
            (
                "custom-resources-workloads-and-config-maps",
                "request.resource.group.contains('.') ? !request.resource.group.endsWith('.k8s.io') : request.resource.resource in ['configmaps', 'deployments', 'statefulsets', 'daemonsets', 'jobs', 'cronjobs']",
            ),
            // A controller would lend its own rights to whatever text a user had got it to copy.
            (
                "not-a-child",
                "!has(object.metadata.ownerReferences) && !(has(object.metadata.annotations) && 'windvane.dev/parent' in object.metadata.annotations)",
            ),
        ]),
        admission_review_versions: vec!["v1".into()],
        failure_policy: Some("Fail".into()),
        side_effects: "NoneOnDryRun".into(),
        ..MutatingWebhook::default()
    };
    MutatingWebhookConfiguration {
        metadata: build::metadata(&Hook::Functions.name()),
        webhooks: Some(vec![webhook]),
    }
}
