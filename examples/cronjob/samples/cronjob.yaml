apiVersion: batch.example.com/v1
kind: CronJob
metadata:
  name: report
spec:
  schedule: "*/5 * * * *"
  jobTemplate:
    metadata:
      labels: {purpose: report}
    spec:
      template:
        spec:
          restartPolicy: Never
          containers:
            - name: report
              image: busybox:1.37
              args: [date]
              resources:
                requests: {cpu: 1, memory: 16Mi}
