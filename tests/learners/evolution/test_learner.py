"""The trees that evolution finds, and their fitness compared with a reference implementation."""

import numpy as np
import pandas as pd
import pytest
from sklearn.tree import DecisionTreeClassifier

from daskforest import EvolvedTreeClassifier, ParameterError
from daskforest.kernels.evolution import genome
from daskforest.learners.evolution import population, trainer
from daskforest.learners.evolution.shard_layout import select_oblique_features, to_dense_raw_block
from daskforest.store.blocks import find_numeric_features
from pipelines.benchmarks.patterns import PATTERNS
from tests.reference import evolution as reference
from tests.tables import create_evolved_tree, make_mixed_table

X, Y = make_mixed_table()


@pytest.mark.parametrize("name", PATTERNS)
def test_evolution_finds_the_smallest_tree_of_a_pattern(name):
    pattern = PATTERNS[name]
    model = EvolvedTreeClassifier(n_generations=200, random_state=2).fit(*pattern.table(15_000, 0))
    assert model.get_n_leaves() == pattern.fewest_leaves
    assert model.score(*pattern.table(5000, 1)) > 0.985


def test_evolution_outperforms_a_greedy_tree_of_equal_size():
    features, y = PATTERNS["chessboard"].table(3000, 0)
    features["noisy_label"] = y + np.random.default_rng(0).normal(scale=1.2, size=len(y))
    model = create_evolved_tree(tree_type="univariate", population_size=64, n_generations=300).fit(features, y)
    greedy = DecisionTreeClassifier(max_leaf_nodes=model.get_n_leaves(), random_state=0).fit(features, y)
    assert model.score(features, y) > max(greedy.score(features, y) + 0.1, 0.97)


@pytest.mark.parametrize(
    ("weights", "max_bins"),
    [
        (None, None),
        (np.random.default_rng(0).integers(4, size=300), 1000),
        pytest.param(1 + Y["multiclass"][:300], None, marks=pytest.mark.slow),
    ],
)
def test_incremental_fitness_matches_routing_all_rows(monkeypatch, weights, max_bins):
    generations = []
    rows = []
    concatenate_populations = population.Population.from_subpopulations
    build_table_shard = trainer._build_table_shard

    def record_rows(context, block):
        table = to_dense_raw_block(context, block)
        oblique_features = select_oblique_features(context.schema, context.metadata.params)
        raw_values = table.raw_values[:, find_numeric_features(context.schema).searchsorted(oblique_features)]
        rows.extend(zip(table.X_binned.tolist(), table.target, table.weights, raw_values.tolist(), strict=True))
        return build_table_shard(context, block)

    def record_generation(subpopulations):
        generations.append(concatenate_populations(subpopulations))
        return generations[-1]

    monkeypatch.setattr(trainer, "_build_table_shard", record_rows)
    monkeypatch.setattr(population.Population, "from_subpopulations", record_generation)
    settings = {"alpha": 0.002, "crossover_rate": 0.5, "max_depth": 6, "max_leaf_nodes": 20, "max_bins": max_bins}
    features = X[:300].assign(smooth=X.smooth.where(X.smooth < 2, np.inf))
    create_evolved_tree(n_generations=30, **settings).fit(features, Y["multiclass"][:300], weights)
    split_features = set()
    for packed_trees, sizes, fitness in generations:
        for tree, tree_fitness in zip(np.split(packed_trees, sizes.cumsum()[:-1]), fitness, strict=True):
            counts = reference.count_leaf_classes(tree.tolist(), rows, 5)
            assert tree_fitness == pytest.approx(reference.compute_fitness(tree, counts, 0.002, 0.2), abs=1e-12)
            assert counts[tree[:, genome.FEATURE] == genome.LEAF].any(axis=1).all()
            assert len(tree) < 40
            split_features |= set(tree[:, genome.FEATURE].tolist())
    # Oblique splits, numeric features without and with missing values, and few and many categories.
    assert split_features >= {genome.OBLIQUE, 0, 1, 3, 4}


def test_a_generation_counts_only_stale_leaves(monkeypatch):
    routed_fractions = []
    compute_counts = population.compute_leaf_class_counts

    def record_counts(packed_trees, shards, n_classes):
        counts = compute_counts(packed_trees, shards, n_classes)
        assert not counts[packed_trees[:, genome.IS_STALE] == 0].any()
        routed_fractions.append(counts.sum() / 3000 / 15)  # of 3,000 rows for each of 15 offspring
        return counts

    monkeypatch.setattr(population, "compute_leaf_class_counts", record_counts)
    create_evolved_tree(n_generations=60).fit(*PATTERNS["chessboard"].table(3000, 0))
    assert routed_fractions[0] == 16 / 15
    assert np.mean(routed_fractions[-20:]) < 0.5


def test_the_best_fitness_never_decreases_and_matches_the_model():
    model = create_evolved_tree(alpha=0.003, term_cost=0.5).fit(X, Y["multiclass"])
    tree = model.tree_
    n_terms = np.count_nonzero(model.oblique_weights_, axis=1)
    n_extra_terms = (n_terms[tree.feature[tree.feature >= X.shape[1]] - X.shape[1]] - 1).sum()
    assert n_extra_terms
    assert model.fitness_ == pytest.approx(
        model.score(X, Y["multiclass"]) - 0.003 * (tree.n_leaves + 0.5 * n_extra_terms)
    )
    assert np.diff(model.fitness_curve_).min() >= 0
    assert model.fitness_curve_[0] < model.fitness_
    assert model.n_iter_ == 20


def test_early_stopping_truncates_the_same_search():
    table = PATTERNS["cross"].table(1000, 0)
    complete = create_evolved_tree(n_generations=300).fit(*table)
    stopped = create_evolved_tree(n_generations=300, n_iter_no_change=10).fit(*table)
    assert stopped.n_iter_ < 300
    assert stopped.fitness_curve_.tolist() == complete.fitness_curve_[: stopped.n_iter_ + 1].tolist()
    assert stopped.fitness_curve_[-12] < stopped.fitness_curve_[-11] == stopped.fitness_


@pytest.mark.parametrize(("mutation_rate", "crossover_rate"), [(0, 0), (0, 1), (1, 0)])
def test_each_operator_alone_improves_on_the_initial_population(mutation_rate, crossover_rate):
    model = create_evolved_tree(mutation_rate=mutation_rate, crossover_rate=crossover_rate).fit(X, Y["multiclass"])
    assert (model.fitness_ > model.fitness_curve_[0]) == bool(mutation_rate or crossover_rate)


def test_tree_types_and_limits():
    features, y = PATTERNS["stripes"].table(2000, 0)
    assert not len(create_evolved_tree(tree_type="univariate").fit(features, y).oblique_weights_)
    oblique = create_evolved_tree(tree_type="oblique", max_terms=3).fit(features, features.x0 + y / 4 > 0.6)
    assert oblique.tree_.feature[oblique.tree_.children_left >= 0].min() >= 10
    assert set(np.count_nonzero(oblique.oblique_weights_, axis=1)) <= {2, 3}
    assert create_evolved_tree(alpha=0, max_leaf_nodes=6, random_state=1).fit(features, y).get_n_leaves() == 6
    assert create_evolved_tree(alpha=0, max_depth=2).fit(features, y).get_depth() == 2
    assert create_evolved_tree(alpha=0.5).fit(features, y).rules().startswith("always class = 0  [100.0% of rows")


def test_weights_bring_a_rare_class_into_the_sample():
    features = np.random.default_rng(0).random((60_000, 2))
    y = features.sum(axis=1) < 0.05
    assert create_evolved_tree(alpha=0.005).fit(features, y).get_n_leaves() == 1
    assert create_evolved_tree(class_weight="balanced").fit(features, y).predict(features[y]).all()
    assert create_evolved_tree().fit(features, y, 1 + 500 * y).predict(features[y]).all()


@pytest.mark.parametrize(("scale", "offset"), [(1e-9, 0), (1e12, 0), (1, 1.7e9)])
def test_units_and_outliers_do_not_prevent_oblique_splits(scale, offset):
    features, y = PATTERNS["diamond"].table(3000, 0)
    features.x0 = features.x0 * scale + offset
    features.iloc[:6] = [[1.7e308, 1e12], [-np.inf, np.inf], [np.nan, 0]] * 2
    assert create_evolved_tree(population_size=64, n_generations=100).fit(features, y).score(features, y) > 0.99


@pytest.mark.parametrize(("n_categories", "n_rows", "min_score"), [(300, 6000, 0.88), (3000, 30_000, 0.85)])
@pytest.mark.slow
def test_only_informative_high_cardinality_features_are_used(n_categories, n_rows, min_score):
    rng = np.random.default_rng(0)
    zones, noise = rng.integers(n_categories, size=(2, n_rows))
    y = (zones % 3 == 0) ^ (rng.random(n_rows) < 0.1)
    features = pd.DataFrame({"zone": zones, "noise": noise, "id": range(n_rows)}).map("level {}".format)
    model = create_evolved_tree(n_generations=100).fit(features[2000:], y[2000:])
    assert model.score(features[:2000], y[:2000]) > min_score
    assert model.feature_importances_.tolist() == [1, 0, 0]


def test_unseen_values_go_to_the_larger_child():
    features = pd.DataFrame({"size": np.arange(100.0), "kind": [*"a" * 70, *"b" * 30]})
    for column, unseen in (("size", [np.nan]), ("kind", ["c", None])):
        for y in (features["size"] < 70, features["size"] >= 70):
            for sign in (1, -1):
                table = features[[column]] if column == "kind" else features[[column]] * sign
                assert (create_evolved_tree().fit(table, y).predict(pd.DataFrame({column: unseen})) == y[0]).all()


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("tree_type", "linear"),
        ("alpha", -1),
        ("mutation_rate", 80),
        ("population_size", 1),
        ("n_generations", 1.5),
        ("max_leaf_nodes", 10**6),
        ("max_terms", 1),
        ("n_iter_no_change", 0),
    ],
)
def test_invalid_parameters_are_rejected_by_name(name, value):
    with pytest.raises(ParameterError, match=name):
        create_evolved_tree(**{name: value}).fit(X, Y["binary"])
