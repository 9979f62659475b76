# The job file that job.yaml and daskjob.yaml run. Put train/ and test.parquet in data/ on the volume first.
apiVersion: v1
kind: ConfigMap
metadata:
  name: daskforest-job
data:
  # A retry is a new container, so the run record, the model and work_dir are all on the volume.
  job.yaml: |
    record: /volume/out/run.json
    where:
      work_dir: /volume/work
    steps:
      - ingest:
          data: /volume/data/train
          target: clicked
          drop: visit
          store: /volume/out/visits.zarr
      - train:
          data: /volume/out/visits.zarr
          model: /volume/out/model.zarr
          trees: 30
          max_depth: 12
      - evaluate:
          model: /volume/out/model.zarr
          data: /volume/data/test.parquet
      - predict:
          model: /volume/out/model.zarr
          data: /volume/data/test.parquet
          output: /volume/out/predictions.parquet
          keep: visit
          proba: true
