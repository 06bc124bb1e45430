//! The aggregated API.

use serde::Serialize;
use tokio::{sync::Semaphore, time::timeout};
use windvane::{
    Call, Extension, Reply,
    k8s_openapi::api::rbac::v1::{ClusterRole, ClusterRoleBinding, PolicyRule, RoleRef, Subject},
    kube::Client,
    prelude::*,
    serde_json::json,
};
use windvane_inspect::{Inspector, Node};

use crate::admission;

#[windvane::access(
    raw(group = "*", resources = ["*"], verbs = ["get", "list"], cluster_scoped),
    raw(group = "authorization.k8s.io", resources = ["subjectaccessreviews"], verbs = ["create"], cluster_scoped),
    raw(group = "", resources = ["configmaps", "persistentvolumeclaims", "pods", "secrets", "services"], verbs = ["patch"]),
    raw(group = "apps", resources = ["daemonsets", "deployments", "statefulsets"], verbs = ["patch"]),
    raw(group = "batch", resources = ["cronjobs", "jobs"], verbs = ["patch"])
)]
pub struct Discovery;

/// Anyone may ask, and the same process answers for admission, which must not be kept waiting.
static QUESTIONS: Semaphore = Semaphore::const_new(4);
/// The API server gives up after a minute.
const DEADLINE: Duration = Duration::from_secs(50);

/// A node of a tree, as KubePlus writes it.
#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
struct Composition<'a> {
    level: usize,
    kind: &'a str,
    name: &'a str,
    namespace: &'a str,
    status: &'a str,
    children: Vec<Composition<'a>>,
}

impl<'a> Composition<'a> {
    fn of(node: &'a Node, level: usize) -> Self {
        let readiness = node.ready.map(|ready| if ready { "Ready" } else { "NotReady" });
        Self {
            level,
            kind: &node.kind,
            name: &node.name,
            namespace: node.namespace.as_deref().unwrap_or_default(),
            status: node.phase.as_deref().or(readiness).unwrap_or_default(),
            children: node.children.iter().map(|child| Self::of(child, level + 1)).collect(),
        }
    }
}

impl Extension for Discovery {
    const GROUP: &'static str = "platform-as-code";
    const VERSION: &'static str = "v1";
    const RESOURCES: &'static [&'static str] = &["composition", "man"];

    async fn answer(&self, call: Call, client: Client) -> Result<Reply> {
        if let Some(hook) = admission::Hook::at(&call.path) {
            return hook.answer(call, client).await.map(Reply::Json);
        }
        if !Self::RESOURCES.contains(&&*call.path) {
            return Err(Error::invalid("this API has man and composition").with_reason("NotFound"));
        }
        let in_turn = async {
            let _turn = QUESTIONS.acquire().await?;
            inspect(call, client).await
        };
        let late = |_| Error::failed(format_args!("there was no answer in {} s", DEADLINE.as_secs()));
        timeout(DEADLINE, in_turn).await.map_err(late)?
    }
}

async fn inspect(call: Call, client: Client) -> Result<Reply> {
    let given = |name: &str| call.param(name).map(str::trim).filter(|value| !value.is_empty());
    let needed = |name| given(name).ok_or_else(|| Error::invalid(format_args!("give the parameter {name}")));
    let (kind, namespace) = (needed("kind")?, given("namespace").unwrap_or("default"));
    let inspector = Inspector::new(client, Some(call.user.clone())).await?;
    let kind = inspector.kind(kind)?;
    if call.path == "man" {
        return inspector.man(kind, namespace).await.map(Reply::Text);
    }
    let forest =
        inspector.trees(kind, namespace, Some(needed("instance")?).filter(|name| *name != "*")).await?;
    Ok(Reply::Json(json!(Vec::from_iter(forest.roots.iter().map(|root| Composition::of(root, 1))))))
}

/// Anyone may ask, since the answer has only what the caller may read.
pub fn open_to_all() -> (ClusterRole, ClusterRoleBinding) {
    const RBAC: &str = "rbac.authorization.k8s.io";
    let name = "windvane:discovery:callers";
    let rule = PolicyRule {
        api_groups: Some(vec![Discovery::GROUP.into()]),
        resources: Some(Discovery::RESOURCES.iter().map(ToString::to_string).collect()),
        // A GET with no name is a list.
        verbs: vec!["list".into()],
        ..PolicyRule::default()
    };
    let everyone = Subject {
        api_group: Some(RBAC.into()),
        kind: "Group".into(),
        name: "system:authenticated".into(),
        namespace: None,
    };
    let role_ref = RoleRef { api_group: RBAC.into(), kind: "ClusterRole".into(), name: name.into() };
    (
        ClusterRole { metadata: build::metadata(name), rules: Some(vec![rule]), aggregation_rule: None },
        ClusterRoleBinding { metadata: build::metadata(name), role_ref, subjects: Some(vec![everyone]) },
    )
}
