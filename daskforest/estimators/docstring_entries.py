"""The numpydoc entries of the parameters and attributes that several classes or methods share.

`docstrings.complete_docstring` inserts them. An entry that only one class or method uses is in that docstring.
"""

from daskforest.estimators.docstrings import parse_entries

# Parameters of methods

TABLE_PARAMETERS = parse_entries("""
X : table of shape (n_rows, n_features)
    An array, a dataframe, a sparse matrix, a Dask collection, or one or more paths or URLs. Columns are matched to
    those of training by name, or by position if they have no names.
y : array-like of shape (n_rows,) or (n_rows, n_targets), or None
    The true target. With None, `X` must contain the column that was the target in training.
sample_weight : array-like of shape (n_rows,) or None
    A non-negative weight for each row, at any scale. With None, all rows have the same weight.
""")

FIT_PARAMETERS = TABLE_PARAMETERS | parse_entries("""
X : table of shape (n_rows, n_features)
    An array, a dataframe, a sparse matrix, a Dask collection, or a store from `ingest` or its path. It may contain
    text, categories, dates and missing values, and it may be larger than memory.
y : array-like of shape (n_rows,) or (n_rows, n_targets), or None
    The class labels or the target values. Pass None with a store, which contains its target and weights.
save_to : path, URL or None
    Where to save the model. Progress is then checkpointed, and repeating the call resumes a run that was killed.
""")

SAVE_PARAMETERS = parse_entries("""
path : path or URL
    The Zarr directory to write. An existing daskforest model is replaced atomically. Any other content is left
    unchanged, and raises an error.
""")

# Parameters of constructors

COMMON_PARAMETERS = parse_entries("""
random_state : int, RandomState or None
    The seed, from 0 to 2**32 - 1, or a generator to draw it from. None draws it from NumPy's global generator. A seed
    gives the same model on any number of threads or workers, and a saved model records it.
positive_class : class label or None
    The class that binary scores such as ROC AUC refer to. It requires exactly two classes, and changes no
    prediction. None selects 1 or True if the labels are 0 and 1 or booleans, and otherwise the minority class.
class_weight : str, dict or None
    A factor for the weight of each class's rows, as a dict from label to factor. "balanced" gives every class the
    same total weight.
max_bins : int or None
    The maximum number of bins per column, from 2 to 65,535. None uses the bins of a store, and otherwise 255 for
    numeric columns and 4,095 for categorical ones.
binning : str or None
    How bin edges are chosen: "quantile", or "random" for edges that are drawn uniformly over a column's range. None
    uses the method of a store, and otherwise "quantile".
categorical_features : list of str, list of int, boolean mask or None
    The columns to treat as categorical, in addition to those with a text or categorical dtype.
n_jobs : int or None
    The number of local threads. None and -1 use every available CPU, -2 all but one, and so on.
memory_limit : str, int or None
    The maximum memory that one call adds to the process, in bytes or as text such as "2GB". Tables that do not fit
    are processed out of core. None allows 75% of the memory of the machine or container.
work_dir : path, URL or None
    The directory for scratch files and checkpoints. On a cluster, every worker must be able to access it. None uses
    the system's temporary directory.
device : str
    Where to compute: "cpu", or "cuda" for an NVIDIA GPU.
verbose : int
    If nonzero, progress is written to standard error.
""")

TREE_PARAMETERS = COMMON_PARAMETERS | parse_entries("""
criterion : str
    The impurity that splits minimize. A classifier takes "gini", or "entropy" and its alias "log_loss". A regressor
    takes "squared_error" or "friedman_mse".
splitter : str
    "best" evaluates every threshold of each candidate feature. "random" draws one threshold for each.
max_depth : int or None
    The maximum depth of a tree. None sets no limit.
min_samples_split : int or float
    The minimum number of distinct rows that a node needs to be split. A float is a fraction of the table's rows.
min_samples_leaf : int or float
    The minimum number of distinct rows in a leaf. A float is a fraction of the table's rows.
min_weight_fraction_leaf : float
    The minimum weight of a leaf, as a fraction of the tree's total weight.
max_features : str, int, float or None
    The number of candidate features at each node: "sqrt" or "log2" of the feature count, a count, a fraction, or None
    for all. Features that are constant in the node are not counted.
max_leaf_nodes : int or None
    The maximum number of leaves. Each finished tree is pruned to its best splits, so this saves little training
    time. None sets no limit.
min_impurity_decrease : float
    The minimum weighted decrease in impurity for which a node is split.
ccp_alpha : float
    The cost per leaf in cost-complexity pruning. 0 disables that pruning.
monotonic_cst : None
    Accepted for compatibility with scikit-learn. Monotonic constraints are not supported, so it must be None.
""")

FOREST_PARAMETERS = TREE_PARAMETERS | parse_entries("""
n_estimators : int
    The number of trees.
bootstrap : bool
    Whether each tree is trained on a bootstrap sample, in which the count of each row is a Poisson draw. If False,
    every tree is trained on all rows.
max_samples : int, float or None
    The expected size of a bootstrap sample, as a row count or a fraction of the rows. None means the number of rows.
    It requires `bootstrap=True`.
oob_score : bool or callable
    Whether to compute `oob_score_`, which requires `bootstrap=True`. True computes accuracy or R², also out of core.
    A function of (y_true, y_pred) computes another score, and needs all out-of-bag predictions in memory.
warm_start : bool
    If True, `fit` keeps the existing trees, classes and seed, and adds trees until there are `n_estimators`.
""")

ROTATION_PARAMETERS = FOREST_PARAMETERS | parse_entries("""
n_rotations : int or None
    The number of rotations, among which the trees are divided evenly. None gives each tree a separate rotation.
    Fewer rotations make training and prediction faster, especially out of core.
max_bins : int or None
    The number of bins per rotated feature, from 2 to 65,535. The input table keeps at least 255 bins per column, or
    those of its store. None uses as many as the input table has.
device : str
    Must be "cpu", because rotations are not supported on a GPU.
""")

BOOSTING_PARAMETERS = TREE_PARAMETERS | parse_entries("""
learning_rate : float
    The factor by which every leaf value is multiplied, up to 16. Smaller values need more iterations.
max_iter : int
    The maximum number of boosting iterations. Each adds one tree, or one per class if there are more than two.
max_leaf_nodes : int or None
    The maximum number of leaves per tree. Trees grow best-first. None sets no limit.
l2_regularization : float
    The L2 penalty on leaf values, which is added to the hessian of each leaf.
subsample : float
    The probability that a row is used in an iteration.
interaction_cst : None
    Accepted for compatibility with scikit-learn. Interaction constraints are not supported, so it must be None.
warm_start : bool
    If True, `fit` keeps the existing iterations, classes and seed, and continues up to `max_iter`.
early_stopping : str or bool
    Whether to stop when the loss no longer improves. "auto" enables it for tables of more than 10,000 rows.
scoring : str
    The quantity that early stopping monitors. Only "loss" is supported.
validation_fraction : int, float or None
    The number or fraction of rows that early stopping holds out, stratified by class. With None, it monitors the
    training loss.
n_iter_no_change : int
    Early stopping ends training after this many iterations without an improvement of `tol`. Those iterations stay in
    the model.
tol : float
    The minimum decrease in loss that counts as an improvement. The default is capped at 1e-5 of the initial loss, so
    that a target in small units does not stop training too soon.
device : str
    Must be "cpu", because boosting is not supported on a GPU.
""")

EXPERTS_PARAMETERS = COMMON_PARAMETERS | parse_entries("""
experts : str, dict, estimator, or a list of those
    The candidate models for each region. A name is "linear", "tree", "forest", "extra" or "boosting". A dict adds
    parameters, as in `{"learner": "forest", "max_depth": 8}`. Any scikit-learn estimator is accepted too. "linear"
    is a ridge or logistic regression with the penalty `alpha`, which is 1 by default.
partition : str
    How regions are defined: "input" clusters the rows by k-means, and "output" uses the leaves of a pruned tree.
gate : str
    How experts are combined. "region" uses only the expert of the row's region. "average" weights the nearest
    regions by distance. "stack" weights the region, its neighbors and its mean by weights that are fitted per region.
region_rows : int or None
    The target number of rows per region. None is 8 times the square root of the row count, but at least 256 and at
    least 20 per feature. There are at most 65,536 regions.
guidance_rows : int or None
    The size of the sample from which the regions are computed. None is 100 per region and at least 20,000, or fewer
    for a wide table.
reduction : str or None
    The dimensionality reduction before k-means: "ranking" keeps the most important features of a small forest, and
    "pca" the principal components. It requires `partition="input"`.
n_dimensions : int or None
    The number of dimensions that `reduction` keeps. None is 8. It requires a `reduction`.
collinearity : float or None
    A region drops a numeric column if the preceding columns explain more than this fraction of its variance. None
    keeps all columns.
n_folds : int or None
    The number of cross-validation folds by which each region selects the candidate with the lowest squared error or
    Brier score. None is 5. It requires several candidates.
n_neighbors : int or None
    The number of regions that the gate combines, including the row's region. None is 4. It requires the gate
    "average" or "stack".
stack_fraction : float or None
    The fraction of rows that is held out from the experts to fit the stacking weights. None is 0.1. It requires
    `gate="stack"`.
""")

GENERIC_PARAMETERS = COMMON_PARAMETERS | parse_entries("""
learner : str
    The name of a built-in learner, such as "forest", or of one that was passed to
    `daskforest.api.registry.register_learner`.
learner_params : dict or None
    The learner's parameters by name. Those that are omitted have the learner's defaults.
""")

# Attributes

REGRESSOR_ATTRIBUTES = parse_entries("""
forest_ : Model
    The fitted model. `forest_.fingerprint()` returns a hash of everything that its predictions depend on.
n_features_in_ : int
    The number of feature columns in training.
feature_names_in_ : ndarray of shape (n_features_in_,)
    The names of those columns. It is defined only if the training table had column names.
n_outputs_ : int
    The number of target columns.
""")

CLASSIFIER_ATTRIBUTES = REGRESSOR_ATTRIBUTES | parse_entries("""
classes_ : ndarray of shape (n_classes_,)
    The class labels, sorted.
n_classes_ : int
    The number of classes.
positive_class_ : class label or None
    The class that binary scores refer to. It is None unless there are two classes.
""")

EXPLANATION_ATTRIBUTES = parse_entries("""
feature_importances_ : ndarray of shape (n_features_in_,)
    The total split gain of each column, normalized to sum to 1.
expected_value_ : float or ndarray
    The mean prediction on the training rows, which is the base value of `shap_values`.
""")

TREE_ATTRIBUTES = EXPLANATION_ATTRIBUTES | parse_entries("""
tree_ : NodeArrays
    The tree as arrays indexed by node, with scikit-learn's names, such as `children_left` and `threshold`.
""")

FOREST_ATTRIBUTES = EXPLANATION_ATTRIBUTES | parse_entries("""
estimators_ : list of DecisionTreeClassifier or DecisionTreeRegressor
    Each tree as a fitted estimator.
""")

ROTATION_ATTRIBUTES = parse_entries("""
expected_value_ : float or ndarray
    The mean prediction on the training rows.
""")

OOB_CLASSIFIER_ATTRIBUTES = CLASSIFIER_ATTRIBUTES | parse_entries("""
oob_score_ : float
    The out-of-bag accuracy, or the result of the function `oob_score`. It is defined only with `oob_score`.
oob_decision_function_ : ndarray of shape (n_rows, n_classes_)
    The out-of-bag class probabilities of the training rows, with NaN for rows that are not scored. It is defined only
    with `oob_score`, and if it fits in a quarter of the memory limit.
""")

OOB_REGRESSOR_ATTRIBUTES = REGRESSOR_ATTRIBUTES | parse_entries("""
oob_score_ : float
    The out-of-bag R², or the result of the function `oob_score`. It is defined only with `oob_score`.
oob_prediction_ : ndarray of shape (n_rows,) or (n_rows, n_outputs_)
    The out-of-bag predictions of the training rows, with NaN for rows that are not scored. It is defined only with
    `oob_score`, and if it fits in a quarter of the memory limit.
""")

BOOSTING_ATTRIBUTES = EXPLANATION_ATTRIBUTES | parse_entries("""
n_iter_ : int
    The number of iterations in the model.
n_trees_per_iteration_ : int
    The number of classes if there are more than two, and otherwise 1.
do_early_stopping_ : bool
    Whether early stopping was enabled.
train_score_ : ndarray
    The negated training loss before the first iteration and after each. It is empty without early stopping.
validation_score_ : ndarray
    The same for the held-out rows. It is empty if no rows were held out.
""")

EXPERTS_ATTRIBUTES = parse_entries("""
n_regions_ : int
    The number of regions.
regions_ : dict of str to ndarray
    A table with one row per expert: its "region", its number of training "rows", its candidate's name as "expert",
    and its cross-validated loss as "cv_loss".
""")
