"""The parameter search. docs/search.md describes the method, and `tuning.run_search` is the entry point.

- A *candidate* is one combination of the grid. Its *size* is its `n_estimators`.
- A *group* is the candidates that differ only in size. They share one list of trees, of which each uses a prefix.
- A *family* is the groups that differ only in `max_depth`. Only its deepest trees are grown, and the others are
  truncated copies of them.
- A *cohort* is the families that read the same bin indices and draw the same bootstrap samples. They are grown
  together and scored together.
- A *round* extends the remaining groups to one size, scores them, and *prunes* those that are not worth continuing.

A learner is *additive* (`TreeParams.is_additive`) if each of its trees depends on the earlier ones. Each of its groups
is trained separately and in full. A *score* is a metric's value with a loss negated, so higher is always better.
"""
