use std::{fs, net::TcpStream};

use crate::user::User;

#[test]
fn labs_run_side_by_side_on_loopback_with_rbac_and_go_without_a_trace() {
    let user = User::new();
    assert!(user.refused("windvane lab env").contains("`windvane lab up`"));
    user.ok("windvane lab up & windvane lab up --lab other --pending-pods & windvane lab up; wait");
    let kubectl = |lab: &str, line: &str| {
        user.ok(&format!(r#"eval "$(windvane lab env --lab {lab})"; kubectl {line}"#))
    };
    assert_eq!(user.processes().iter().filter(|process| process.contains("bin/kube-apiserver")).count(), 2);

    for lab in ["other", "default"] {
        kubectl(lab, "run web --image=app:1");
    }
    kubectl("default", "wait --for=condition=Ready pod/web --timeout=90s");
    assert_eq!(kubectl("other", "get pod web -o jsonpath={.status.phase}"), "Pending");
    assert_eq!(kubectl("default", "auth can-i get secrets --as=somebody || true").trim(), "no");

    // On Linux all of 127/8 is this machine, so a server that listened everywhere would answer here.
    let ports: Vec<u16> = (user.processes().iter().flat_map(|process| process.split(' ')))
        .filter(|flag| flag.starts_with("--secure-port=") || flag.starts_with("--listen-"))
        .filter_map(|flag| flag.rsplit([':', '=']).next()?.parse().ok().filter(|port| *port != 0))
        .collect();
    assert_eq!(ports.len(), 6);
    for port in ports {
        assert!(TcpStream::connect(("127.0.0.1", port)).is_ok());
        assert!(cfg!(not(target_os = "linux")) || TcpStream::connect(("127.0.0.2", port)).is_err());
    }

    user.ok("windvane lab down");
    kubectl("other", "get pod web");
    user.ok("windvane lab down --lab other; windvane lab down");
    user.wait_for_nothing_left();
    assert!(fs::read_dir(user.path("home/labs")).unwrap().all(|entry| entry.unwrap().path().is_file()));
}

#[test]
fn a_lab_whose_server_dies_is_down_and_can_be_started_again() {
    let user = User::new();
    user.ok("mkdir own; ln -s \"$PWD\"/home/programs/kubernetes-*/bin/* own/; mv own/etcd own/real-etcd");
    let doomed = r#"#!/bin/sh
        here=${0%/*}; "$here/real-etcd" "$@" & until [ -e "$here/die" ]; do /bin/sleep 0.1; done; kill -s KILL $!"#;
    fs::write(user.path("own/etcd"), doomed).unwrap();
    user.ok("chmod +x own/etcd; windvane lab up --programs own; touch own/die");
    user.wait_for_nothing_left();
    assert!(user.refused("windvane lab env").contains("is not up"));
    user.ok("windvane lab up; windvane lab env; windvane lab down");
}

#[test]
fn a_folder_of_programs_serves_with_nothing_installed_and_its_faults_are_named() {
    let user = User::new();
    user.ok("mkdir own; mv home/programs installed; ln -s \"$PWD\"/installed/kubernetes-*/bin/kube-* own/");
    assert!(user.refused("windvane lab up --programs own").contains("has no `etcd`"));

    user.ok(r"printf '#!/bin/sh\necho out of cheese; exit 1' >own/etcd; chmod +x own/etcd");
    let said = user.refused("windvane lab up --programs own");
    assert!(said.contains("etcd has ended") && said.contains("out of cheese"), "{said}");

    user.ok("ln -sf \"$PWD\"/installed/kubernetes-*/bin/etcd own/; WINDVANE_LAB_PROGRAMS=own windvane lab up; windvane lab down");
    assert!(!user.path("home/programs").exists());
    assert!(user.refused("windvane lab up --lab ../escape").contains("cannot name a lab"));
    user.wait_for_nothing_left();
}
