//! Checking that a new pod can be created before the pod that it replaces is deleted.

use std::collections::BTreeMap;

use windvane::{access::Owns, k8s_openapi::api::core::v1::Container, prelude::*};

use crate::volume::amount;

/// The reason of the error from [`check`].
pub const POD_REFUSED: &str = "PodRefused";

/// Fails with the reason [`POD_REFUSED`] unless the API server would accept `new` once `old` has been deleted.
///
/// The caller leaves `old` running, reports the error, and goes on with whatever else the cluster needs.
pub async fn check(cx: &Context<impl Owns<Pod>>, old: &Pod, new: Pod) -> Result<()> {
    match cx.dry_run(new).await {
        Err(refusal) if !fits_quota_without(old, &refusal.to_string()) => {
            Err(refusal.context("the pods keep their current settings").with_reason(POD_REFUSED))
        }
        _ => Ok(()),
    }
}

/// Whether `refusal` is from a ResourceQuota that has room for the new pod in place of `old`.
///
/// The API server gives the figures only in its message: `exceeded quota: NAME, requested: …, used: …, limited: …`.
/// It checks quotas last, so the pod has passed everything else.
fn fits_quota_without(old: &Pod, refusal: &str) -> bool {
    let fits = || {
        let figures = refusal.split_once("exceeded quota: ")?.1;
        let requested = quota_figures(figures, "requested")?;
        let used = quota_figures(figures, "used")?;
        let limited = quota_figures(figures, "limited")?;
        for (resource, requested) in requested {
            let freed = quota_usage(old, resource);
            let total = used.get(resource)? - freed + requested;
            // The sum of decimal fractions, such as 100m and 200m, is not exact.
            if total > limited.get(resource)? * (1.0 + 1e-9) {
                return Some(false);
            }
        }
        Some(true)
    };
    fits().unwrap_or(false)
}

/// Reads a list such as `used: limits.cpu=2,pods=3`.
fn quota_figures<'a>(message: &'a str, name: &str) -> Option<BTreeMap<&'a str, f64>> {
    let list = message.split_once(&format!(", {name}: "))?.1.split_whitespace().next()?;
    let figures = list.trim_end_matches([',', ':']).split(',').map(|figure| {
        let (resource, quantity) = figure.split_once('=')?;
        Some((resource, amount(quantity)?))
    });
    figures.collect()
}

/// How much of a quota's `resource` a pod uses. Init containers run one at a time, before the others.
fn quota_usage(pod: &Pod, resource: &str) -> f64 {
    if matches!(resource, "pods" | "count/pods") {
        return 1.0;
    }
    let usage = |container: &Container| {
        let resources = container.resources.as_ref()?;
        let quantity = match resource.strip_prefix("limits.") {
            Some(name) => resources.limits.as_ref()?.get(name),
            None => resources.requests.as_ref()?.get(resource.trim_start_matches("requests.")),
        };
        amount(&quantity?.0)
    };
    let Some(spec) = &pod.spec else { return 0.0 };
    let together = spec.containers.iter().filter_map(usage).sum();
    spec.init_containers.iter().flatten().filter_map(usage).fold(together, f64::max)
}

#[cfg(test)]
mod tests {
    use windvane::serde_json::{from_value, json};

    use super::*;

    #[test]
    fn a_quota_is_judged_as_if_the_old_pod_were_gone() {
        let resources = json!({"limits": {"memory": "1Gi"}, "requests": {"cpu": "100m"}});
        let container = json!({"name": "database", "resources": resources});
        let old =
            from_value(json!({"spec": {"containers": [container], "initContainers": [container]}})).unwrap();
        for (figures, fits) in [
            ("requested: pods=1, used: pods=3, limited: pods=3", true),
            ("requested: pods=1, used: pods=3, limited: pods=2", false),
            ("requested: limits.memory=1536Mi, used: limits.memory=3Gi, limited: limits.memory=3584Mi", true),
            ("requested: limits.memory=2Gi, used: limits.memory=3Gi, limited: limits.memory=3584Mi", false),
            ("requested: cpu=100m,pods=1, used: cpu=300m,pods=3, limited: cpu=300m,pods=3", true),
            ("requested: cpu=200m,pods=1, used: cpu=300m,pods=3, limited: cpu=300m,pods=3", false),
        ] {
            let refusal = format!("pods \"a\" is forbidden: exceeded quota: team, {figures}");
            assert_eq!(fits_quota_without(&old, &refusal), fits, "{figures}");
        }
        assert!(!fits_quota_without(&old, "pods \"a\" is forbidden: violates PodSecurity"));
    }
}
