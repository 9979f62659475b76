"""Kernels that explain fitted trees: SHAP values, feature replacement, and the neighbors behind predicted quantiles."""
