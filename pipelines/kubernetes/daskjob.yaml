# A runner, a scheduler and workers, for the Dask operator. It sets DASK_SCHEDULER_ADDRESS and DASK_WORKER_NAME.
apiVersion: kubernetes.dask.org/v1
kind: DaskJob
metadata:
  name: daskforest
spec:
  job:
    spec:
      # The runner is a plain pod, which restarts until activeDeadlineSeconds. Restarts also cover a scheduler that starts late.
      restartPolicy: OnFailure
      activeDeadlineSeconds: 86400
      automountServiceAccountToken: false
      securityContext: &pod-security
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        fsGroupChangePolicy: OnRootMismatch # otherwise each mount changes every ctime, which prevents resuming
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: runner
          image: &image daskforest:local
          command: [daskforest, run, /config/job.yaml, --scheduler, $(DASK_SCHEDULER_ADDRESS)]
          env:
            - {name: NUMBA_CACHE_DIR, value: /cache}
          resources: # the runner's memory limit also caps each worker's memory budget
            requests: {cpu: "1", memory: 4Gi}
            limits: {cpu: "1", memory: 4Gi}
          securityContext: &container-security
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
  cluster:
    spec:
      worker:
        replicas: 4
        spec:
          automountServiceAccountToken: false
          securityContext: *pod-security
          containers:
            - name: worker
              image: *image
              command: [dask, worker, $(DASK_SCHEDULER_ADDRESS), --name, $(DASK_WORKER_NAME), --no-dashboard]
              env:
                - {name: NUMBA_CACHE_DIR, value: /cache}
              resources:
                requests: {cpu: "2", memory: 4Gi}
                limits: {cpu: "2", memory: 4Gi}
              securityContext: *container-security
              volumeMounts:
                - {name: volume, mountPath: /volume}
                - {name: tmp, mountPath: /tmp}
                - {name: cache, mountPath: /cache}
          volumes:
            - {name: volume, persistentVolumeClaim: {claimName: daskforest}}
            - {name: tmp, emptyDir: {sizeLimit: 10Gi}} # Dask spills here
            - {name: cache, emptyDir: {sizeLimit: 1Gi}}
      scheduler:
        spec:
          automountServiceAccountToken: false
          securityContext: *pod-security
          containers:
            - name: scheduler
              image: *image
              command: [dask, scheduler, --no-dashboard]
              env:
                - {name: NUMBA_CACHE_DIR, value: /tmp/numba}
              ports:
                - {name: tcp-comm, containerPort: 8786, protocol: TCP}
                - {name: http-dashboard, containerPort: 8787, protocol: TCP}
              readinessProbe:
                httpGet: {port: http-dashboard, path: /health}
              resources:
                requests: {cpu: "1", memory: 2Gi}
                limits: {cpu: "1", memory: 2Gi}
              securityContext: *container-security
              volumeMounts:
                - {name: tmp, mountPath: /tmp}
          volumes:
            - {name: tmp, emptyDir: {sizeLimit: 1Gi}}
        service:
          type: ClusterIP
          selector:
            dask.org/cluster-name: daskforest # the DaskJob's name
            dask.org/component: scheduler
          ports:
            - {name: tcp-comm, port: 8786, targetPort: tcp-comm, protocol: TCP}
            - {name: http-dashboard, port: 8787, targetPort: http-dashboard, protocol: TCP}
