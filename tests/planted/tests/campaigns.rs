//! storm against operators whose bugs are known.

#![allow(clippy::unwrap_used, reason = "clippy's exemption for tests does not reach their helpers")]

use std::fs;

use futures::{StreamExt, stream};
use tempfile::TempDir;
use windvane::Error;
use windvane_test::{
    Storm, TestCluster,
    storm::{Oracle, Outcome, Report, Scenario},
};

const SCENARIO: &str = include_str!("../storm.yaml");

/// Each operator, the fault that shows its bug, and the oracle that must say so.
const BUGS: [(&str, &str, Oracle); 17] = [
    ("half-made", "kill", Oracle::EndState),
    ("twice-made", "lost-reply", Oracle::EndState),
    ("stale-cache", "watch-lag", Oracle::Churn),
    ("early-release", "kill", Oracle::Leftovers),
    ("time-travel", "stale-restart", Oracle::Churn),
    ("edge-triggered", "watch-gone", Oracle::Leftovers),
    ("sure-of-itself", "conflict", Oracle::Crash),
    ("gives-up", "roles-deleted", Oracle::EndState),
    ("error-as-absent", "read-error", Oracle::Churn),
    ("blind-to-edits", "child-edited", Oracle::EndState),
    ("never-gives-up", "lost-reply", Oracle::Quiet),
    ("scorched-earth", "server-error", Oracle::Churn),
    ("early-report", "kill", Oracle::Check),
    ("trusts-its-status", "restore", Oracle::Churn),
    ("deletes-orphans", "orphan", Oracle::Churn),
    ("never-adopts", "orphan", Oracle::EndState),
    ("needs-its-child", "foreground", Oracle::Check),
];

/// These two delete a child that has no owner reference, and have no way to learn of the orphan policy.
const IGNORES_ORPHAN_POLICY: [&str; 2] = ["time-travel", "early-release"];
const ORPHAN_EXEMPTION: &str =
    "exempt: [{kind: ConfigMap, name: data, from: [orphan], why: it is always deleted}]";

/// The folder is where `early-report` and `needs-its-child` do their work.
fn storm(cluster: &TestCluster, flags: &[&str], more: &str) -> (Storm, TempDir) {
    let ledger = tempfile::tempdir().unwrap();
    let more = if IGNORES_ORPHAN_POLICY.contains(&flags[0]) { ORPHAN_EXEMPTION } else { more };
    let scenario =
        Scenario::from_yaml(&format!("{SCENARIO}env: {{LEDGER: {:?}}}\n{more}", ledger.path())).unwrap();
    let mut storm = Storm::foreign(env!("CARGO_BIN_EXE_planted"))
        .flags(flags.iter().copied())
        .scenario(scenario)
        .on(cluster);
    if ["early-report", "needs-its-child"].contains(&flags[0]) {
        let after_deletion = if flags[0] == "needs-its-child" { "cleaned up" } else { "" };
        let folder = ledger.path().to_owned();
        storm = storm.check("the ledger", move |at| {
            let (found, wanted) = (
                fs::read_to_string(folder.join(at.namespace)).ok(),
                ["one", "two", after_deletion, "one"][at.step - 1],
            );
            let is_right = wanted.is_empty() || found.as_deref() == Some(wanted);
            async move { is_right.then_some(()).ok_or_else(|| Error::failed(format!("it has {found:?}"))) }
        });
    }
    (storm, ledger)
}

async fn campaign(cluster: &TestCluster, flags: &[&str], shape: impl FnOnce(Storm) -> Storm) -> Report {
    let (storm, _ledger) = storm(cluster, flags, "");
    shape(storm).run().await.unwrap_or_else(|error| panic!("{flags:?}: {error}"))
}

#[tokio::test]
async fn each_bug_is_caught_by_its_oracle_and_its_twin_passes_the_same_fault() {
    let cluster = &TestCluster::new().await;
    let try_both = async |(name, fault, oracle): (&str, &str, Oracle)| {
        let report = campaign(cluster, &[name], |storm| storm.only(fault)).await;
        assert!(!report.failures.is_empty(), "{name}: {report}");
        assert!(
            report
                .failures
                .iter()
                .all(|failure| failure.oracle == oracle && failure.fault.starts_with(fault)),
            "{name}: {report}"
        );
        let twin = campaign(cluster, &[name, "mended"], |storm| storm.only(fault)).await;
        assert!(
            twin.failures.is_empty() && twin.runs.iter().any(|run| run.struck > 0),
            "{name}, mended: {twin}"
        );
    };
    stream::iter(BUGS).for_each_concurrent(6, try_both).await;
}

#[tokio::test]
async fn a_whole_campaign_strikes_with_every_fault_and_names_the_idle_permissions() {
    let report = campaign(&TestCluster::new().await, &["time-travel", "mended"], |storm| storm).await;
    assert!(report.failures.is_empty(), "{report}");
    let mut sorts = Vec::from_iter(
        report
            .runs
            .iter()
            .filter(|run| run.struck > 0)
            .map(|run| run.fault.split([':', '@']).next().unwrap()),
    );
    sorts.sort();
    sorts.dedup();
    assert_eq!(sorts.len(), 19, "{sorts:?}");
    assert_eq!(
        report.unused_permissions.unwrap(),
        [
            "nodes: delete",
            "secrets: create, delete, get, list, patch, watch",
            "things (planted.windvane.dev): update",
            "things/status (planted.windvane.dev): get, list, patch, update, watch",
        ]
    );
}

#[tokio::test]
async fn a_failure_replays_from_its_name_and_its_reports_hold_no_secret_and_no_markup() {
    let cluster = TestCluster::new().await;
    let report = campaign(&cluster, &["error-as-absent"], |storm| storm.only("read-error").seed(7)).await;
    let failure = &report.failures[0];
    let again = campaign(&cluster, &["error-as-absent"], |storm| storm.only(&failure.fault).seed(7)).await;
    assert_eq!((again.runs.len(), &again.failures[0].differences), (3, &failure.differences));

    let folder = tempfile::tempdir().unwrap();
    let page = fs::read_to_string(report.write(folder.path()).unwrap()).unwrap();
    assert!(page.contains("the password is [secret]") && page.contains("patch secrets login"));
    for file in ["report.html", "report.json", "junit.xml"] {
        let text = fs::read_to_string(folder.path().join(file)).unwrap();
        assert!(
            text.contains("times a value was replaced")
                && !text.contains("hunter")
                && !text.contains("aHVudGVy"),
            "{text}"
        );
        assert!(file.ends_with("json") || !text.contains("<script"));
    }
}

#[tokio::test]
async fn an_exemption_silences_its_oracle_and_is_printed() {
    let exempt = "exempt: [{kind: ConfigMap, name: 'map-*', from: [churn], why: a spare does no harm}]";
    let (storm, _ledger) = storm(&TestCluster::new().await, &["stale-cache"], exempt);
    let report = storm.only("watch-lag").run().await.unwrap();
    assert!(report.failures.is_empty(), "{report}");
    assert!(report.to_string().contains("Exempt:\n  ConfigMap map-*, from churn: a spare does no harm"));
}

#[tokio::test]
async fn an_exemption_from_one_fault_does_not_hold_for_another() {
    let field = "metadata.ownerReferences";
    let exempt = format!("exempt: [{{kind: ConfigMap, field: {field}, from: [restore], why: it is known}}]");
    let (storm, _ledger) = storm(&TestCluster::new().await, &["never-adopts"], &exempt);
    let report = storm.only("restore@1,orphan:operator-up@1").run().await.unwrap();
    let failed = Vec::from_iter(report.failures.iter().map(|failure| failure.fault.as_str()));
    assert_eq!(failed, ["orphan:operator-up@1"], "{report}");
    assert_eq!(report.runs.iter().filter(|run| run.struck > 0).count(), 3, "{report}");
}

#[tokio::test]
async fn a_fault_that_the_scenario_gives_no_occasion_for_is_refused() {
    let without_deletion = SCENARIO.replace("  - delete: {kind: Thing, name: t}\n", "");
    let (storm, _ledger) = storm(&TestCluster::new().await, &["gives-up"], "");
    let storm = storm.scenario(Scenario::from_yaml(&without_deletion).unwrap()).only("restore,foreground");
    let error = storm.run().await.unwrap_err().to_string();
    assert!(error.contains("no occasion for foreground, which needs a `delete` step"), "{error}");
}

#[tokio::test]
async fn a_baseline_that_does_nothing_or_never_settles_is_refused_and_so_is_another_cluster() {
    let cluster = &TestCluster::new().await;
    let refusals: [(&[&str], _); 3] = [
        (&["idle"], "the operator writes nothing"),
        (&["restless"], "step 1 never settles: the operator does not stop"),
        (&["idle", "--kubeconfig", "/etc/production"], "would lead the operator out of the lab"),
    ];
    let is_refused = async |(flags, complaint): (&[&str], &str)| {
        let (storm, _ledger) = storm(cluster, flags, "");
        let error = storm.run().await.unwrap_err().to_string();
        assert!(error.contains(complaint), "{error}");
    };
    let (missing, _ledger) = storm(cluster, &["gives-up"], "");
    assert!(missing.only("kill:99").run().await.unwrap_err().to_string().contains("no fault has struck"));
    stream::iter(refusals).for_each_concurrent(None, is_refused).await;
}

#[tokio::test]
#[ignore = "takes a quarter of an hour: see docs/contributing.md"]
async fn whole_campaigns_catch_each_bug_and_raise_no_false_alarm() {
    let cluster = &TestCluster::new().await;
    let each = std::env::var("PLANTED_ROUNDS").map_or(2, |rounds| rounds.parse().unwrap());
    // Seed 0 is for the bugs.
    let rounds = (1..=each).chain([0]).flat_map(|seed| BUGS.map(|bug| (seed, bug)));
    let play = async |(seed, (name, _, oracle)): (u64, (&str, &str, Oracle))| {
        let flags = if seed == 0 { vec![name] } else { vec![name, "mended"] };
        let report = campaign(cluster, &flags, |storm| storm.seed(seed)).await;
        let unconfirmed =
            report.runs.iter().filter(|run| matches!(run.outcome, Outcome::Unconfirmed { .. })).count();
        println!(
            "{flags:?}, seed {seed}: {} runs, {} failures, {unconfirmed} unconfirmed",
            report.runs.len(),
            report.failures.len()
        );
        let is_right = if seed == 0 {
            report.failures.iter().any(|failure| failure.oracle == oracle)
        } else {
            report.failures.is_empty()
        };
        (!is_right).then(|| format!("{flags:?}: {report}")).inspect(|wrong| println!("{wrong}"))
    };
    let wrong: Vec<String> =
        stream::iter(rounds).map(play).buffer_unordered(2).filter_map(std::future::ready).collect().await;
    assert!(wrong.is_empty(), "{}", wrong.join("\n\n"));
}
