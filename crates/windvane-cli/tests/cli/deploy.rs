//! Operators in pods, on real nodes.

use std::{
    fs,
    sync::{
        LazyLock,
        atomic::{AtomicBool, Ordering},
    },
    thread,
};

use postgres_writer::PostgresWriter;
use rustix::process::{Pid, Signal, kill_process};
use tokio::net::{TcpListener, TcpStream};
use windvane::prelude::*;
use windvane_lab::{Postgres, Programs, Toolset};
use windvane_test::{json, nodes_can_run};

use crate::{
    nodes::{UNTOUCHED, with_nodes},
    scaffold::BUILDING,
    user::{Background, User, eventually, in_lab},
};

const RESTRICTED: &str = "pod-security.kubernetes.io/enforce";

/// A new project, and a lab of two nodes whose namespace `ops` enforces `restricted`.
fn fresh(user: &User) {
    LazyLock::force(&UNTOUCHED);
    user.ok("windvane new shop; windvane lab up --nodes 2");
    user.in_lab(&format!(
        "kubectl create namespace ops; kubectl label namespace ops {RESTRICTED}=restricted"
    ));
}

/// With no pods, since the lab lacks the sample's image.
fn apply_shop(name: &str, image: &str) -> String {
    let shop = json!({"apiVersion": "shop.example.com/v1", "kind": "Shop", "metadata": {"name": name}, "spec": {"image": image, "replicas": 0}});
    format!("echo '{shop}' | kubectl apply -f -")
}

fn reconciles(user: &User, name: &str) {
    user.in_lab(&format!(
        "{}; kubectl wait --for=condition=Ready shop/{name} --timeout=120s",
        apply_shop(name, "a")
    ));
}

fn leader(user: &User) -> String {
    let holder = user.in_lab("kubectl get lease shop -n ops -o jsonpath={.spec.holderIdentity}");
    holder.split('_').next().unwrap().to_owned()
}

/// The process in one of the lab's pods.
fn process_of(pod: &str) -> Pid {
    let name = format!("HOSTNAME={pod}\0");
    let is_it = |id: &i32| {
        let read = |file| fs::read_to_string(format!("/proc/{id}/{file}")).unwrap_or_default();
        read("cmdline").starts_with("/usr/local/bin/shop") && read("environ").contains(&name)
    };
    let mut ids =
        fs::read_dir("/proc").unwrap().filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
    Pid::from_raw(ids.find(is_it).unwrap()).unwrap()
}

#[test]
fn a_fresh_operator_runs_by_helm_kustomize_and_deploy_and_outlives_its_leader() {
    if !nodes_can_run() {
        return;
    }
    let (user, _turn) = (User::new(), BUILDING.lock());
    fresh(&user);
    user.in_lab("windvane build --debug; windvane manifests -f helm; windvane manifests -f kustomize -n ops");
    user.in_lab("helm lint --strict dist/helm; helm install shop dist/helm -n ops --wait");
    reconciles(&user, "by-helm");
    assert_eq!(user.in_lab("kubectl get pods -n ops -o jsonpath='{..runAsUser}'"), "");
    user.in_lab(
        "helm uninstall shop -n ops; kubectl wait --for=delete pods --all -n ops; kubectl get shop by-helm",
    );

    user.in_lab("kubectl apply -k dist/kustomize; kubectl rollout status deployment/shop-operator -n ops");
    reconciles(&user, "by-kustomize");
    user.in_lab("kubectl delete -k dist/kustomize/operator --cascade=foreground");

    user.in_lab("echo 'args: [--no-such-flag]' >values.yaml");
    let deploy = in_lab("windvane deploy --debug -n ops --values values.yaml");
    assert!(user.refused(&deploy).contains("unexpected argument '--no-such-flag'"));
    user.in_lab("echo '{replicas: 2, args: [--lease-duration=10s]}' >values.yaml");
    user.ok(&deploy);
    reconciles(&user, "by-deploy");
    prometheus_scrapes_both_replicas(&user);
    a_frozen_leader_writes_nothing_when_it_wakes(&user);

    let first = leader(&user);
    let node = user.in_lab(&format!("kubectl get pod {first} -n ops -o jsonpath={{.spec.nodeName}}"));
    user.in_lab(&format!("windvane lab kill {node}"));
    reconciles(&user, "after-the-cut");
    assert_ne!(leader(&user), first);

    user.in_lab(&format!("windvane lab start {node}; windvane undeploy -n ops"));
    let kinds = "deployments,pods,services,serviceaccounts,leases,roles,clusterroles,clusterrolebindings";
    assert_eq!(user.in_lab(&format!("kubectl get {kinds} -A -l windvane.dev/part-of=shop -o name")), "");
    assert_eq!(user.in_lab("kubectl get shops,deployments -o name").lines().count(), 8);
}

fn prometheus_scrapes_both_replicas(user: &User) {
    let addresses = user.in_lab("kubectl get endpointslices -n ops -o jsonpath='{..addresses[0]}'");
    let targets = Vec::from_iter(addresses.split(' ').map(|address| format!("{address}:8080")));
    let job = json!({"job_name": "shop", "scrape_interval": "1s", "static_configs": [{"targets": targets}]});
    fs::write(user.path("prometheus.yml"), json!({"scrape_configs": [job]}).to_string()).unwrap();
    let serve = "exec windvane lab exec -- prometheus --web.listen-address=127.0.0.1:9090 2>prometheus.log";
    let _prometheus = Background(user.shell(serve).spawn().unwrap());
    for query in [
        "sum(up) == 2",
        "sum(leader_election_master_status) == 1 and count(leader_election_master_status) == 2",
        r#"sum(controller_runtime_reconcile_total{controller="shop",result="success"}) >= 3"#,
        "histogram_quantile(0.5, sum by (le) (workqueue_work_duration_seconds_bucket)) > 0",
        r#"min(windvane_objects{condition="Ready",status="True"}) == 3"#,
        "min(process_resident_memory_bytes) > 1e6 and max(process_cpu_seconds_total) > 0",
    ] {
        let ask = format!(
            "windvane lab exec -- curl -s 127.0.0.1:9090/api/v1/query --data-urlencode 'query={query}' || true"
        );
        eventually(query, || user.ok(&ask).contains(r#""value":"#));
    }
}

fn a_frozen_leader_writes_nothing_when_it_wakes(user: &User) {
    let first = leader(user);
    kill_process(process_of(&first), Signal::STOP).unwrap();
    eventually("the standby to lead", || leader(user) != first);
    // With the new leader frozen too, the work is there for the old one alone.
    let second = leader(user);
    kill_process(process_of(&second), Signal::STOP).unwrap();
    user.in_lab(&apply_shop("by-deploy", "changed"));
    let versions = || {
        user.in_lab("kubectl get shop/by-deploy deployment/by-deploy-shop -o jsonpath='{.items[*].metadata.resourceVersion}'")
    };
    let before = versions();
    kill_process(process_of(&first), Signal::CONT).unwrap();
    eventually("it to notice", || {
        user.in_lab(&format!("kubectl logs {first} -n ops")).contains("lost Lease")
    });
    assert_eq!(versions(), before);
    kill_process(process_of(&second), Signal::CONT).unwrap();
    user.in_lab("kubectl wait --for=jsonpath={.status.observedGeneration}=2 shop/by-deploy --timeout=90s");
}

#[test]
fn no_request_fails_while_certificates_renew_and_replicas_are_replaced() {
    if !nodes_can_run() {
        return;
    }
    let (user, _turn) = (User::new(), BUILDING.lock());
    fresh(&user);
    user.in_lab(
        "windvane add webhook Shop; windvane add webhook Shop --convert v2; windvane add webhook Pod",
    );
    user.in_lab("echo 'args: [--webhook-cert-lifetime=30s]' >values.yaml; windvane deploy --debug -n ops --values values.yaml");
    reconciles(&user, "s");

    let bundle =
        || user.in_lab("kubectl get crd shops.shop.example.com -o jsonpath={..caBundle} | base64 -d");
    let is_over = AtomicBool::new(false);
    let requests = thread::scope(|scope| {
        // Each is read as v2, defaulted and validated as v1, and stored as v1.
        let ask = |n: &usize| drop(user.in_lab(&format!("kubectl annotate shop s n={n} --overwrite")));
        let (is_over, deadline) = (&is_over, std::time::Instant::now() + Duration::from_secs(600));
        let goes_on =
            move |_: &usize| !is_over.load(Ordering::SeqCst) && std::time::Instant::now() < deadline;
        let client = scope.spawn(move || (0..).take_while(goes_on).inspect(ask).count());
        user.in_lab("kubectl rollout restart deployment/shop-operator -n ops; kubectl rollout status deployment/shop-operator -n ops");
        let earlier = bundle();
        eventually("every certificate to be replaced", || {
            !earlier.contains(bundle().lines().nth(2).unwrap())
        });
        is_over.store(true, Ordering::SeqCst);
        client.join().unwrap()
    });
    assert!(requests > 10);
    let stored = "kubectl get crd shops.shop.example.com -o jsonpath={.status.storedVersions}";
    assert_eq!(user.in_lab(stored), r#"["v1"]"#);

    // Its webhook on pods refuses all others while it is down, and must not refuse its own.
    user.in_lab("kubectl scale deployment/shop-operator -n ops --replicas=0; kubectl wait --for=delete pods --all -n ops --timeout=90s");
    assert!(user.refused(&in_lab("kubectl run other --image=x")).contains("default.v1.pods"));
    user.in_lab("windvane deploy --debug -n ops; windvane undeploy -n ops; kubectl run other --image=x");
    assert_eq!(
        user.in_lab("kubectl get secrets -n ops -o name; kubectl get shops -o name --cache-dir=fresh")
            .lines()
            .count(),
        1
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_regular_user_installs_postgres_writer_after_the_admins_part() {
    let Some(cluster) = with_nodes().await else { return };
    let (user, namespace) = (User::new(), cluster.namespace());
    cluster.patch::<Namespace>(namespace, json!({"metadata": {"labels": {RESTRICTED: "restricted"}}})).await;
    // The program that the other tests run, with its libraries: a static build would take minutes more.
    let recipe = "image = 'lab.local/writer:1'\nuser = '65532'\nentrypoint = ['/bin/postgres-writer']\n[system]\n'/bin/postgres-writer' = 'none'";
    fs::write(user.path("writer.toml"), recipe).unwrap();
    cluster.lab().load(user.ok("windvane lab assemble writer.toml").trim().as_ref()).unwrap();

    let postgres = Postgres::start(Programs::obtain(Toolset::Postgres).unwrap()).unwrap();
    let relay = cluster.inside(|| std::net::TcpListener::bind("10.240.0.1:0").unwrap());
    let url = postgres
        .url()
        .replace(&format!("127.0.0.1:{}", postgres.port()), &relay.local_addr().unwrap().to_string());
    let (relay, port) =
        (relay.set_nonblocking(true).and_then(|()| TcpListener::from_std(relay)).unwrap(), postgres.port());
    tokio::spawn(async move {
        while let Ok((mut near, _)) = relay.accept().await {
            let mut far = TcpStream::connect(("127.0.0.1", port)).await.unwrap();
            tokio::spawn(async move { tokio::io::copy_bidirectional(&mut near, &mut far).await });
        }
    });

    let programs = Programs::obtain(Toolset::Kubernetes).unwrap();
    let on_lab = |line: &str| {
        format!(
            "export KUBECONFIG='{}' PATH='{}':$PATH NS={namespace}; {line}",
            cluster.kubeconfig().display(),
            programs.folder().display()
        )
    };
    user.ok(&on_lab(
        "postgres-writer manifests -f helm -o chart --image lab.local/writer:1 --namespaces $NS",
    ));
    user.ok(&on_lab(
        "helm lint --strict chart; kubectl create rolebinding ann --clusterrole=edit --user=ann -n $NS",
    ));
    user.ok(&on_lab(&format!(
        "kubectl create secret generic db --from-literal=DATABASE_URL={url} -n $NS --as=ann"
    )));
    let install =
        "helm install writer chart -n $NS --kube-as-user=ann --set 'envFrom[0].secretRef.name=db' --wait";
    assert!(user.refused(&on_lab(install)).contains("forbidden"));
    user.ok(&on_lab("helm install writer-admin chart -n $NS --set part=admin"));
    assert_eq!(
        user.ok(&on_lab("kubectl get clusterrolebindings -l windvane.dev/part-of=postgres-writer -o name")),
        ""
    );
    user.ok(&on_lab(&format!("{install} --set part=operator")));

    let sample = include_str!("../../../../operators/postgres-writer/samples/postgres-writer.yaml");
    cluster.apply_yaml::<PostgresWriter>(sample).await;
    cluster.ready::<PostgresWriter>("first-student").await;
    let (sql, connection) = tokio_postgres::connect(&postgres.url(), tokio_postgres::NoTls).await.unwrap();
    tokio::spawn(connection);
    assert_eq!(sql.query_one("SELECT name FROM students", &[]).await.unwrap().get::<_, &str>(0), "alex");
    user.ok(&on_lab("helm uninstall writer -n $NS --kube-as-user=ann"));
}
