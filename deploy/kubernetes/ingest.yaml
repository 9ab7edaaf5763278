# Nightly ingestion in four parts. It needs the claims `camels-release` and `camels-lake`
# (ReadWriteMany), and:  kubectl create configmap camels-job --from-file=job.toml
apiVersion: batch/v1
kind: CronJob
metadata:
  name: camels-ingest
spec:
  schedule: "0 2 * * *"
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      completionMode: Indexed
      completions: 4
      parallelism: 4
      backoffLimitPerIndex: 3
      podFailurePolicy:
        rules:
          # Trying again helps after 75 or a kill, but not with a bad job file or damaged units.
          - action: FailJob
            onExitCodes: { operator: In, values: [2] }
          - action: FailIndex
            onExitCodes: { operator: In, values: [1] }
      template:
        spec:
          restartPolicy: Never
          automountServiceAccountToken: false
          securityContext: { runAsNonRoot: true }
          containers:
            - name: ingest
              image: camels-lake
              args: [camels-lake, ingest, --job, /etc/camels/job.toml, --part, $(PART)/4]
              env:
                - name: PART
                  valueFrom:
                    fieldRef:
                      fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
              resources:
                limits: { cpu: "4", memory: 16Gi }
              volumeMounts:
                - { name: job, mountPath: /etc/camels }
                - { name: release, mountPath: /srv/camels/release, readOnly: true }
                - { name: lake, mountPath: /srv/camels/lake }
          volumes:
            - { name: job, configMap: { name: camels-job } }
            - { name: release, persistentVolumeClaim: { claimName: camels-release } }
            - { name: lake, persistentVolumeClaim: { claimName: camels-lake } }
