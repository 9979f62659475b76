# python pipelines/jobs/make_data.py
# daskforest run pipelines/jobs/laptop.yaml
record: out/laptop/run.json
where:
  memory: 1GB
steps:
  - train:
      data: data/train
      target: clicked
      drop: visit
      model: out/laptop/model.zarr
      trees: 30
      max_depth: 12
      set: {min_samples_leaf: 5}
  - evaluate:
      model: out/laptop/model.zarr
      data: data/test.parquet
  - predict:
      model: out/laptop/model.zarr
      data: data/test.parquet
      output: out/laptop/predictions.csv
      keep: visit
      proba: true
  - explain:
      model: out/laptop/model.zarr
      data: data/test.parquet
      output: out/laptop/importances.csv
  - report: # this step and the next need daskforest[report,export]
      model: out/laptop/model.zarr
      data: data/test.parquet
      output: out/laptop/report.html
  - export:
      model: out/laptop/model.zarr
      output: out/laptop/model.onnx
