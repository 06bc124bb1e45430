# Once a year, so that the clock starts no Job in one run that it does not start in another.
steps:
  - apply: &yearly
      apiVersion: batch.example.com/v1
      kind: CronJob
      metadata: {name: report}
      spec:
        schedule: "@yearly"
        jobTemplate: {spec: {template: {spec: {restartPolicy: Never, containers: [{name: report, image: "busybox:1.37"}]}}}}
  - wait: {kind: CronJob, name: report, condition: Ready}
  # This makes the last New Year's run due.
  - patch: {kind: CronJob, name: report, subresource: status, with: {status: {lastScheduleTime: "2000-01-01T00:00:00Z"}}}
  - wait: {kind: CronJob, name: report, condition: Ready}
  - patch: {kind: CronJob, name: report, with: {spec: {suspend: true}}}
  - patch: {kind: CronJob, name: report, with: {spec: {schedule: never, suspend: false}}}
    invalid: true
  - delete: {kind: CronJob, name: report}
  - apply: *yearly
exempt:
  - {kind: CronJob, field: status.lastScheduleTime, from: [orphan], why: a new CronJob has had no run}
  - {kind: CronJob, field: metadata.annotations.batch.example.com/last-schedule-time, from: [orphan], why: the same}
