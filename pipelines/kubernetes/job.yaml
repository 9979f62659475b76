# One pod. Its resource limits set the thread count and memory limit, and a retry resumes from the volume.
apiVersion: batch/v1
kind: Job
metadata:
  name: daskforest
spec:
  backoffLimit: 4
  podReplacementPolicy: Failed # two attempts must never run at once
  podFailurePolicy:
    rules:
      - action: Ignore # an eviction does not count toward backoffLimit
        onPodConditions:
          - {type: DisruptionTarget, status: "True"}
  template:
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        fsGroupChangePolicy: OnRootMismatch # otherwise each mount changes every ctime, which prevents resuming
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: daskforest
          image: daskforest:local
          command: [daskforest, run, /config/job.yaml]
          env:
            - {name: NUMBA_CACHE_DIR, value: /cache}
          resources:
            requests: {cpu: "2", memory: 4Gi}
            limits: {cpu: "2", memory: 4Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /config, readOnly: true}
            - {name: volume, mountPath: /volume}
            - {name: tmp, mountPath: /tmp}
            - {name: cache, mountPath: /cache}
      volumes:
        - {name: config, configMap: {name: daskforest-job}}
        - {name: volume, persistentVolumeClaim: {claimName: daskforest}}
        - {name: tmp, emptyDir: {sizeLimit: 2Gi}}
        - {name: cache, emptyDir: {sizeLimit: 1Gi}}
