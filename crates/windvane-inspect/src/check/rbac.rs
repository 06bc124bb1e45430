//! What an operator's own pods may do. Roles that are bound to others are not its business.

use std::collections::BTreeSet;

use windvane::serde_json::Value;

use super::{
    Finding, Judgement,
    Level::{self, Error, Warning},
    Rule,
    subject::{Form, Object, Subject, words},
    watching::watched,
};
use crate::list;

pub(super) const RULES: [Rule; 5] = [
    Rule {
        id: "wildcards",
        title: "Its roles name what they allow",
        remedy: "List the groups, resources and verbs. A wildcard also grants whatever is added later.",
        judge: wildcards,
    },
    Rule {
        id: "escalation",
        title: "It cannot give itself more",
        remedy: "Remove the right, or limit it with resourceNames or to a namespace.",
        judge: escalation,
    },
    Rule {
        id: "all-secrets",
        title: "It cannot read every Secret in the cluster",
        remedy: "Grant Secrets by a Role in each namespace that it serves.",
        judge: all_secrets,
    },
    Rule {
        id: "cluster-scope",
        title: "It has rights only where it works",
        remedy: "Bind the role by a RoleBinding in each namespace that it watches.",
        judge: cluster_scope,
    },
    Rule {
        id: "operator-pod",
        title: "Its own pods are confined, and their images pinned",
        remedy: "Meet the `restricted` Pod Security level, and name a version of each image.",
        judge: operator_pod,
    },
];

pub(super) const RBAC: &str = "rbac.authorization.k8s.io";
const ADMISSION: &str = "admissionregistration.k8s.io";

/// Verbs, a group, a resource, and what follows from having them in the whole cluster, on any name.
const ESCALATIONS: [(&[&str], &str, &str, &str); 12] = [
    (&["escalate"], RBAC, "clusterroles", "write a role with rights that it lacks"),
    (&["escalate"], RBAC, "roles", "write a role with rights that it lacks"),
    (&["bind"], RBAC, "clusterroles", "bind any role, cluster-admin too"),
    (&["bind"], RBAC, "roles", "bind any role"),
    (&["impersonate"], "", "users", "act as any user"),
    (&["impersonate"], "", "groups", "act as any group"),
    (&["impersonate"], "", "serviceaccounts", "act as any service account"),
    (&["create"], "", "serviceaccounts/token", "get a token of any service account"),
    (&["get", "create"], "", "nodes/proxy", "run commands in any pod, through the kubelet"),
    // Over a WebSocket, `get` is enough.
    (&["get", "create"], "", "pods/exec", "run commands in any pod"),
    (&["create", "update", "patch"], ADMISSION, "mutatingwebhookconfigurations", "see and change any write"),
    (
        &["create", "update", "patch"],
        ADMISSION,
        "validatingwebhookconfigurations",
        "see any write, Secrets too",
    ),
];

/// One rule of a role that is bound to the operator.
pub(super) struct Grant<'a> {
    role: &'a Object,
    path: String,
    pub rule: &'a Value,
    is_cluster_wide: bool,
}

impl Grant<'_> {
    /// On some name.
    pub fn allows(&self, verb: &str, group: &str, resource: &str) -> bool {
        let has =
            |field: &str, word: &str| words(&self.rule[field]).iter().any(|it| *it == word || *it == "*");
        let of_any = resource
            .split_once('/')
            .is_some_and(|(_, sub)| words(&self.rule["resources"]).contains(&&*format!("*/{sub}")));
        has("verbs", verb) && has("apiGroups", group) && (has("resources", resource) || of_any)
    }

    pub fn finding(&self, level: Level, reason: impl Into<String>) -> Finding {
        self.role.finding(level, &self.path, reason)
    }

    fn is_unbounded(&self) -> bool {
        self.is_cluster_wide && words(&self.rule["resourceNames"]).is_empty()
    }
}

/// The bindings that name one of its service accounts.
fn bindings(subject: &Subject) -> Vec<&Object> {
    let all = subject.all("ClusterRoleBinding").chain(subject.all("RoleBinding"));
    // Namespaces are not compared, since published files have placeholders for them.
    all.filter(|binding| subject.pods().iter().any(|pods| binds(binding, pods.account(), None))).collect()
}

/// Whether it names a service account: itself, as a user, or by a group. With no namespace, one of any.
pub(super) fn binds(binding: &Object, account: &str, namespace: Option<&str>) -> bool {
    let is_there = |given: Option<&str>| namespace.is_none() || given == namespace;
    list(&binding.value["subjects"]).any(|it| {
        let parts = Vec::from_iter(it["name"].as_str().unwrap_or_default().split(':'));
        match (it["kind"].as_str().unwrap_or_default(), &parts[..]) {
            ("ServiceAccount", &[name]) => {
                name == account && is_there(it["namespace"].as_str().or(binding.namespace()))
            }
            ("User", &["system", "serviceaccount", within, name]) => {
                name == account && is_there(Some(within))
            }
            ("Group", &["system", "serviceaccounts", within]) => is_there(Some(within)),
            ("Group", ["system", "serviceaccounts" | "authenticated"]) => true,
            _ => false,
        }
    })
}

/// And why there may be more.
pub(super) fn grants(subject: &Subject) -> (Vec<Grant<'_>>, Option<String>) {
    let (mut grants, mut unknown) = (Vec::<Grant>::new(), BTreeSet::new());
    let mut add = |role, path: &str, rules, is_cluster_wide| {
        for (at, rule) in list(rules).enumerate() {
            match grants.iter_mut().find(|known| std::ptr::eq(known.rule, rule)) {
                Some(known) => known.is_cluster_wide |= is_cluster_wide,
                None => grants.push(Grant { role, path: format!("{path}[{at}]"), rule, is_cluster_wide }),
            }
        }
    };
    for binding in bindings(subject) {
        let named = &binding.value["roleRef"];
        let roles =
            subject.objects.iter().filter(|it| named["kind"] == it.kind() && named["name"] == it.name());
        let role = roles.min_by_key(|role| role.namespace() != binding.namespace());
        match role.filter(|role| subject.form == Form::Live || role.value["aggregationRule"].is_null()) {
            Some(role) => add(role, "rules", &role.value["rules"], binding.kind() == "ClusterRoleBinding"),
            None => drop(unknown.insert(named["name"].as_str().unwrap_or_default())),
        }
    }
    for version in subject.versions() {
        let spec = &version.value["spec"];
        // OLM makes the namespaced ones cluster-wide where the operator is installed for all namespaces.
        let mut modes = list(&spec["installModes"]).filter(|mode| mode["supported"] == true);
        let is_wide = modes.any(|mode| mode["type"] == "AllNamespaces");
        for (field, is_cluster_wide) in [("permissions", is_wide), ("clusterPermissions", true)] {
            for (at, grant) in list(&spec["install"]["spec"][field]).enumerate() {
                add(
                    version,
                    &format!("spec.install.spec.{field}[{at}].rules"),
                    &grant["rules"],
                    is_cluster_wide,
                );
            }
        }
    }
    let doubt = match (subject.pods().is_empty(), unknown.is_empty()) {
        (true, _) => Some("there is no workload, so it is not known which roles are the operator's".into()),
        (_, false) => {
            Some(format!("the rules of these roles are not here: {}", Vec::from_iter(unknown).join(", ")))
        }
        _ if grants.is_empty() => Some("no role is bound to its service account here".into()),
        _ => None,
    };
    (grants, doubt)
}

fn each(subject: &Subject, judge: impl Fn(&Grant) -> Option<Finding>) -> Judgement {
    let (grants, doubt) = grants(subject);
    Judgement::from_iter(grants.iter().filter_map(judge)).doubting(doubt)
}

fn wildcards(subject: &Subject) -> Judgement {
    each(subject, |grant| {
        let wild = Vec::from_iter(
            ["apiGroups", "resources", "verbs"]
                .into_iter()
                .filter(|it| words(&grant.rule[it]).contains(&"*")),
        );
        let (groups, resources) = (words(&grant.rule["apiGroups"]), words(&grant.rule["resources"]));
        let is_own = |group: &&str| subject.crds().any(|crd| crd.value["spec"]["group"] == *group);
        let level = if groups.iter().all(is_own) { Warning } else { Error };
        let reason = format!("`*` for {}, on {resources:?} in {groups:?}", wild.join(" and "));
        (!wild.is_empty() && !groups.is_empty()).then(|| grant.finding(level, reason))
    })
}

fn escalation(subject: &Subject) -> Judgement {
    let mut judgement = each(subject, |grant| {
        let allowed = ESCALATIONS.iter().filter(|(verbs, group, resource, _)| {
            verbs.iter().any(|verb| grant.allows(verb, group, resource))
        });
        let powers = Vec::from_iter(BTreeSet::from_iter(allowed.map(|(.., power)| *power)));
        let is_supreme = |name: &&str| ["cluster-admin", "system:masters"].contains(name);
        // A name is no limit if it is the highest, or that of a role whose rules it may write.
        let is_limitless = grant.is_unbounded()
            || grant.is_cluster_wide
                && (words(&grant.rule["resourceNames"]).iter().any(is_supreme)
                    || grant.allows("escalate", RBAC, "clusterroles"));
        (is_limitless && !powers.is_empty())
            .then(|| grant.finding(Error, format!("it may {}", powers.join("; "))))
    });
    // In a cluster their rules are known, and have been judged.
    for binding in bindings(subject).into_iter().filter(|_| subject.form != Form::Live) {
        let role = binding.value["roleRef"]["name"].as_str().unwrap_or_default();
        if role == "cluster-admin"
            || ["admin", "edit"].contains(&role) && binding.kind() == "ClusterRoleBinding"
        {
            judgement.findings.push(binding.finding(
                Error,
                "roleRef",
                format!("it has the built-in role {role}"),
            ));
        }
    }
    judgement
}

fn all_secrets(subject: &Subject) -> Judgement {
    each(subject, |grant| {
        let verbs = Vec::from_iter(
            ["get", "list", "watch"].into_iter().filter(|verb| grant.allows(verb, "", "secrets")),
        );
        let reason = format!("it may {} Secrets in every namespace", verbs.join(", "));
        (grant.is_unbounded() && !verbs.is_empty()).then(|| grant.finding(Error, reason))
    })
}

fn cluster_scope(subject: &Subject) -> Judgement {
    const NAMESPACED: [(&str, &str); 7] = [
        ("", "pods"),
        ("", "secrets"),
        ("", "configmaps"),
        ("", "services"),
        ("", "persistentvolumeclaims"),
        ("apps", "deployments"),
        ("apps", "statefulsets"),
    ];
    let watched = watched(subject);
    let mut judgement = each(subject, |grant| {
        let has = |(group, resource): &&(&str, &str)| {
            ["get", "list", "create", "patch", "update", "delete"]
                .iter()
                .any(|verb| grant.allows(verb, group, resource))
        };
        let resources = Vec::from_iter(NAMESPACED.iter().filter(has).map(|(_, resource)| *resource));
        let reason = format!(
            "it watches only {}, yet has rights on {} everywhere",
            watched.as_deref().ok()?.first()?,
            resources.join(", ")
        );
        (grant.is_unbounded() && !resources.is_empty()).then(|| grant.finding(Error, reason))
    });
    judgement.doubt = judgement.doubt.or(watched.err());
    judgement
}

/// What keeps a pod from the `restricted` level, of the things that matter most.
pub(super) fn laxities(pod: &Value) -> Vec<(Level, String)> {
    let mut found = Vec::new();
    let shared = ["hostNetwork", "hostPID", "hostIPC"].into_iter().filter(|field| pod[field] == true);
    found.extend(shared.map(|field| (Error, format!("it has {field}"))));
    found.extend(
        list(&pod["volumes"])
            .any(|it| it["hostPath"].is_object())
            .then(|| (Error, "it mounts a hostPath".into())),
    );
    for container in list(&pod["initContainers"]).chain(list(&pod["containers"])) {
        let (own, name) = (&container["securityContext"], container["name"].as_str().unwrap_or_default());
        let setting = |field| own.get(field).unwrap_or(&pod["securityContext"][field]);
        let is_not_root =
            setting("runAsNonRoot") == true || setting("runAsUser").as_u64().is_some_and(|user| user > 0);
        let added = words(&own["capabilities"]["add"]).into_iter().find(|it| *it != "NET_BIND_SERVICE");
        found.extend(added.map(|added| (Error, format!("container {name} has the capability {added}"))));
        let port =
            list(&container["ports"]).find_map(|port| port["hostPort"].as_u64().filter(|port| *port > 0));
        found.extend(port.map(|port| (Error, format!("container {name} has the host's port {port}"))));
        found.extend(match () {
            () if own["privileged"] == true => Some((Error, format!("container {name} is privileged"))),
            () if !is_not_root => {
                Some((Warning, format!("nothing keeps container {name} from running as root")))
            }
            () if own["allowPrivilegeEscalation"] != false => {
                Some((Warning, format!("container {name} may gain privileges")))
            }
            () => None,
        });
    }
    found
}

fn operator_pod(subject: &Subject) -> Judgement {
    let all = subject.pods();
    let findings = all.iter().flat_map(|pods| {
        let images = pods.containers().filter_map(|container| container["image"].as_str());
        let floats = |image: &&str| {
            image.ends_with(":latest") || !image.rsplit('/').take(1).any(|name| name.contains(':'))
        };
        let floating =
            images.filter(floats).map(|image| (Warning, format!("the image {image} has no version")));
        laxities(pods.spec)
            .into_iter()
            .chain(floating)
            .map(|(level, reason)| pods.object.finding(level, &pods.path, reason))
    });
    Judgement::from_iter(findings).doubting(all.is_empty().then(|| "there is no workload".into()))
}
