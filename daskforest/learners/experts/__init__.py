"""Local experts: a model for each region of a table, and a gate that combines them. docs/experts.md has the method.

A *region* is a subset of the feature space. An *expert* is a model that is fitted to the rows of one region, and a
*candidate* is a type of expert that a region can select. The *gate* weights the regions' predictions for a row. An
*external estimator* is a candidate or an expert from scikit-learn or a compatible library.

scikit-learn is imported inside functions, because predicting with the built-in experts does not need it.
"""
