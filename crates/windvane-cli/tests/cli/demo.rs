use std::os::unix::process::CommandExt;

use rustix::process::Signal;

use crate::user::{Background, User, eventually};

/// `nobody`.
const ORDINARY: u32 = 65534;

#[test]
fn for_an_ordinary_user_the_demo_shows_what_the_readme_does_and_leaves_nothing() {
    let user = User::new();
    let mut demo =
        user.shell("PGHOSTADDR=127.0.0.2 PGSSLMODE=disable WINDVANE_NAMESPACES=other ./windvane demo");
    user.ok("cp \"$(command -v windvane)\" .; mkdir -p .cache Library/Caches; cp -R home .cache/windvane; mv home Library/Caches/windvane");
    demo.env_remove("WINDVANE_HOME").env_remove("XDG_CACHE_HOME").env("HOME", user.path(""));
    if rustix::process::geteuid().is_root() {
        user.ok(&format!("chown -hR {ORDINARY} ."));
        demo.uid(ORDINARY).gid(ORDINARY);
    }
    let output = demo.output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let shown = String::from_utf8(output.stdout).unwrap();
    let promised = include_str!("../../../../README.md").split("```text\n").nth(1).unwrap();
    assert!(shown.starts_with(promised.split("```").next().unwrap()), "{shown}");
    assert_eq!(user.processes(), [""; 0]);
    user.wait_for_nothing_left();
}

#[test]
fn a_process_that_is_killed_leaves_no_server_and_no_data() {
    let user = User::new();
    let mut demo = Background(user.shell("exec windvane demo >log 2>&1").spawn().unwrap());
    eventually("PostgreSQL", || {
        assert!(demo.0.try_wait().unwrap().is_none(), "{}", user.ok("cat log"));
        user.processes().iter().any(|process| process.contains("windvane-postgres-"))
    });
    assert!(user.processes().iter().any(|process| process.contains("kube-apiserver")));
    demo.signal(Signal::KILL);
    user.wait_for_nothing_left();
}
