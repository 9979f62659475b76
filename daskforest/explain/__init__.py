"""Explanations of a fitted tree ensemble: permutation importance, partial dependence, SHAP values and quantiles.

SHAP values and quantiles have a result for each row, so they are a `Query` and run like a prediction. The others
aggregate over a table, so they run as an `ExplanationTask` in an `ExplanationContext`.
"""
