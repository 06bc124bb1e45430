use windvane::serde_json::{Value, from_value};
use windvane_test::{Clock, Ending, TestCluster, Trial, Verdict, json};

use super::*;

const SAMPLE: &str = include_str!("../samples/cronjob.yaml");

fn at(time: &str) -> Timestamp {
    format!("2030-01-01T{time}Z").parse().unwrap()
}

fn name(time: &str) -> String {
    format!("report-{}", at(time).as_second())
}

/// Every five minutes, made at 10:01, with these fields besides.
fn report(mut spec: Value) -> CronJob {
    spec["jobTemplate"] = json!({});
    spec["schedule"] = spec.get("schedule").cloned().unwrap_or(json!("*/5 * * * *"));
    from_value(json!({"metadata": {"name": "report", "creationTimestamp": at("10:01:00")}, "spec": spec}))
        .unwrap()
}

/// One pass at `now`, with earlier runs that have ended so, or not at all.
async fn pass(spec: Value, now: &str, runs: &[(&str, Option<&str>)]) -> Verdict<CronJob> {
    let mut trial = Trial::new(operator(), report(spec.clone())).at(at(now));
    for (time, outcome) in runs {
        let status = outcome
            .map(|outcome| from_value(json!({"conditions": [{"type": outcome, "status": "True"}]})).unwrap());
        trial = trial.given_child(Job { status, ..job(&report(spec.clone()), at(time)) });
    }
    trial.run().await
}

fn started(verdict: &Verdict<CronJob>) -> Vec<String> {
    verdict.applied::<Job>().iter().map(ResourceExt::name_any).collect()
}

#[tokio::test]
async fn nothing_starts_before_the_first_time_after_creation() {
    let verdict = pass(json!({}), "10:04:59.9", &[]).await;
    assert!(started(&verdict).is_empty());
    assert_eq!(verdict.ending, Ending::Next(Next::At(at("10:05:00"))));
}

#[tokio::test]
async fn only_the_latest_missed_run_is_made_up_and_only_within_the_deadline() {
    assert_eq!(started(&pass(json!({}), "23:02:00", &[]).await), [name("23:00:00")]);
    assert_eq!(
        started(&pass(json!({"startingDeadlineSeconds": 120}), "23:02:00", &[]).await),
        [name("23:00:00")]
    );
    assert!(started(&pass(json!({"startingDeadlineSeconds": 119}), "23:02:00", &[]).await).is_empty());
}

#[tokio::test]
async fn each_concurrency_policy_treats_a_running_job_its_own_way() {
    let (old, new) = (name("10:05:00"), name("10:10:00"));
    for (policy, deleted, active) in [
        ("Allow", vec![], vec![&old, &new]),
        ("Forbid", vec![], vec![&old]),
        ("Replace", vec![old.clone()], vec![&new]),
    ] {
        let verdict = pass(json!({"concurrencyPolicy": policy}), "10:10:00", &[("10:05:00", None)]).await;
        assert_eq!(started(&verdict).contains(&new), active.contains(&&new), "{policy}");
        assert_eq!(verdict.deleted::<Job>(), deleted, "{policy}");
        assert_eq!(verdict.parent().status.unwrap().active.iter().collect::<Vec<_>>(), active, "{policy}");
    }
}

#[tokio::test]
async fn history_is_trimmed_from_the_oldest_even_while_suspended() {
    let (won, lost) = (Some("Complete"), Some("Failed"));
    let runs =
        [("10:05:00", won), ("10:10:00", lost), ("10:15:00", won), ("10:20:00", None), ("10:25:00", won)];
    let spec = json!({"suspend": true, "successfulJobsHistoryLimit": 2, "failedJobsHistoryLimit": 0});
    let verdict = pass(spec, "11:00:00", &runs).await;
    assert_eq!(verdict.deleted::<Job>(), [name("10:05:00"), name("10:10:00")]);
    assert!(started(&verdict).is_empty());
    assert_eq!(verdict.ending, Ending::Next(Next::Done));
}

#[tokio::test]
async fn a_schedule_that_is_malformed_or_never_comes_is_invalid() {
    for schedule in ["every day", "0 0 30 2 *", "* * * * * *", "TZ=Mars/Olympus 0 6 * * *"] {
        let ending = pass(json!({"schedule": schedule}), "10:05:00", &[]).await.ending;
        assert!(
            matches!(&ending, Ending::Invalid { message, .. } if message.contains(schedule)),
            "{ending:?}"
        );
    }
}

#[tokio::test]
async fn on_a_real_cluster_each_time_starts_one_job_and_a_trimmed_one_does_not_return() {
    let (cluster, clock) = (TestCluster::new().await, Clock::stopped_at(Timestamp::UNIX_EPOCH));
    let mut operator = cluster.run(operator).clock(&clock).await;
    cluster.apply_yaml::<CronJob>(SAMPLE).await;
    cluster
        .patch::<CronJob>(
            "report",
            json!({"spec": {"concurrencyPolicy": "Forbid", "successfulJobsHistoryLimit": 0}}),
        )
        .await;
    cluster.ready::<CronJob>("report").await;
    let finish = async |job: String| {
        let is_its = |pod: &Pod| pod.name_any().starts_with(&job) && pod.is_ready();
        cluster.eventually("a pod", async || cluster.list::<Pod>().await.iter().any(is_its)).await;
        let pod = cluster.list::<Pod>().await.into_iter().find(is_its).unwrap();
        cluster.patch_status::<Pod>(pod.name_any(), json!({"phase": "Succeeded"})).await;
        cluster.gone::<Job>(job).await;
        cluster.gone::<Pod>(pod.name_any()).await;
    };

    // The object's creation time is the real one, so the test's times must lie after it.
    let first = around("*/5 * * * *", Timestamp::now()).unwrap().1;
    let [one, two] = [0, 300].map(|later| format!("report-{}", first.as_second() + later));
    clock.set(first);
    assert_eq!(cluster.exists::<Job>(&one).await.labels()["purpose"], "report");
    clock.advance(Duration::from_secs(300));
    finish(one).await;
    finish(two).await;

    operator.restart();
    operator.has_passed::<CronJob>("report", 1).await;
    assert!(cluster.list::<Job>().await.is_empty());
    assert_eq!(cluster.ready::<CronJob>("report").await.status.unwrap().active, [""; 0]);
}

/// Runs a CronJob's first time, whose Job completes at once. Returns that time.
async fn run_first_time(cluster: &TestCluster, clock: &Clock) -> Timestamp {
    cluster.apply_yaml::<CronJob>(SAMPLE).await;
    cluster.patch::<CronJob>("report", json!({"spec": {"jobTemplate": {"spec": {"completions": 0}}}})).await;
    cluster.ready::<CronJob>("report").await;
    let first = around("*/5 * * * *", Timestamp::now()).unwrap().1;
    clock.set(first);
    cluster.until::<Job>(format!("report-{}", first.as_second()), Job::is_ready).await;
    cluster.until::<CronJob>("report", |report| last_schedule_time(report) == Some(first)).await;
    first
}

fn last_schedule_time(cron_job: &CronJob) -> Option<Timestamp> {
    Some(cron_job.status.as_ref()?.last_schedule_time.as_ref()?.0)
}

#[tokio::test]
async fn a_restored_cron_job_knows_its_last_run_and_does_not_repeat_it() {
    let (cluster, clock) = (TestCluster::new().await, Clock::stopped_at(Timestamp::UNIX_EPOCH));
    let mut operator = cluster.run(operator).clock(&clock).await;
    let first = run_first_time(&cluster, &clock).await;
    operator.kill();
    cluster.back_up().and_restore().await;
    operator.restart();
    let restored = cluster.ready::<CronJob>("report").await;
    assert!(cluster.list::<Job>().await.is_empty());
    assert_eq!(last_schedule_time(&restored), Some(first));
}

#[tokio::test]
async fn a_run_that_was_missed_between_the_backup_and_the_restore_is_made_up() {
    let mut restored = report(json!({}));
    restored
        .annotations_mut()
        .insert("batch.example.com/last-schedule-time".into(), at("09:55:00").to_string());
    let verdict = Trial::new(operator(), restored).at(at("10:02:00")).run().await;
    assert_eq!(started(&verdict), [name("10:00:00")]);
}

#[tokio::test]
async fn a_job_that_an_earlier_cron_job_of_this_name_has_left_causes_no_run_to_be_repeated() {
    // The Job of 10:00 has succeeded and been deleted. Then the CronJob was orphaned, and applied again.
    let verdict = pass(json!({}), "10:02:00", &[("09:55:00", Some("Failed"))]).await;
    assert!(started(&verdict).is_empty());
}

#[test]
fn the_usual_spellings_of_a_schedule_are_understood() {
    for (schedule, due) in [
        ("0/5 * * * *", "10:05:00"),
        ("@midnight", "00:00:00"),
        ("CRON_TZ=Europe/Oslo 0 6 * * *", "05:00:00"),
    ] {
        assert_eq!(around(schedule, at("10:07:00")).unwrap().0, at(due), "{schedule}");
    }
}

#[test]
fn the_crd_fits_plain_kubectl_apply_and_still_describes_our_fields() {
    let crd = json!(operator().manifests(&Default::default()).unwrap().crds[0]).to_string();
    assert!(crd.len() < 256 * 1024 && crd.contains("Starts no more runs."));
}

#[test]
fn the_example_is_at_most_two_hundred_lines() {
    assert!(include_str!("main.rs").lines().count() <= 200);
}

#[tokio::test]
async fn it_weathers_a_storm() {
    windvane_test::Storm::new(operator).passes().await;
}
