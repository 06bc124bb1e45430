//! `scripts/release`, to a registry on loopback.

use std::{fs, path::Path};

use windvane_test::nodes_can_run;

use crate::{
    images::{log_in, registry},
    scaffold::BUILDING,
    user::User,
};

#[test]
#[ignore = "builds the command and every operator once more: see docs/contributing.md"]
fn a_release_has_the_command_and_a_chart_with_its_image_for_every_operator() {
    if !nodes_can_run() {
        return;
    }
    let (mut user, _turn) = (User::new(), BUILDING.lock());
    let (checkout, (_registry, address)) =
        (Path::new(env!("CARGO_MANIFEST_DIR")).join("../.."), registry(&user));
    log_in(&user, &address);
    std::os::unix::fs::symlink(&checkout, user.path("checkout")).unwrap();
    let logged_in = |line: &str| format!("export DOCKER_CONFIG=$PWD/docker; {line}");
    assert!(
        user.refused(&format!("checkout/scripts/release {address}/team etdc")).contains("no operator etdc")
    );
    let made = user.ok(&logged_in(&format!("checkout/scripts/release --debug {address}/team")));

    user.ok(&format!("tar -xzf 'checkout/{}'; mv windvane-* installed", made.lines().next().unwrap()));
    user.bin = user.path("installed");
    user.ok("installed/kubectl-man --help; installed/kubectl-tree --help; bash -n installed/completions/windvane.bash");
    user.ok("windvane lab up --nodes 1");
    let on_lab = |line: &str| user.ok(&logged_in(&format!(r#"eval "$(windvane lab env)"; {line}"#)));
    for operator in fs::read_dir(checkout.join("operators"))
        .unwrap()
        .map(|it| it.unwrap().file_name().into_string().unwrap())
    {
        // As its page has it.
        let page = fs::read_to_string(checkout.join(format!("docs/operators/{operator}.md"))).unwrap();
        let (before, install) = page.split("```sh\n").nth(1).unwrap().split_once("helm install").unwrap();
        let before = String::from_iter(before.split_inclusive('\n').filter(|line| !line.starts_with("helm")));
        let lines = format!("{before}helm install{}", install.lines().next().unwrap());
        let chart = format!("oci://{address}/team/charts/{operator} --plain-http");
        let image = on_lab(&format!("helm show values {chart} | grep -o '{address}/.*@sha256:[0-9a-f]*'"));
        assert!(made.contains(&image), "{operator}: {image}");
        on_lab(&format!("windvane lab load {image}"));
        let settings = "DATABASE_URL=postgres://127.0.0.1:1/none SLACK_WEBHOOK_URL=http://127.0.0.1:1";
        on_lab(&format!("REGISTRY={address}/team {settings}; {lines} --plain-http --wait --timeout=3m"));
    }
    on_lab(
        "kubectl apply -f checkout/operators/custom-config-map/samples; kubectl wait --for=create configmap/settings",
    );
}
