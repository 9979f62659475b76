"""The estimator for one small classification tree that an evolutionary algorithm optimizes."""

from __future__ import annotations

import numpy as np
from sklearn.utils import Tags

from daskforest.core.dtypes import Array
from daskforest.core.paths import LocationLike
from daskforest.estimators.aliases import (
    CategoricalFeatures,
    ClassWeight,
    RandomStateLike,
)
from daskforest.estimators.base import Classifier
from daskforest.estimators.docstring_entries import (
    CLASSIFIER_ATTRIBUTES,
    TREE_ATTRIBUTES,
    TREE_PARAMETERS,
)
from daskforest.estimators.docstrings import complete_docstring
from daskforest.estimators.trees import BaseTree
from daskforest.report.rules import format_rules


@complete_docstring(TREE_PARAMETERS, CLASSIFIER_ATTRIBUTES | TREE_ATTRIBUTES)
class EvolvedTreeClassifier(BaseTree, Classifier):
    """A classification tree that is small enough to read, found by an evolutionary algorithm.

    The algorithm optimizes whole trees, so it also finds splits that are useful only in combination. It maximizes the
    fitness `accuracy - alpha * complexity` on the training rows. The complexity is the number of leaves, plus
    `term_cost` for each term of an oblique split after the first.

    Parameters
    ----------
    tree_type : str
        The splits on numeric columns: "univariate" tests one column, "oblique" tests a weighted sum of several, and
        "mixed" allows both. Oblique splits need raw values, so a store must have `keep_raw=True`, and a sparse table
        requires "univariate".
    alpha : float or None
        The fitness penalty per leaf, from 0 to 1. Lower values give larger trees. None is 0.005, or less if one class
        has more than 95% of the weight.
    term_cost : float
        The complexity of each additional term of an oblique split, relative to a leaf, from 0 to 1.
    max_terms : int
        The maximum number of terms in an oblique split, up to 64.
    max_leaf_nodes : int
        The maximum number of leaves, up to 4,096.
    population_size : int
        The number of trees in each generation, up to 65,536.
    n_generations : int
        The maximum number of generations, up to 100,000.
    n_iter_no_change : int or None
        Stop after this many generations without an increase in the best fitness. None runs all generations.
    mutation_rate : float
        The probability that an offspring is mutated.
    crossover_rate : float
        The probability that an offspring is produced by crossover.
    device : str
        Must be "cpu" for `fit`. A fitted tree without oblique splits can be set to "cuda" to predict on an NVIDIA GPU.

    Attributes
    ----------
    fitness_ : float
        The fitness of the tree.
    fitness_curve_ : ndarray of shape (n_iter_ + 1,)
        The best fitness in the initial population and in each generation.
    n_iter_ : int
        The number of generations that were run.
    oblique_weights_ : ndarray of shape (n_oblique_splits, n_features_in_)
        The weights of the oblique splits. In `tree_`, feature `n_features_in_ + i` is the weighted sum of row `i`.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from daskforest import EvolvedTreeClassifier
    >>> X, y = load_iris(return_X_y=True)
    >>> model = EvolvedTreeClassifier(n_generations=50, random_state=0).fit(X, y)
    >>> model.predict(X[[0, 50, 100]]).tolist()
    [0, 1, 2]
    >>> rules = model.rules()
    """

    _learner = "evolved"

    def __init__(
        self,
        *,
        tree_type: str = "mixed",
        alpha: float | None = None,
        term_cost: float = 0.2,
        max_terms: int = 16,
        max_leaf_nodes: int = 128,
        max_depth: int | None = None,
        population_size: int = 64,
        n_generations: int = 1000,
        n_iter_no_change: int | None = None,
        mutation_rate: float = 0.8,
        crossover_rate: float = 0.2,
        class_weight: ClassWeight = None,
        positive_class: object = None,
        verbose: int = 0,
        n_jobs: int | None = None,
        random_state: RandomStateLike = None,
        max_bins: int | None = None,
        binning: str | None = None,
        categorical_features: CategoricalFeatures = None,
        memory_limit: str | int | None = None,
        work_dir: LocationLike | None = None,
        device: str = "cpu",
    ) -> None:
        self._store_params(locals())

    @complete_docstring()
    def rules(self, exact: bool = False) -> str:
        """Format the tree as one rule for each leaf.

        Parameters
        ----------
        exact : bool
            If True, thresholds are not rounded, and every condition states whether missing values satisfy it.

        Returns
        -------
        str
            The rules, one per line, with the fraction of training rows that each covers and its accuracy on them.
        """
        self._check_is_fitted()
        return "\n".join(format_rules(self.forest_, exact))

    @property
    def fitness_curve_(self) -> Array:
        """The best fitness in the initial population and in each generation."""
        self._check_is_fitted()
        history = self.forest_.artifacts.history or {}
        return np.array(history["fitness"]["best"])

    @property
    def fitness_(self) -> float:
        """The fitness of the tree."""
        return float(self.fitness_curve_[-1])

    @property
    def n_iter_(self) -> int:
        """The number of generations that were run."""
        return len(self.fitness_curve_) - 1

    @property
    def oblique_weights_(self) -> Array:
        """The weights of the oblique splits, with one row per split and one column per feature."""
        self._check_is_fitted()
        oblique_splits = self.forest_.metadata.oblique_splits
        if oblique_splits is None:
            return np.zeros((0, self.n_features_in_))
        weights = np.zeros((len(oblique_splits), self.n_features_in_))
        split_index_by_term = np.arange(len(oblique_splits)).repeat(np.diff(oblique_splits.term_offsets))
        weights[split_index_by_term, oblique_splits.columns] = oblique_splits.weights
        return weights

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = self.tree_type == "univariate"
        return tags
