apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: daskforest
spec:
  accessModes: [ReadWriteMany] # for the DaskJob; ReadWriteOnce is enough for the Job
  resources:
    requests: {storage: 20Gi}
