//! The tutorial, followed block by block.

use std::{env, fs};

use rustix::process::Signal;

use crate::{
    scaffold::{BUILDING, run},
    user::{User, eventually},
};

/// Its blocks of code as a reader sees them, without the lines that are there for rustdoc.
fn blocks() -> Vec<String> {
    let shown = |block: &str| {
        block.lines().skip(1).filter(|line| !line.starts_with("# ")).collect::<Vec<_>>().join("\n")
    };
    include_str!("../../../../docs/tutorial.md").split("```").skip(1).step_by(2).map(shown).collect()
}

/// Puts `text` in the place of all that is after `from` and before `to`.
fn edit(user: &User, file: &str, from: &str, to: &str, text: &str) {
    let source = fs::read_to_string(user.path(file)).unwrap();
    let (head, rest) = source.split_once(from).unwrap();
    fs::write(user.path(file), format!("{head}{from}\n{text}\n{}", &rest[rest.find(to).unwrap()..])).unwrap();
}

#[test]
fn the_tutorial_works_as_it_is_written() {
    let (user, _turn) = (User::new(), BUILDING.lock());
    let [start, second_terminal, field, reconciler, banner, test, last] = &blocks()[..] else {
        panic!("the tutorial has other blocks than this test follows");
    };
    user.ok(start.strip_suffix("windvane run").unwrap());
    let mut running = run(&user);
    assert!(user.ok(&format!("cd shop\n{second_terminal}")).contains("deployment.apps/sample-shop"));
    user.in_lab("kubectl delete deployment sample-shop; kubectl wait --for=create deployment/sample-shop");

    let controller = "shop/src/shop_controller.rs";
    edit(&user, "shop/src/shop.rs", "pub replicas: i32,", "}", field);
    edit(
        &user,
        controller,
        "pub struct ShopReconciler;",
        "#[cfg(test)]",
        &reconciler.replace(", reads(ConfigMap)", ""),
    );
    assert!(user.refused("cd shop; cargo build").contains("add `reads("));
    edit(&user, controller, "pub struct ShopReconciler;", "#[cfg(test)]", reconciler);
    assert!(running.signal(Signal::INT).success());
    let mut running = run(&user);
    for line in banner.lines() {
        match line.split_once("# ") {
            Some((_, shown)) => {
                eventually(shown, || shown.split(": ").all(|words| user.in_lab(line).contains(words)))
            }
            None => drop(user.in_lab(line)),
        }
    }
    assert!(user.in_lab("kubectl get deployment sample-shop -o yaml").contains("Half price"));
    assert!(running.signal(Signal::INT).success());

    edit(&user, controller, "use super::*;", "#[tokio::test]", test);
    assert!(user.ok("cd shop; cargo test banner").contains("1 passed"));
    let sample = if env::var_os("WINDVANE_STORM_ALL").is_some() { "" } else { " --only kill:1" };
    let last = last.replace("windvane storm", &format!("windvane storm{sample}"));
    assert!(user.ok(&format!("cd shop\n{last}\nls dist/helm/Chart.yaml")).contains("no failure"));
}
