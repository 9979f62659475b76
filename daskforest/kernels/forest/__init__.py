"""Kernels that grow the trees of a forest.

`subtree` grows a node whose rows fit in memory, and `level_pass` serves the nodes whose rows do not. Both choose the
same splits. All modules of this package use these terms:

- A *bin index* is a binned feature value. Bin 0 holds the missing values.
- A *sample* is one row of a tree's bootstrap sample, packed into an int64: its row index, its class label and its
  *count*, which is how often it was drawn or else its weight in fixed point.
- *Statistics* are `n_statistics` integer sums over samples: the weight of each class or, for regression, the weight
  followed by the weighted sum of each fixed-point target.
- A node's *candidate features* are the first non-constant features of a permutation that depends only on its key.
"""
