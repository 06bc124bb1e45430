//! Validation, defaulting and conversion, called by a real API server.

use windvane::{
    Install,
    k8s_openapi::api::admissionregistration::v1::ValidatingWebhookConfiguration,
    kube::{
        Api,
        api::{DeleteParams, Patch, PatchParams},
    },
};

use crate::fixture::*;

fn guarded() -> Operator {
    let check = |widget: &Widget, review: &Review<Widget>| match &*widget.spec.mode {
        "panic" => panic!("a bug in the check"),
        "mine" => Err(Error::invalid(format!("not for {}", review.user().username.as_deref().unwrap()))),
        mode if review.old().is_some_and(|old| old.spec.mode == "sealed" && mode != "sealed") => {
            Err(Error::invalid("it is sealed"))
        }
        _ => Ok(()),
    };
    script!(Maps, |_, _| Ok(Next::Done))()
        .defaults(|widget: &mut Widget, _: &Review<Widget>| {
            widget.spec.data.entry("a/b~c".into()).or_insert("filled".into());
            Ok(())
        })
        .validate(check)
        .validate_delete(|widget: &Widget, _: &Review<Widget>| match widget.spec.mode == "sealed" {
            true => Err(Error::invalid("it is kept")),
            false => Ok(()),
        })
}

#[tokio::test]
async fn objects_are_defaulted_and_refused_and_a_panic_harms_one_request() {
    let cluster = TestCluster::new().await;
    let _operator = cluster.run(guarded).await;
    let refusal = async |mode| cluster.try_apply::<Widget>(&json!(widget("w", mode))).await.unwrap_err();
    assert!(refusal("panic").await.contains("a bug in the check"));
    assert!(refusal("mine").await.ends_with("denied the request: not for admin"));

    let bare = json!({"metadata": {"name": "w"}, "spec": {"mode": "sealed"}});
    assert_eq!(cluster.try_apply::<Widget>(&bare).await.unwrap().spec.data["a/b~c"], "filled");
    cluster.ready::<Widget>("w").await;
    assert!(refusal("open").await.contains("it is sealed"));
    let undecodable = json!({"metadata": {"name": "big"}, "spec": {"small": 300}});
    assert!(cluster.try_apply::<Widget>(&undecodable).await.unwrap_err().contains("spec.small"));
    let api = Api::<Widget>::namespaced(cluster.client(), cluster.namespace());
    assert!(api.delete("w", &DeleteParams::default()).await.unwrap_err().to_string().contains("it is kept"));

    let elsewhere = TestCluster::new().await;
    assert!(elsewhere.apply(widget("w", "mine")).await.spec.data.is_empty());
}

#[tokio::test]
async fn an_object_that_a_later_rule_refuses_can_still_be_paused_and_released() {
    let (cluster, earlier) = start(script!(Maps, |_, _| Ok(Next::Done))).await;
    let held = json!({"metadata": {"finalizers": ["example.com/held"]}, "spec": {"mode": "mine"}});
    cluster.patch::<Widget>("w", held).await;
    drop(earlier);
    let _operator = cluster.run(guarded).await;
    cluster
        .patch::<Widget>("w", json!({"metadata": {"annotations": {windvane::PAUSED_ANNOTATION: "true"}}}))
        .await;
    // The SDK writes these to a parent, the first two of them during its deletion.
    for record in ["cleaned-up", "deletion-policy", "ran-once", "adopted", "management-clusters", "kinds"] {
        let annotations = json!({format!("{record}.windvane.dev/another-operator"): "[]"});
        cluster.patch::<Widget>("w", json!({"metadata": {"annotations": annotations}})).await;
    }
    cluster.delete::<Widget>("w").await;
    cluster.patch::<Widget>("w", json!({"metadata": {"finalizers": null}})).await;
    cluster.gone::<Widget>("w").await;
}

#[tokio::test]
async fn a_webhook_on_secrets_does_not_keep_the_operator_from_its_own_and_a_lost_bundle_is_mended() {
    let cluster = TestCluster::new().await;
    let refuse_all =
        || Operator::new("gate").validate(|_: &Secret, _: &Review<Secret>| Err(Error::invalid("none")));
    let _operator = cluster.run(refuse_all).flags(["--webhook-cert-lifetime=30s"]).await;
    let is_refused = async || {
        let secret = json!({"metadata": {"name": "s"}});
        cluster.try_apply::<Secret>(&secret).await.is_err_and(|refusal| refusal.ends_with("none"))
    };
    cluster.eventually("a refusal", is_refused).await;

    let name = format!("gate.{}.windvane.dev", cluster.namespace());
    let mut webhooks = json!(cluster.exists::<ValidatingWebhookConfiguration>(&name).await.webhooks);
    webhooks[0]["clientConfig"]["caBundle"].take();
    cluster.patch::<ValidatingWebhookConfiguration>(&name, json!({"webhooks": webhooks})).await;
    cluster.delete::<Secret>("gate-webhook-keyring").await;
    cluster.exists::<Secret>("gate-webhook-keyring").await;
    cluster.eventually("a refusal by the new certificate", is_refused).await;
}

#[tokio::test]
async fn a_certificate_from_a_folder_is_served_and_replaced_as_the_files_are() {
    let (cluster, folder) = (TestCluster::new().await, tempfile::tempdir().unwrap());
    let issue = || {
        let issued = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
        std::fs::write(folder.path().join("tls.key"), issued.signing_key.serialize_pem()).unwrap();
        std::fs::write(folder.path().join("tls.crt"), issued.cert.pem()).unwrap();
        windvane::k8s_openapi::ByteString(issued.cert.pem().into())
    };
    issue();
    let _operator =
        cluster.run(guarded).flags([format!("--webhook-cert-path={}", folder.path().display())]).await;
    let (name, trusted) = (format!("widgets.{}.windvane.dev", cluster.namespace()), issue());
    cluster
        .delete::<windvane::k8s_openapi::api::admissionregistration::v1::MutatingWebhookConfiguration>(&name)
        .await;
    let mut webhooks = json!(cluster.exists::<ValidatingWebhookConfiguration>(&name).await.webhooks);
    assert!(webhooks[0]["clientConfig"]["caBundle"].is_null());
    webhooks[0]["clientConfig"]["caBundle"] = json!(trusted);
    cluster.patch::<ValidatingWebhookConfiguration>(&name, json!({"webhooks": webhooks})).await;
    let is_refused = async || {
        cluster
            .try_apply::<Widget>(&json!(widget("w", "mine")))
            .await
            .is_err_and(|said| said.contains("not for"))
    };
    cluster.eventually("a refusal", is_refused).await;
    assert!(cluster.list::<Secret>().await.is_empty());
}

#[windvane::schema]
pub struct Tap {
    port: u16,
    protocol: Option<String>,
}

macro_rules! version {
    ($module:ident, $version:literal, { $($fields:tt)* }) => {
        mod $module {
            #[windvane::resource(group = "test.windvane.dev", version = $version, status = super::WidgetStatus)]
            #[derive(Default)]
            pub struct TankSpec { $($fields)* }
        }
    };
}

version!(v1, "v1", { pub litres: i64, pub legacy: Option<String>, pub taps: Option<Vec<super::Tap>> });
version!(v2, "v2", { pub millilitres: i64, pub colour: Option<String>, pub taps: Option<Vec<u16>> });
version!(v3, "v3", { pub size: String });

scriptable!(Tanks for v1::Tank: ());

fn tanks() -> Operator {
    script!(Tanks, |tank, cx| {
        cx.status(|status| status.note = format!("{} litres", tank.spec.litres));
        Ok(Next::Done)
    })()
    .convert(
        |old: v1::TankSpec| {
            Ok(v2::TankSpec {
                millilitres: old.litres * 1000,
                colour: None,
                taps: old.taps.map(|taps| taps.iter().map(|tap| tap.port).collect()),
            })
        },
        |new| {
            Ok(v1::TankSpec {
                litres: new.millilitres / 1000,
                legacy: None,
                taps: new
                    .taps
                    .map(|ports| ports.into_iter().map(|port| Tap { port, protocol: None }).collect()),
            })
        },
    )
    .convert(
        |old: v1::TankSpec| Ok(v3::TankSpec { size: format!("{}l", old.litres) }),
        |new| Ok(v1::TankSpec { litres: new.size.trim_end_matches('l').parse()?, legacy: None, taps: None }),
    )
}

#[tokio::test]
async fn an_object_stored_as_v1_reads_as_v2_and_back_and_loses_nothing() {
    let cluster = TestCluster::new().await;
    let _operator = cluster.run(tanks).await;
    cluster
        .apply(v1::Tank::new("t", v1::TankSpec { litres: 2, legacy: Some("kept".into()), taps: None }))
        .await;
    let as_v2 = cluster.ready::<v2::Tank>("t").await;
    assert_eq!((as_v2.spec.millilitres, &*as_v2.status.unwrap().note), (2000, "2 litres"));

    cluster.patch::<v2::Tank>("t", json!({"spec": {"millilitres": 3500, "colour": "red"}})).await;
    assert_eq!(
        cluster.ready::<v1::Tank>("t").await.spec,
        v1::TankSpec { litres: 3, legacy: Some("kept".into()), taps: None }
    );
    assert_eq!(cluster.list::<v3::Tank>().await[0].spec.size, "3l");
    let spec = async || cluster.exists::<v2::Tank>("t").await.spec;
    assert_eq!(spec().await, v2::TankSpec { millilitres: 3500, colour: Some("red".into()), taps: None });

    // The 500 belonged to the old size, and the colour does not.
    cluster.patch::<v3::Tank>("t", json!({"spec": {"size": "7l"}})).await;
    assert_eq!(spec().await, v2::TankSpec { millilitres: 7000, colour: Some("red".into()), taps: None });
    cluster.patch::<v2::Tank>("t", json!({"spec": {"colour": null}})).await;
    cluster.patch::<v1::Tank>("t", json!({"spec": {"legacy": null}})).await;
    assert_eq!(spec().await.colour, None);
    assert_eq!(cluster.exists::<v2::Tank>("t").await.metadata.annotations, None);
}

#[tokio::test]
async fn a_version_that_will_not_convert_is_refused_and_an_annotation_changes_nothing_that_shows() {
    let cluster = TestCluster::new().await;
    let _operator = cluster.run(tanks).await;
    let odd = v3::Tank::new("odd", v3::TankSpec { size: "large".into() });
    let refusal = cluster.try_apply::<v3::Tank>(&json!(odd)).await.unwrap_err();
    assert!(refusal.contains("Tank odd: invalid digit"), "{refusal}");

    let mut forged = v2::Tank::new("t", v2::TankSpec { millilitres: 1000, colour: None, taps: None });
    forged
        .annotations_mut()
        .insert("windvane.dev/only-in-v1".into(), json!({"/litres": 99, "": 1}).to_string());
    cluster.apply(forged).await;
    assert_eq!(cluster.ready::<v1::Tank>("t").await.spec.litres, 1);
}

#[tokio::test]
async fn the_items_of_a_list_keep_what_the_other_version_lacks_when_the_list_is_changed_there() {
    let cluster = TestCluster::new().await;
    let _operator = cluster.run(tanks).await;
    let tap = |port, protocol: &str| Tap {
        port,
        protocol: Some(protocol.to_owned()).filter(|text| !text.is_empty()),
    };
    let spec = v1::TankSpec { taps: Some(vec![tap(1, "a"), tap(2, "b"), tap(3, "c")]), ..Default::default() };
    cluster.apply(v1::Tank::new("t", spec)).await;
    let taps_after = async |ports: &[u16]| {
        cluster.patch::<v2::Tank>("t", json!({"spec": {"taps": ports}})).await;
        cluster.exists::<v1::Tank>("t").await.spec.taps.unwrap()
    };
    assert_eq!(taps_after(&[9, 3, 1]).await, [tap(9, ""), tap(3, "c"), tap(1, "a")]);
    assert_eq!(taps_after(&[9, 4, 1]).await, [tap(9, ""), tap(4, "c"), tap(1, "a")]);
}

#[tokio::test]
async fn two_managers_apply_their_own_fields_at_different_versions() {
    let cluster = TestCluster::new().await;
    let _operator = cluster.run(tanks).await;
    cluster.try_apply::<v1::Tank>(&json!({"metadata": {"name": "t"}, "spec": {"litres": 2}})).await.unwrap();
    let api = Api::<v2::Tank>::namespaced(cluster.client(), cluster.namespace());
    for colour in ["red", "blue"] {
        let part = json!({"apiVersion": "test.windvane.dev/v2", "kind": "Tank", "spec": {"colour": colour}});
        let spec = api.patch("t", &PatchParams::apply("painter"), &Patch::Apply(part)).await.unwrap().spec;
        assert_eq!((spec.millilitres, spec.colour.as_deref()), (2000, Some(colour)));
    }
    cluster.try_apply::<v1::Tank>(&json!({"metadata": {"name": "t"}, "spec": {"litres": 3}})).await.unwrap();
    let spec = api.get("t").await.unwrap().spec;
    assert_eq!((spec.millilitres, spec.colour.as_deref()), (3000, Some("blue")));
}

#[test]
fn two_versions_with_no_conversion_are_refused() {
    let operator = Operator::new("tanks").resource::<v1::Tank>().resource::<v2::Tank>();
    let error = operator.manifests(&Install::default()).unwrap_err().to_string();
    assert!(error.contains("has the versions v1, v2: call `convert`"), "{error}");
}
