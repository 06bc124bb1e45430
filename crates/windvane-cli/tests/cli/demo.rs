use rustix::process::Signal;

use crate::user::{Background, User, eventually};

#[test]
fn the_demo_shows_each_result_and_leaves_nothing() {
    let user = User::new();
    let shown = user.ok("PGHOSTADDR=127.0.0.2 PGSSLMODE=disable WINDVANE_NAMESPACES=other windvane demo");
    let rows: Vec<&str> = shown.lines().filter(|line| line.starts_with("     ")).map(str::trim).collect();
    assert_eq!(
        rows,
        [
            "default/first-student | alex | 23 | canada",
            "default/first-student | alex | 24 | norway",
            "(no rows)"
        ]
    );
    assert_eq!(user.processes(), [""; 0]);
    user.wait_for_nothing_left();
}

#[test]
fn a_process_that_is_killed_leaves_no_server_and_no_data() {
    let user = User::new();
    let mut demo = Background(user.shell("exec windvane demo >log 2>&1").spawn().unwrap());
    eventually("PostgreSQL", || user.processes().iter().any(|process| process.contains("ssl=on")));
    assert!(user.processes().iter().any(|process| process.contains("kube-apiserver")));
    demo.signal(Signal::KILL);
    user.wait_for_nothing_left();
}
