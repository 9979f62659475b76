# python pipelines/jobs/make_data.py
# daskforest run pipelines/jobs/cluster.yaml                                   # starts two worker processes
# daskforest run pipelines/jobs/cluster.yaml --scheduler tcp://scheduler:8786  # all workers need this directory
#
# The trees are the same as those of laptop.yaml.
record: out/cluster/run.json
where:
  workers: 2
  memory: 1GB
  work_dir: out/cluster/work
steps:
  - ingest:
      data: data/train/*.parquet
      target: clicked
      drop: visit
      store: out/cluster/visits.zarr
  - train:
      data: out/cluster/visits.zarr
      model: out/cluster/model.zarr
      trees: 30
      max_depth: 12
      set: {min_samples_leaf: 5}
  - evaluate:
      model: out/cluster/model.zarr
      data: data/test.parquet
  - predict:
      model: out/cluster/model.zarr
      data: data/test.parquet
      output: out/cluster/predictions.parquet
      keep: visit
      proba: true
