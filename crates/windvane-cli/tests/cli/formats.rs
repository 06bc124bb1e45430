//! What `windvane manifests` makes, judged by the programs that read it.

use std::{collections::BTreeMap, fs};

use windvane::serde_json::{self, Value};
use windvane_test::json;

use crate::{
    images::{log_in, registry},
    scaffold::BUILDING,
    user::{User, in_lab},
};

/// A kind that is large, has text that means something to Helm, YAML and Markdown, and joins a role.
const CRANE: &str = r#"
/// Lifts {{ .Values.nothing }} | <b>high</b>.
#[windvane::resource(group = "shop.example.com", version = "v1", open_to(view))]
pub struct CraneSpec {
    pub template: Option<windvane::k8s_openapi::api::core::v1::PodTemplateSpec>,
    /// yes
    #[default("on")]
    pub y: String,
    #[default("0755")]
    pub mode: String,
    #[schemars(range(max = 2147483647))]
    pub height: Option<i64>,
}
"#;

/// Every value that there is, as somebody might type it.
const VALUES: &str = "\u{feff}namespaces: [b, '123', b]\r
image: example.com/shop:2\r
imagePullPolicy: Always\r
imagePullSecrets: [{name: registry}]\r
replicas: 3\r
shards: {a: shard=a, rest: 'shard notin (a)'}\r
resources: {requests: {cpu: 20m, memory: 1Gi}}\r
args: [--log-format=json]\r
env: [{name: PORT, value: 5432}, {name: TEXT, value: '{{ x }}: \"no\"'}, {name: KEY, valueFrom: {secretKeyRef: {name: s, key: k}}}]\r
envFrom: [{secretRef: {name: database}}]\r
volumes: [{name: ca, configMap: {name: ca}}]\r
volumeMounts: [{name: ca, mountPath: /ca}]\r
nodeSelector: {pool: system}\r
tolerations: [{operator: Exists}]\r
affinity: {nodeAffinity: {preferredDuringSchedulingIgnoredDuringExecution: [{weight: 1, preference: {matchExpressions: [{key: a, operator: Exists}]}}]}}\r
topologySpreadConstraints: [{topologyKey: zone, maxSkew: 2, whenUnsatisfiable: DoNotSchedule}]\r
priorityClassName: high\r
podLabels: {tier: 1}\r
podAnnotations: {scrape: true}\r
serviceAccountAnnotations: {example.com/role: 'arn:role'}\r
certManager: true\r
serviceMonitor: true\r
skipCrds: [cranes.shop.example.com]\r
";

fn grown(user: &User) {
    user.ok("windvane new shop; cd shop; windvane add api Crane --no-controller; rm samples/crane.yaml");
    user.ok("cd shop; windvane add webhook Shop; windvane add webhook Shop --convert v2; windvane add webhook Secret");
    fs::write(user.path("shop/src/crane.rs"), CRANE).unwrap();
}

/// As kubectl reads them, by kind, namespace and name.
fn objects(user: &User, printer: &str) -> BTreeMap<String, Value> {
    let json = user.in_lab(&format!(
        "{printer} >../printed.yaml; kubectl annotate --local -f ../printed.yaml -o json none-"
    ));
    let objects = serde_json::Deserializer::from_str(&json).into_iter::<Value>().map(Result::unwrap);
    let place = |object: &Value| {
        format!("{} {} {}", object["kind"], object["metadata"]["namespace"], object["metadata"]["name"])
    };
    objects.map(|object| (place(&object), object)).collect()
}

#[test]
fn the_chart_says_what_the_yaml_says_and_never_harms_a_crd() {
    let (user, _turn) = (User::new(), BUILDING.lock());
    grown(&user);
    user.ok("windvane lab up");
    let generate = "windvane manifests -f helm; cat $(find dist/helm -type f | sort)";
    let chart = user.in_lab(generate);
    assert_eq!(user.in_lab(generate), chart);
    user.in_lab("! grep -rE 'helm.sh/hook|lookup' dist/helm/templates");
    user.in_lab("helm lint --strict dist/helm; windvane check dist/helm; windvane check");
    let crds_alone = in_lab("windvane check --strict dist/helm/files/crds");
    assert!(user.refused(&crds_alone).contains("nothing here runs the operator"));
    assert!(user.refused(&in_lab("helm template dist/helm --set replica=2")).contains("replica"));

    for line in
        ["helm template dist/helm --kube-version 1.34.0 --set part=admin", "windvane manifests --part admin"]
    {
        assert!(user.refused(&in_lab(line)).contains("could intercept any request"));
    }

    fs::write(user.path("shop/all.yaml"), VALUES).unwrap();
    user.in_lab("echo '{part: admin, trustOwnNamespace: true}' >admin.yaml; echo '{part: operator, replicas: 1}' >operator.yaml; touch none.yaml");
    for values in ["none", "all", "admin", "operator"] {
        let helm =
            objects(&user, &format!("helm template dist/helm -n 42 --kube-version 1.34.0 -f {values}.yaml"));
        let plain = objects(&user, &format!("windvane manifests -n 42 --values {values}.yaml"));
        assert_eq!(Vec::from_iter(helm.keys()), Vec::from_iter(plain.keys()), "{values}");
        plain.iter().for_each(|(place, object)| {
            assert!(helm[place] == *object, "{values}: {}\n{object}", helm[place])
        });
        assert!(!json!(helm).to_string().contains("\"caBundle\":\""));
    }

    let crane = || user.in_lab("kubectl get crd cranes.shop.example.com -o json");
    user.in_lab("kubectl create namespace ops; helm install shop dist/helm -n ops");
    assert!(crane().contains("Lifts {{ .Values.nothing }}"));
    let made = user.in_lab(r#"echo '{"apiVersion": "shop.example.com/v1", "kind": "Crane", "metadata": {"name": "c"}, "spec": {}}' |
        kubectl create -f - -o jsonpath='{.spec.y} {.spec.mode}'"#);
    assert_eq!(made, "on 0755");
    user.in_lab("kubectl create rolebinding ann --clusterrole=edit --user=ann");
    let may =
        |what: &str| user.in_lab(&format!("kubectl auth can-i {what} --as=ann || true")).trim() == "yes";
    crate::user::eventually("the roles to be joined", || may("list cranes"));
    assert!(!may("create cranes") && !may("list shops"));
    assert!(user.refused(&in_lab("windvane undeploy -n ops")).contains("belongs to the Helm release shop"));

    user.in_lab("sed -i.old s/Lifts/Hoists/ src/crane.rs; windvane manifests -f helm; helm upgrade shop dist/helm -n ops");
    assert!(crane().contains("Hoists"));
    user.in_lab("helm uninstall shop -n ops; kubectl get crane c");

    // Installed by somebody else, and with plain `kubectl apply`, although it embeds a pod template.
    user.in_lab("kubectl delete crd cranes.shop.example.com");
    user.in_lab("sed 's/Hoists/Theirs/; s,windvane.dev/part-of,theirs,' dist/helm/files/crds/cranes*.json | kubectl apply -f -");
    assert!(user.refused(&in_lab("helm install shop dist/helm -n ops")).contains("cranes.shop.example.com"));
    user.in_lab("helm install shop dist/helm -n ops --set 'skipCrds={cranes.shop.example.com}'");
    assert!(
        user.refused(&in_lab("helm upgrade shop dist/helm -n ops --reset-values"))
            .contains("cranes.shop.example.com")
    );
    user.in_lab("helm uninstall shop -n ops");
    assert!(
        user.in_lab("windvane deploy --values admin.yaml 2>&1")
            .contains("cranes.shop.example.com is somebody else's")
    );
    assert!(crane().contains("Theirs"));
}

#[test]
fn the_bundle_the_reference_and_the_health_check_are_taken_by_their_readers() {
    let (user, _turn) = (User::new(), BUILDING.lock());
    grown(&user);
    user.ok("cd shop; mkdir -p dist/olm; echo mine >dist/olm/bundle.Dockerfile");
    assert!(user.refused("cd shop; windvane manifests -f olm").contains("bundle.Dockerfile is in the way"));
    user.ok("cd shop; mv dist/olm/bundle.Dockerfile dist/olm/.mine; windvane manifests -f olm --image example.com/shop:1; ls dist/olm/.mine");
    let validate = format!(
        "bundle=$PWD/shop/dist/olm; cd '{}/tests/olm'; go run . \"$bundle\"",
        env!("CARGO_MANIFEST_DIR")
    );
    user.ok(&validate);
    user.ok("windvane check shop/dist/olm");
    user.ok("rm shop/dist/olm/manifests/shops.*.crd.yaml");
    assert!(user.refused(&validate).contains("owned CRD"));

    let reference = user.ok("cd shop; windvane manifests -f docs");
    for line in [
        r"Lifts {{ .Values.nothing }} | &lt;b>high&lt;/b>.",
        "| `spec.replicas` | integer |  | How many pods to run. Default: `1`. Minimum: `0`. Maximum: `100`. |",
        "| `deployments (apps)` | create, delete, get, list, patch, watch | the watched namespaces | `ShopReconciler` |",
        "| `validate.v1.secrets` | CREATE, UPDATE |",
        "The built-in `view` role gains `cranes`.",
    ] {
        assert!(reference.lines().any(|found| found == line), "{line}\n{reference}");
    }

    user.ok("cd shop; windvane manifests -f argocd >../argocd-cm.yaml");
    let condition = |type_: &str, seen: i32| json!([{"type": type_, "status": "True", "observedGeneration": seen, "message": "why"}]);
    for (conditions, health) in [
        (json!(null), "Progressing"),
        (condition("Ready", 1), "Progressing"),
        (condition("Ready", 2), "Healthy"),
        (condition("Stalled", 2), "Degraded"),
        (condition("Paused", 2), "Suspended"),
    ] {
        let metadata = json!({"name": "s", "generation": 2});
        let shop = json!({"apiVersion": "shop.example.com/v1", "kind": "Shop", "metadata": metadata, "status": {"conditions": conditions}});
        fs::write(user.path("shop.json"), shop.to_string()).unwrap();
        let said = user
            .ok("argocd admin settings resource-overrides health shop.json --argocd-cm-path argocd-cm.yaml");
        assert!(said.contains(&format!("STATUS: {health}")), "{shop}: {said}");
    }
}

#[test]
fn deploy_to_another_cluster_pushes_pins_the_digest_and_takes_back_a_wider_role() {
    if !windvane_test::nodes_can_run() {
        return;
    }
    let (user, _turn) = (User::new(), BUILDING.lock());
    let (_registry, address) = registry(&user);
    user.ok("windvane new shop; windvane lab up");
    log_in(&user, &address);
    let deploy = |flags: &str| {
        in_lab(&format!("DOCKER_CONFIG=../docker windvane deploy --debug --context windvane-lab {flags}"))
    };
    assert!(user.refused(&deploy("")).contains("give --tag"));
    user.ok(&deploy(&format!("--tag {address}/shop:1")));
    let image = user.in_lab("kubectl get deployment shop-operator -n shop-system -o jsonpath='{..image}'");
    assert!(image.starts_with(&format!("{address}/shop:1@sha256:")), "{image}");
    assert!(user.refused(&in_lab("windvane run")).contains("two would act at once"));

    let said = user.ok(&deploy(&format!("--image {image} --namespaces default 2>&1")));
    assert!(said.contains("Deleted ClusterRoleBinding windvane:shop:shop-system"), "{said}");
    user.in_lab("echo 'replica: 2' >values.yaml");
    assert!(
        user.refused(&deploy("--values values.yaml"))
            .contains("values.yaml: there is no such value as replica")
    );
}
