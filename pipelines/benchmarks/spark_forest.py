"""Fit 100 trees of depth 10 with Spark MLlib for scale.py, and print the time and accuracy as JSON.

Arguments: TRAIN TEST TARGET, which are two Parquet paths and a column name.
"""

import json
import sys
import time

from pyspark.ml.classification import RandomForestClassifier
from pyspark.ml.feature import VectorAssembler
from pyspark.sql import SparkSession

if __name__ == "__main__":
    train_path, test_path, target = sys.argv[1:]
    settings = {"spark.driver.memory": "8g", "spark.driver.host": "127.0.0.1", "spark.ui.enabled": "false"}
    spark = SparkSession.builder.master("local[2]").config(map=settings).getOrCreate()
    spark.sparkContext.setLogLevel("ERROR")
    start_time = time.perf_counter()
    table = spark.read.parquet(train_path)
    assembler = VectorAssembler(inputCols=[name for name in table.columns if name != target], outputCol="features")
    training_rows = assembler.transform(table).select("features", target).cache()
    model = RandomForestClassifier(labelCol=target, numTrees=100, maxDepth=10, seed=0).fit(training_rows)
    seconds = time.perf_counter() - start_time
    predictions = model.transform(assembler.transform(spark.read.parquet(test_path)))
    accuracy = predictions.filter(predictions.prediction == predictions[target]).count() / predictions.count()
    print(json.dumps({"version": spark.version, "seconds": seconds, "accuracy": accuracy}))
