"""The Python API: scikit-learn estimators, `load` and `ingest`.

An estimator holds the user's parameters and, after `fit`, a `Model` in `forest_`. It calls `api/` for the work.
"""
