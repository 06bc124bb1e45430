//! Images: an operator's own, through a real registry, and stand-ins.

use std::{
    fs,
    net::{TcpListener, TcpStream},
};

use windvane::{k8s_openapi::api::core::v1::ServiceAccount, prelude::*};
use windvane_test::{json, nodes_can_run};

use crate::{
    nodes::{UNTOUCHED, with_nodes},
    scaffold::{self, BUILDING},
    user::{Background, User, eventually},
};

/// Debian's docker-registry on loopback, which takes `builder` with the password `secret`.
pub fn registry(user: &User) -> (Background, String) {
    let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string();
    let storage = json!({"filesystem": {"rootdirectory": user.path("registry")}});
    let auth = json!({"htpasswd": {"realm": "test", "path": user.path("htpasswd")}});
    let config = json!({"version": "0.1", "storage": storage, "auth": auth, "http": {"addr": address}});
    fs::write(user.path("registry.yml"), config.to_string()).unwrap();
    user.ok("htpasswd -cbB htpasswd builder secret");
    let mut server =
        Background(user.shell("exec docker-registry serve registry.yml >registry.log 2>&1").spawn().unwrap());
    eventually("the registry", || {
        assert!(server.0.try_wait().unwrap().is_none(), "{}", user.ok("cat registry.log"));
        TcpStream::connect(&address).is_ok()
    });
    (server, address)
}

/// Puts `builder:secret` in the folder `docker`, as `docker login` would.
pub fn log_in(user: &User, address: &str) {
    let config = json!({"auths": {address: {"auth": "YnVpbGRlcjpzZWNyZXQ="}}});
    fs::create_dir_all(user.path("docker")).unwrap();
    fs::write(user.path("docker/config.json"), config.to_string()).unwrap();
}

#[test]
fn an_operators_image_is_reproducible_and_reaches_an_archive_a_registry_and_the_lab() {
    if !nodes_can_run() {
        return;
    }
    std::sync::LazyLock::force(&UNTOUCHED);
    let (user, _turn) = (User::new(), BUILDING.lock());
    let build = |flags: &str| {
        format!("cd shop; DOCKER_CONFIG=$PWD/../docker PATH=$PWD/..:$PATH windvane build --debug {flags}")
    };
    user.ok("windvane new shop; mkdir docker");
    assert!(user.refused(&build("")).contains("windvane lab up --nodes 1"));
    let foreign = if cfg!(target_arch = "x86_64") { "arm64" } else { "amd64" };
    let said = user.refused(&format!("cd shop; PATH=$(dirname \"$(command -v cargo)\") '{}/windvane' build -o x.tar --platform linux/{foreign}", user.bin.display()));
    assert!(said.contains("-linux-gnu") && said.contains("apt-get install gcc-"), "{said}");

    let named = user.ok(&build("--output ../one.tar"));
    let other = User::new();
    other.ok("windvane new shop");
    assert_eq!(other.ok(&build("--output ../two.tar")), named);
    assert!(fs::read(user.path("one.tar")).unwrap() == fs::read(other.path("two.tar")).unwrap());
    let program = other.ok("for layer in $(tar -xvf two.tar | grep blobs); do gzip -dc $layer 2>/dev/null | tr -cd '[:print:]' || true; done");
    assert!(program.contains("/cargo/registry/"));
    for folder in [env!("CARGO_TARGET_TMPDIR"), "/.cargo/", "windvane user"] {
        assert!(!program.contains(folder), "{folder}");
    }

    let (_registry, address) = registry(&user);
    let push = build(&format!("--push --tag {address}/team/shop:1"));
    assert!(user.refused(&push).contains("cannot push"));
    fs::write(user.path("docker/config.json"), "{").unwrap();
    assert!(user.refused(&push).contains("config.json is not readable JSON"));
    fs::write(
        user.path("docker-credential-test"),
        "#!/bin/sh\ncat >/dev/null; echo '{\"Username\": \"builder\", \"Secret\": \"secret\"}'",
    )
    .unwrap();
    fs::write(user.path("docker/config.json"), json!({"credHelpers": {&address: "test"}}).to_string())
        .unwrap();
    user.ok("chmod +x docker-credential-test");
    let digest = named.trim().split_once('@').unwrap().1;
    assert_eq!(user.ok(&push).trim(), format!("{address}/team/shop:1@{digest}"));

    log_in(&user, &address);
    user.ok(&format!(
        "windvane lab up --nodes 1; DOCKER_CONFIG=docker windvane lab load {address}/team/shop:1"
    ));
    assert_eq!(user.ok("windvane lab load one.tar").trim(), "lab.local/shop:0.1.0");
    user.ok(&build("--tag shop:direct"));
    assert!(user.refused("windvane lab load registry.yml").contains("cannot load"));
    let overrides = json!({"spec": {"securityContext": {"runAsNonRoot": true}}});
    for (at, image) in
        [&*format!("{address}/team/shop:1"), "lab.local/shop:0.1.0", "shop:direct"].into_iter().enumerate()
    {
        let run = format!(
            "kubectl run p{at} --image={image} --image-pull-policy=Never --restart=Never --overrides='{overrides}' -- manifests"
        );
        let wait = format!("kubectl wait --for=jsonpath={{.status.phase}}=Succeeded pod/p{at} --timeout=90s");
        assert!(
            user.ok(&format!(r#"eval "$(windvane lab env)"; {run}; {wait}; kubectl logs p{at}"#))
                .contains("shops.shop.example.com")
        );
    }

    let run = scaffold::run(&user);
    let place = |process: &str| {
        format!("sh -c 'readlink /proc/{process}/ns/net; cat /proc/{process}/root/etc/resolv.conf'")
    };
    assert_eq!(
        user.ok(&place(&run.0.id().to_string())),
        user.ok(&format!("windvane lab exec -- {}", place("self")))
    );
    user.ok("windvane lab down");
}

#[tokio::test]
async fn stand_ins_from_conda_and_go_run_with_their_user_and_no_shell_and_are_cached() {
    let Some(cluster) = with_nodes().await else { return };
    let user = User::new();
    let recipe = "image = 'example.com/both:1'\r\nuser = 'valkey'\r\nusers = { valkey = 999 }\r\nfolders = { '/data' = 999 }\r\nworkdir = '/data'\r\n\
        [conda]\r\npackages = ['valkey-server 9.*']\r\nprefix = '/usr/local'\r\nprograms = ['valkey-server']\r\n[go]\r\n'/usr/local/bin/look' = 'look'\r\n";
    let look = r#"package main

import ("fmt"; "os"; "path/filepath")

func main() {
	programs, _ := filepath.Glob("/usr/local/bin/*")
	_, noShell := os.Stat("/bin/sh")
	os.WriteFile("/dev/termination-log", []byte(fmt.Sprint(os.Getuid(), programs, noShell != nil, os.WriteFile("here", nil, 0o600))), 0)
}"#;
    user.ok("mkdir look; printf 'module look\\ngo 1.19\\n' >look/go.mod");
    fs::write(user.path("look/main.go"), look).unwrap();
    fs::write(user.path("both.toml"), format!("\u{feff}{recipe}")).unwrap();
    cluster.load_stand_in(user.path("both.toml"));

    let container = |name: &str, command: &[&str]| json!({"name": name, "image": "example.com/both:1", "command": command});
    let spec = json!({"initContainers": [container("look", &["look"])], "containers": [container("valkey", &["valkey-server", "--protected-mode", "no"])]});
    cluster.exists::<ServiceAccount>("default").await;
    cluster.try_apply::<Pod>(&json!({"metadata": {"name": "both"}, "spec": spec})).await.unwrap();
    let status = json!(cluster.until::<Pod>("both", Readiness::is_ready).await)["status"].take();
    let seen = &status["initContainerStatuses"][0]["state"]["terminated"]["message"];
    assert_eq!(seen, "999 [/usr/local/bin/look /usr/local/bin/valkey-server] true <nil>");
    let mut valkey = cluster.connect(&format!("{}:6379", status["podIP"].as_str().unwrap())).await;
    tokio::io::AsyncWriteExt::write_all(&mut valkey, b"PING\r\n").await.unwrap();
    assert_eq!(tokio::io::AsyncReadExt::read_u8(&mut valkey).await.unwrap(), b'+');

    // Without Go on PATH, only the cache can answer, and it must not once the source has changed.
    let assemble = format!(
        "WINDVANE_HOME='{}' PATH=/nowhere '{}/windvane' lab assemble both.toml",
        windvane_lab::home().unwrap().display(),
        user.bin.display()
    );
    user.ok(&assemble);
    user.ok("echo >>look/main.go");
    assert!(user.refused(&assemble).contains("needs Go"));
    assert!(
        user.refused("echo 'imgae = 1' >bad.toml; windvane lab assemble bad.toml")
            .contains("unknown field `imgae`")
    );
}
