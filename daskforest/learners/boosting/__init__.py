"""Gradient boosting. The coordinator grows one tree at a time, from gradient histograms that shards build for it.

`trainer` runs the rounds, `booster` grows the trees of one round, and `grower` holds one growing tree. `shard` holds
rows with their scores, and `shard_handler` connects shards to `engine.shard_pool`.
"""
