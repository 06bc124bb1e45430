use std::{fs, path::Path, sync::Mutex};

use rustix::process::Signal;

use crate::user::{Background, User, eventually, in_lab};

/// The projects share a target folder, and all are called `shop`.
pub static BUILDING: Mutex<()> = Mutex::new(());

/// `windvane run` in the project `shop`, once it is at work. It writes to the file `log`.
pub fn run(user: &User) -> Background {
    user.ok("rm -f log");
    let mut run = Background(
        user.shell("cd shop; HTTPS_PROXY=http://127.0.0.1:1 exec windvane run 2>../log").spawn().unwrap(),
    );
    eventually("the operator", || {
        let log = fs::read_to_string(user.path("log")).unwrap_or_default();
        assert!(run.0.try_wait().unwrap().is_none(), "{log}");
        log.contains("reconciling shops.shop.example.com")
            && log.contains("serving webhooks") == log.contains("--webhook-bind")
    });
    run
}

/// `cargo test && windvane run` in the project `shop`, with its samples.
fn test_and_run(user: &User, tests: usize, while_running: impl FnOnce()) {
    assert!(user.ok("cd shop; cargo test").contains(&format!("{tests} passed; 0 failed")));
    let tree =
        |edges: &str| user.ok(&format!("cd shop; cargo tree -e {edges} --prefix none -f '{{p}} {{f}}'"));
    let tested = tree("normal,dev");
    for built in tree("normal").lines().map(|line| line.trim_end_matches(" (*)")) {
        assert!(tested.lines().any(|line| line == built), "the tests would compile it once more: {built}");
    }

    let (mut run, log) = (run(user), || fs::read_to_string(user.path("log")).unwrap());
    let kubectl = |line: &str| user.in_lab(&format!("kubectl {line}"));
    kubectl("apply -f samples/");
    kubectl("wait --for=condition=Ready -f samples/ --timeout=90s");
    kubectl("scale shop sample --replicas=3");
    kubectl("wait --for=jsonpath={.status.ready}=3 shop/sample --timeout=90s");
    assert!(kubectl("explain shop.spec.replicas").contains("How many pods to run."));
    let account = "system:serviceaccount:shop-system:shop";
    assert_eq!(kubectl(&format!("auth can-i get secrets --as={account} || true")).trim(), "no");
    while_running();

    assert!(run.signal(Signal::INT).success(), "{}", log());
    assert!(log().contains(account) && !log().contains("ERROR") && !log().contains("WARN"), "{}", log());
    assert_eq!(kubectl("get validatingwebhookconfigurations,mutatingwebhookconfigurations -o name"), "");
    user.ok("windvane lab down");
}

#[test]
fn a_new_project_is_small_clean_and_works_also_when_it_has_grown() {
    let (user, _turn) = (User::new(), BUILDING.lock());
    user.ok("windvane new shop");
    assert!(user.ok("find shop -type f").lines().count() <= 10);
    let manifest = fs::read_to_string(user.path("shop/Cargo.toml")).unwrap();
    assert_eq!(
        manifest.lines().filter(|line| line.starts_with("windvane") && line.contains("path =")).count(),
        2
    );
    let checkout = Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap();
    assert!(!manifest.contains(checkout.to_str().unwrap()));

    // Saved by an editor on Windows.
    let main = fs::read_to_string(user.path("shop/src/main.rs")).unwrap();
    fs::write(user.path("shop/src/main.rs"), format!("\u{feff}{}", main.replace('\n', "\r\n"))).unwrap();
    user.ok("cd shop/src; windvane add api order-line --version v1alpha1; windvane add api HTTPRule --no-controller");
    user.ok("cd shop; windvane add controller HTTPRule; windvane add controller Pod");
    user.ok("cd shop; windvane add webhook Shop; windvane add webhook Shop --convert v2; windvane add webhook Secret");
    // `cargo clippy` would go through all the dependencies once more.
    let lints = user.ok(
        "cd shop; cargo fmt --check; RUSTC_WORKSPACE_WRAPPER=clippy-driver cargo build --all-targets 2>&1",
    );
    assert!(!lints.contains("warning"), "{lints}");
    test_and_run(&user, 3, || {
        let shown = "-o jsonpath='{.apiVersion} {.spec.replicas} {.metadata.labels.team}'";
        assert_eq!(
            user.in_lab(&format!("kubectl get shop sample {shown}")),
            "shop.example.com/v2 3 unassigned"
        );
        user.in_lab("kubectl label shop sample team=a --overwrite");
        assert!(
            user.refused(&in_lab("kubectl label shop sample team=b --overwrite")).contains("cannot be moved")
        );
    });

    let stormed = user.ok(
        "cd shop; rm samples/http-rule.yaml samples/order-line.yaml; windvane storm --seed 1 --only kill:1",
    );
    assert!(stormed.contains("shop: no failure in 3 runs"), "{stormed}");

    let before = user.ok("cat shop/src/*.rs");
    for (line, complaint) in [
        ("new shop", "exists already"),
        ("new 'My Shop'", "cannot name an operator"),
        ("new type", "Rust or cargo uses that name"),
        ("new deployment", "--kind"),
        ("new kube", "reserved"),
        ("new fine --group nodots", "cannot be an API group"),
        ("new fine --sdk nowhere", "neither a checkout"),
        ("run", "windvane new NAME"),
    ] {
        assert!(user.refused(&format!("windvane {line}")).contains(complaint), "{line}");
    }
    for (line, complaint) in [
        ("api Shop", "has the kind Shop already"),
        ("api PodController", "pod_controller.rs exists already"),
        ("api 'x\"; evil'", "cannot name a kind"),
        ("controller OrderLine", "has a reconciler already"),
        ("webhook Shop --convert v1", "has the version v1 already"),
        ("webhook Pod --convert v2", "not a kind of the project's"),
        ("controller Unknown", "windvane add api Unknown"),
    ] {
        assert!(user.refused(&format!("cd shop; windvane add {line}")).contains(complaint), "{line}");
    }
    assert_eq!(user.ok("cat shop/src/*.rs"), before);
    assert!(!user.path("fine").exists());
}

#[test]
#[ignore = "builds the command twice more, from the committed tree: see docs/contributing.md"]
fn an_installed_command_makes_projects_that_work() {
    let _turn = BUILDING.lock();
    let checkout = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..");
    for (source, dependency) in
        [("--path clone/crates/windvane-cli", "path ="), ("--git \"file://$CLONE\" windvane-cli", "rev =")]
    {
        let (mut user, clone) = (User::new(), tempfile::tempdir().unwrap());
        let install = format!(
            "git clone -q \"$CHECKOUT\" \"$CLONE\"; ln -s \"$CLONE\" clone; cargo install --locked --debug --root installed {source}"
        );
        let mut install = user.shell(&install);
        // One target folder for both, so that the dependencies are built once.
        install.env("CHECKOUT", &checkout).env("CLONE", clone.path());
        assert!(
            install.env("CARGO_TARGET_DIR", checkout.join("target/tmp/installs")).status().unwrap().success()
        );
        if dependency == "path =" {
            fs::remove_dir_all(&clone).unwrap();
        }
        user.bin = user.path("installed/bin");
        user.ok("windvane new shop");
        assert!(fs::read_to_string(user.path("shop/Cargo.toml")).unwrap().contains(dependency));
        test_and_run(&user, 2, || {});
        assert!(user.ok("windvane demo").contains("alex | 24 | norway"));
    }
}
