//! From a kubeconfig to a client.

use kube::{
    Client, Config,
    config::{KubeConfigOptions, Kubeconfig},
};

use crate::{Error, Result};

/// A client that sends each request once. Retries are [`wrap`](super::wrap)'s, behind the fence.
pub(crate) fn connect(mut config: Config) -> Result<Client> {
    config.default_retry = false;
    Ok(Client::try_from(config)?)
}

/// Reads a kubeconfig that a namespace's user may have written.
///
/// A kubeconfig can name a program to run, or a file to send as its token, such as the operator's
/// own. Only one that holds all it needs is accepted.
pub(crate) async fn from_secret(bytes: &[u8]) -> Result<Config> {
    // The parser's message quotes the text, which is secret.
    let parsed = str::from_utf8(bytes).ok().and_then(|text| Kubeconfig::from_yaml(text).ok());
    let file = parsed.ok_or_else(|| Error::invalid("it is not a kubeconfig in YAML or JSON"))?;

    let users = file.auth_infos.iter().filter_map(|named| named.auth_info.as_ref()).flat_map(|user| {
        [
            ("exec", user.exec.is_some()),
            ("auth-provider", user.auth_provider.is_some()),
            ("tokenFile", user.token_file.is_some()),
            ("client-certificate", user.client_certificate.is_some()),
            ("client-key", user.client_key.is_some()),
        ]
    });
    let clusters = file.clusters.iter().filter_map(|named| named.cluster.as_ref());
    let mut fields = users
        .chain(clusters.map(|cluster| ("certificate-authority", cluster.certificate_authority.is_some())));
    if let Some((field, _)) = fields.find(|(_, is_set)| *is_set) {
        return Err(Error::invalid(format_args!(
            "`{field}` would use a file or a program of the operator's; give a `token` or `…-data` fields"
        )));
    }
    let has_proxy = file
        .clusters
        .iter()
        .any(|named| named.cluster.as_ref().is_some_and(|cluster| cluster.proxy_url.is_some()));
    let config =
        Config::from_custom_kubeconfig(file, &KubeConfigOptions::default()).await.map_err(Error::invalid)?;
    // Or the operator could be pointed at any plain web service that only it can reach.
    if has_proxy || config.cluster_url.scheme_str() != Some("https") {
        return Err(Error::invalid("`server` must be an https URL, with no `proxy-url`"));
    }
    Ok(config)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn kubeconfig(mut cluster: Value, user: Value) -> String {
        cluster["server"] = cluster.get("server").cloned().unwrap_or(json!("https://127.0.0.1:1"));
        let context = json!({"name": "c", "context": {"cluster": "c", "user": "u"}});
        let (clusters, users) =
            (json!([{"name": "c", "cluster": cluster}]), json!([{"name": "u", "user": user}]));
        json!({"current-context": "c", "contexts": [context], "clusters": clusters, "users": users})
            .to_string()
    }

    #[tokio::test]
    async fn only_a_self_contained_kubeconfig_is_accepted() {
        from_secret(kubeconfig(json!({}), json!({"token": "t"})).as_bytes()).await.unwrap();
        for (field, cluster, user) in [
            ("server", json!({"server": "http://127.0.0.1:1"}), json!({})),
            ("server", json!({"proxy-url": "http://127.0.0.1:1"}), json!({})),
            ("exec", json!({}), json!({"exec": {"command": "absent"}})),
            ("auth-provider", json!({}), json!({"auth-provider": {"name": "gcp", "config": {}}})),
            ("tokenFile", json!({}), json!({"tokenFile": "absent"})),
            ("client-certificate", json!({}), json!({"client-certificate": "absent"})),
            ("client-key", json!({}), json!({"client-key": "absent"})),
            ("certificate-authority", json!({"certificate-authority": "absent"}), json!({})),
        ] {
            let error = from_secret(kubeconfig(cluster, user).as_bytes()).await.unwrap_err();
            assert!(error.to_string().starts_with(&format!("`{field}`")), "{error}");
        }
    }
}
