//! CRDs and RBAC come from the types. That what was not declared does not compile is in `compile_errors`.

use windvane::{
    Install,
    access::Uses,
    k8s_openapi::api::core::v1::ServiceAccount,
    kube::{Api, CustomResourceExt},
};
use windvane_lab::{Lab, LabOptions, Programs, Toolset};

use crate::fixture::*;

/// Somewhere to keep things.
#[windvane::resource(
    group = "test.windvane.dev",
    version = "v1",
    cluster_scoped,
    plural = "shelves",
    column("Slots", integer, ".spec.slots"),
    rule("self.metadata.name.size() < 30", "the name is too long")
)]
#[rule("self.slots >= self.reservedSlots", "more is reserved than there is")]
struct ShelfSpec {
    #[default(4)]
    #[rule("self >= oldSelf", "a shelf cannot shrink")]
    slots: i32,
    #[default(0)]
    reserved_slots: i32,
    #[default("oak")]
    wood: String,
    #[rule("self.depth > 0", "a drawer needs depth")]
    drawer: Option<Drawer>,
}

#[windvane::schema]
struct Drawer {
    depth: i32,
    finish: Option<Finish>,
}

#[windvane::schema]
enum Finish {
    Oiled,
    Painted,
}

#[tokio::test]
async fn rules_defaults_and_columns_are_in_force_at_the_server() {
    let cluster = TestCluster::new().await;
    let operator = Operator::new("shelves").resource::<Shelf>();
    let manifests = operator.manifests(&Install::default()).unwrap();
    assert!(!manifests.to_json().contains(" null"));
    cluster.install_crd(manifests.crds[0].clone()).await;
    let name = cluster.unique("shelf");
    let apply = async |name: &str, spec| {
        cluster.try_apply::<Shelf>(&json!({"metadata": {"name": name}, "spec": spec})).await
    };

    apply(&name, json!({})).await.unwrap();
    let request =
        http::Request::get(format!("/apis/test.windvane.dev/v1/shelves/{name}?includeObject=Object"));
    let request =
        request.header("accept", "application/json;as=Table;g=meta.k8s.io;v=v1").body(Vec::new()).unwrap();
    let table: Value = cluster.client().request(request).await.unwrap();
    let columns: Vec<&Value> =
        table["columnDefinitions"].as_array().unwrap().iter().map(|column| &column["name"]).collect();
    assert_eq!(columns, ["Name", "Slots", "Ready", "Reason", "Message", "Age"]);
    assert_eq!(table["rows"][0]["object"]["spec"], json!({"slots": 4, "reservedSlots": 0, "wood": "oak"}));

    for (name, spec, complaint) in [
        (&*name, json!({"slots": 3}), "a shelf cannot shrink"),
        (&name, json!({"reservedSlots": 5}), "more is reserved than there is"),
        (&name, json!({"drawer": {"depth": 0}}), "a drawer needs depth"),
        (&name, json!({"drawer": {"depth": 1, "finish": "Gilded"}}), "Gilded"),
        (&name, json!({"slot": 5}), "slot"),
        (&"x".repeat(30), json!({}), "the name is too long"),
    ] {
        let refusal = apply(name, spec).await.unwrap_err();
        assert!(refusal.contains(complaint), "{refusal}");
    }
    let drawer = Some(Drawer { depth: 1, finish: None });
    let unfinished = Shelf::new(
        &cluster.unique("raw"),
        ShelfSpec { slots: 1, reserved_slots: 0, wood: "oak".into(), drawer },
    );
    assert_eq!(cluster.apply(unfinished).await.spec.drawer.unwrap().finish, None);
    let schema = json!(Shelf::crd().spec.versions[0].schema);
    assert_eq!(schema["openAPIV3Schema"]["description"], "Somewhere to keep things.");
}

#[windvane::access(owns(Secret))]
struct Logins;

async fn login(cx: &Context<impl Uses<Logins>>) -> Result<()> {
    cx.using::<Logins>().credentials("login").password("password").await.map(drop)
}

scriptable!(Mixed for Widget: (
    owns(ConfigMap), reads(Node), uses(Logins), raw(group = "", resources = ["serviceaccounts"], verbs = ["list"])
));

#[test]
fn the_roles_hold_just_what_was_declared() {
    let mut install = Install::default();
    install.namespaces = vec!["shop".into()];
    let manifests = script!(Mixed, |_, _| Ok(Next::Done))().manifests(&install).unwrap();
    let mut rules = Vec::new();
    for role in &manifests.objects {
        for rule in role.data["rules"].as_array().into_iter().flatten() {
            let verbs: Vec<String> = from_value(rule["verbs"].clone()).unwrap();
            let place = role.namespace().unwrap_or("cluster".into());
            rules.push(format!("{place}: {} {}", rule["resources"][0].as_str().unwrap(), verbs.join(",")));
        }
    }
    let expected = [
        "cluster: nodes get,list,watch",
        "shop: configmaps create,delete,get,list,patch,watch",
        "shop: namespaces get",
        "shop: secrets create,delete,get,list,patch,watch",
        "shop: serviceaccounts list",
        "shop: controllerrevisions create,delete,get,list,patch,watch",
        "shop: events create,patch",
        "shop: widgets get,list,patch,watch",
        "shop: widgets/finalizers update",
        "shop: widgets/status patch",
        "widgets-system: leases create,get,update,watch",
        "widgets-system: configmaps get",
    ];
    assert_eq!(rules, expected);
}

#[tokio::test]
async fn a_library_and_the_raw_client_have_their_declared_access_and_no_more() {
    let (cluster, _operator) = start(script!(Mixed, |widget, cx| {
        login(cx).await?;
        let accounts = Api::<ServiceAccount>::namespaced(cx.client(), &widget.namespace().unwrap());
        accounts.list(&Default::default()).await?;
        accounts.get("default").await?;
        Ok(Next::Done)
    }))
    .await;
    let refusal = cluster.condition::<Widget>("w", "Reconciling", "Failed").await;
    assert!(refusal.contains(r#"cannot get resource "serviceaccounts""#), "{refusal}");
    cluster.exists::<Secret>("login").await;
}

/// OpenShift runs this plugin. The shared lab does not: it learns of new kinds only every 30 seconds.
#[tokio::test]
async fn the_roles_suffice_where_owner_references_need_permission() {
    let mut options = LabOptions::new(Programs::obtain(Toolset::Kubernetes).unwrap());
    options.api_server_flags.push("--enable-admission-plugins=OwnerReferencesPermissionEnforcement".into());
    let lab = Lab::start(options).unwrap();
    let cluster = TestCluster::on(&lab).await;
    let _operator = cluster
        .run(script!(Maps, |_, cx| cx.apply(config_map("child", "1")).await.map(|_| Next::Done)))
        .await;
    cluster.apply(widget("w", "")).await;
    assert_eq!(
        cluster.exists::<ConfigMap>("child").await.owner_references()[0].block_owner_deletion,
        Some(true)
    );
}

struct Shelves;

#[windvane::reconciler(owns(ConfigMap))]
impl Reconciler for Shelves {
    type Resource = Shelf;

    async fn reconcile(&self, shelf: &Shelf, cx: &Context<Self>) -> Result<Next> {
        let mut map = config_map("of-shelf", "1");
        map.metadata.namespace = Some(shelf.spec.wood.clone()).filter(|wood| wood != "oak");
        cx.apply(map).await?;
        cx.prune().await?;
        Ok(Next::Done)
    }
}

#[tokio::test]
async fn a_namespaced_and_a_cluster_scoped_reconciler_share_one_watch() {
    let widgets = script!(Maps, |_, cx| {
        cx.apply(config_map("of-widget", "1")).await?;
        cx.prune().await.map(|()| Next::Done)
    });
    let (cluster, operator) = start(move || widgets().control(Shelves)).await;
    let name = cluster.unique("shelf");
    cluster.try_apply::<Shelf>(&json!({"metadata": {"name": name}, "spec": {}})).await.unwrap();
    assert!(cluster.condition::<Shelf>(&name, "Stalled", "Invalid").await.contains("needs a namespace"));

    cluster.patch::<Shelf>(&name, json!({"spec": {"wood": cluster.namespace()}})).await;
    cluster.ready::<Shelf>(&name).await;
    cluster.ready::<Widget>("w").await;
    assert_eq!(cluster.exists::<ConfigMap>("of-shelf").await.owner_references()[0].name, name);
    cluster.exists::<ConfigMap>("of-widget").await;
    let requests = operator.link().requests();
    assert_eq!(
        requests.iter().filter(|request| request.is_watch() && request.path.ends_with("configmaps")).count(),
        1
    );
}

#[test]
fn a_bad_name_a_doubled_kind_and_bad_settings_are_explained() {
    let error = |operator: Operator, flags: &[&str]| {
        operator.configure(flags.iter().copied()).err().unwrap().to_string()
    };
    assert!(error(Operator::new("My Op"), &[]).contains("\"My Op\" cannot name an operator"));
    assert!(error(Operator::new("op").control(Shelves).control(Shelves), &[]).contains("two reconcilers"));
    for (flag, complaint) in
        [("--resync=10", "with a unit"), ("--namespaces=a,B", "\"B\""), ("--concurrency=0", "zero")]
    {
        assert!(error(Operator::new("op"), &[flag]).contains(complaint), "{flag}");
    }
}
