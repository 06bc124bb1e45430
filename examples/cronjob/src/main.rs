//! Runs Jobs on a schedule, as Kubernetes' own CronJob does.

use croner::parser::{CronParser, Seconds, Year};
use windvane::{
    jiff::{Timestamp, tz::TimeZone},
    k8s_openapi::{api::batch::v1::JobTemplateSpec, apimachinery::pkg::apis::meta::v1::Time},
    kube::core::ObjectMeta,
    prelude::*,
};

/// On a Job: the time for which it was scheduled.
const SCHEDULED_AT: &str = "batch.example.com/scheduled-at";
/// On a CronJob: the latest time for which a Job was created. A restore drops the status and the completed Jobs.
const LAST_SCHEDULE_TIME: &str = "batch.example.com/last-schedule-time";

/// Starts a Job at each time of a schedule.
#[windvane::resource(
    group = "batch.example.com",
    version = "v1",
    status = CronJobStatus,
    column("Schedule", string, ".spec.schedule"),
    column("Suspend", boolean, ".spec.suspend"),
    column("Last", date, ".status.lastScheduleTime")
)]
struct CronJobSpec {
    /// When to run: cron's five fields, or a name such as `@hourly`. The time is UTC, unless
    /// `CRON_TZ=Europe/Oslo` or the like comes first.
    #[schemars(length(min = 1, max = 256))]
    schedule: String,
    /// A run that is later than this many seconds is skipped. Unset, the latest missed run is made up.
    #[schemars(range(min = 0))]
    starting_deadline_seconds: Option<i64>,
    /// What to do when a run is due and an earlier one is still going.
    #[default(ConcurrencyPolicy::Allow)]
    concurrency_policy: ConcurrencyPolicy,
    /// Starts no more runs. Those that have started go on.
    #[default(false)]
    suspend: bool,
    /// The Job to make for each run.
    job_template: JobTemplateSpec,
    /// How many Jobs that have succeeded to keep. Unset, all are kept.
    successful_jobs_history_limit: Option<u16>,
    /// How many Jobs that have failed to keep. Unset, all are kept.
    failed_jobs_history_limit: Option<u16>,
}

#[windvane::schema]
enum ConcurrencyPolicy {
    /// Let them overlap.
    Allow,
    /// Start the new run only when the earlier ones have finished.
    Forbid,
    /// Delete the earlier ones.
    Replace,
}

#[windvane::status]
struct CronJobStatus {
    /// The names of the Jobs that are running.
    active: Vec<String>,
    /// The latest time for which a Job was made.
    last_schedule_time: Option<Time>,
}

struct CronJobs;

#[windvane::reconciler(owns(Job))]
impl Reconciler for CronJobs {
    type Resource = CronJob;

    async fn reconcile(&self, cron_job: &CronJob, cx: &Context<Self>) -> Result<Next> {
        let spec = &cron_job.spec;
        let mut jobs = cx.children::<Job>().await?;
        jobs.sort_by_key(|job| time_in(job, SCHEDULED_AT));
        let active: Vec<&Job> = jobs.iter().filter(|job| !job.is_ready() && !job.has_failed()).collect();
        let last = cx.status(|status| {
            status.active = active.iter().map(|job| job.name_any()).collect();
            status.last_schedule_time = last_run(cron_job, status.last_schedule_time.take(), jobs.last());
            status.last_schedule_time.clone()
        });
        // Once a Job has been deleted, only this annotation knows that its run was made.
        if let Some(Time(last)) = last {
            cx.remember(LAST_SCHEDULE_TIME, &last.to_string()).await?;
        }

        for (has_ended, limit) in [
            (Job::is_ready as fn(&Job) -> bool, spec.successful_jobs_history_limit),
            (Job::has_failed, spec.failed_jobs_history_limit),
        ] {
            for old in
                jobs.iter().rev().filter(|job| has_ended(job)).skip(limit.map_or(usize::MAX, usize::from))
            {
                if let Err(error) = cx.delete(old).await {
                    cx.warning("HistoryKept", error);
                }
            }
        }
        if spec.suspend {
            return Ok(Next::Done);
        }

        let now = cx.now();
        let (due, next) = around(&spec.schedule, now)?;
        let is_new = last.or_else(|| cron_job.creation_timestamp()).is_none_or(|since| since.0 < due);
        let is_late =
            spec.starting_deadline_seconds.is_some_and(|limit| now.as_second() - due.as_second() > limit);
        let is_blocked = spec.concurrency_policy == ConcurrencyPolicy::Forbid && !active.is_empty();
        if !is_new || is_late || is_blocked {
            return Ok(Next::At(next));
        }

        if spec.concurrency_policy == ConcurrencyPolicy::Replace {
            for job in active {
                cx.delete(job).await?;
                cx.status(|status| status.active.retain(|name| *name != job.name_any()));
            }
        }
        let started = cx.run_once(job(cron_job, due)).await?;
        cx.remember(LAST_SCHEDULE_TIME, &due.to_string()).await?;
        cx.status(|status| {
            status.active.extend(started.map(|job| job.name_any()));
            status.last_schedule_time = Some(Time(due));
        });
        Ok(Next::At(next))
    }
}

/// The latest time for which this CronJob has created a Job.
fn last_run(cron_job: &CronJob, reported: Option<Time>, newest_job: Option<&Job>) -> Option<Time> {
    let recorded = time_in(cron_job, LAST_SCHEDULE_TIME).max(reported);
    // An older Job was left by an earlier CronJob of this name, which may have deleted newer ones.
    let since = recorded.clone().or_else(|| cron_job.creation_timestamp());
    newest_job
        .and_then(|job| time_in(job, SCHEDULED_AT))
        .filter(|time| Some(time) > since.as_ref())
        .or(recorded)
}

/// The schedule's last time up to `now`, and its first after that.
fn around(schedule: &str, now: Timestamp) -> Result<(Timestamp, Timestamp)> {
    let find = || -> Result<_> {
        let zoned = schedule.strip_prefix("CRON_TZ=").or(schedule.strip_prefix("TZ="));
        let (zone, fields) = match zoned.and_then(|rest| rest.split_once(' ')) {
            Some((zone, fields)) => (TimeZone::get(zone)?, fields),
            None => (TimeZone::UTC, schedule),
        };
        let parser =
            CronParser::builder().seconds(Seconds::Disallowed).year(Year::Disallowed).sloppy_ranges(true);
        let cron = parser.build().parse(&fields.replace("@midnight", "@daily"))?;
        let now = Timestamp::from_second(now.as_second())?.to_zoned(zone);
        Ok((
            cron.find_previous_occurrence(&now, true)?.timestamp(),
            cron.find_next_occurrence(&now, false)?.timestamp(),
        ))
    };
    find().map_err(|error| Error::invalid(format_args!("spec.schedule {schedule:?}: {error}")))
}

/// The name comes from the time, so a run that is asked for twice is made once.
fn job(cron_job: &CronJob, due: Timestamp) -> Job {
    let JobTemplateSpec { metadata, spec } = cron_job.spec.job_template.clone();
    let ObjectMeta { labels, annotations, .. } = metadata.unwrap_or_default();
    let name = names::child(&cron_job.name_any(), &due.as_second().to_string());
    let mut job =
        Job { metadata: ObjectMeta { labels, annotations, ..build::metadata(&name) }, spec, status: None };
    job.annotations_mut().insert(SCHEDULED_AT.into(), due.to_string());
    job
}

fn time_in(object: &impl ResourceExt, annotation: &str) -> Option<Time> {
    object.annotations().get(annotation)?.parse().ok().map(Time)
}

fn operator() -> Operator {
    Operator::new("cronjob").control(CronJobs)
}

fn main() -> ExitCode {
    operator().main()
}

#[cfg(test)]
mod tests;
