"""A sparse matrix or a LIBSVM file gives the same model as the dense matrix."""

import gzip
import json

import numpy as np
import pytest
import scipy.sparse
from sklearn.datasets import dump_svmlight_file

from daskforest import DataError, FileOptions, RandomForestClassifier, ingest, load
from tests.learners.forest.test_determinism import grow_out_of_core
from tests.tables import TARGETS, assert_same_trees, create_forest


def generate_count_table(n_rows=900, n_columns=300):
    """Return term counts with a column of no zeros, a signed continuous column and all-zero columns, and targets."""
    rng = np.random.default_rng(0)
    dense = rng.poisson(3 / np.arange(1, n_columns + 1), (n_rows, n_columns)).astype(float)
    dense[:, 1] = 1 + rng.random(n_rows)
    dense[:, 2] = rng.normal(size=n_rows) * (rng.random(n_rows) < 0.5)
    dense[:, 7::9] = 0
    dense[:, 3] = 1
    dense[::50, 40:60] *= -1
    dense[5] = np.where(np.isin(np.arange(n_columns), (1, 3)), 1, 0)
    signal = dense[:, 2] + dense[:, 4:40] @ rng.normal(size=36) + rng.normal(scale=0.3, size=n_rows)
    return dense, {"binary": signal > 0, "multiclass": np.digitize(signal, [-2, -1, 0, 1, 2]), "regression": signal}


DENSE, Y = generate_count_table()
DENSE_WITH_MISSING = np.where(np.random.default_rng(1).random(DENSE.shape) < 0.003, np.nan, DENSE)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"max_features": 2, "min_samples_leaf": 3},
        {"max_features": 0.5, "max_bins": 4},
        {"max_bins": 1000},
        {"learner": "extra"},
        {"binning": "random"},
    ],
    ids=str,
)
def test_sparse_and_dense_give_the_same_model(target, options):
    dense, sparse = (
        create_forest(target, n_estimators=2, **options).fit(X, Y[target])
        for X in (DENSE_WITH_MISSING, scipy.sparse.csr_array(DENSE_WITH_MISSING))
    )
    assert_same_trees(dense, sparse)
    np.testing.assert_array_equal(
        sparse.predict(DENSE_WITH_MISSING), dense.predict(scipy.sparse.csc_matrix(DENSE_WITH_MISSING))
    )


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("local_rows", [10**9, 200, 20])
@pytest.mark.parametrize("scheduler", ["threads", "cluster"])
def test_out_of_core_gives_the_same_model(target, local_rows, scheduler, tmp_path, request):
    X = scipy.sparse.csr_array(DENSE_WITH_MISSING)
    weights = np.random.default_rng(0).random(len(DENSE_WITH_MISSING))
    model = create_forest(target, n_estimators=2, max_features="sqrt", max_depth=8, bootstrap=scheduler == "threads")
    model.fit(X, Y[target], weights)
    client = request.getfixturevalue("client") if scheduler == "cluster" else None
    result = grow_out_of_core(tmp_path, model, Y[target], local_rows, 250, client=client, features=X, weights=weights)
    assert_same_trees(model, result[0])


def test_duplicate_entries_and_explicit_zeros_follow_scipy():
    non_canonical = scipy.sparse.csr_array(([1.0, 2, 0, 5, -5, 4], [2, 2, 0, 1, 1, 0], [0, 3, 5, 6]), (3, 3))
    assert_same_trees(
        *(create_forest("binary", bootstrap=False).fit(X, [0, 1, 2]) for X in (non_canonical, non_canonical.toarray()))
    )
    assert non_canonical.nnz == 6


def test_memory_scales_with_entries_and_not_with_columns(tmp_path):
    rng = np.random.default_rng(0)
    columns = np.column_stack([rng.integers(20_000_000, size=(2000, 5)), 19_999_990 + np.arange(2000) % 2])
    X = scipy.sparse.csr_array((np.ones(columns.size), columns.ravel(), np.arange(2001) * 6), (2000, 20_000_000))
    model = RandomForestClassifier(10, max_depth=5, random_state=0, memory_limit="200MB").fit(X, np.arange(2000) % 2)
    model.save(tmp_path)
    assert load(tmp_path).score(X, np.arange(2000) % 2) == 1
    assert (model.n_features_in_, model.feature_importances_.argmax() // 2) == (20_000_000, 19_999_990 // 2)


@pytest.mark.parametrize("zero_based", [True, False])
def test_libsvm_files_give_the_same_model_as_the_matrix(zero_based, run, tmp_path):
    X = DENSE.round(3)
    y = Y["multiclass"]
    X[0, -1] = 1
    for index, rows in enumerate((slice(0, 5), slice(5, 6), slice(6, None))):
        with gzip.open(tmp_path / f"{index}.txt.gz", "wb") as file:
            dump_svmlight_file(X[rows], y[rows], file, zero_based=zero_based, comment="a comment")
    assert run("train", "*.gz", "--model", "m", "--trees", 3)[0] == 0
    model = create_forest("multiclass").fit(X, y)
    assert_same_trees(model, load("m"))
    assert json.loads(run("evaluate", "m", "*.gz", "--json")[1])["accuracy"] == model.score(X, y)
    np.testing.assert_array_equal(load("m").predict("1.txt.gz"), model.predict(X[5:6]))


def test_ambiguous_or_malformed_libsvm_is_rejected(tmp_path):
    path = tmp_path / "t.svm"
    path.write_text("1 2:1\n0 3:1\n")
    with pytest.raises(DataError, match="--first-index"):
        create_forest("binary").fit(DENSE, Y["binary"]).predict(path)
    store = ingest(path, store=tmp_path / "s", options=FileOptions(first_index=0))
    assert store.schema.feature_columns.tolist() == [2, 3]
    model = create_forest("binary").fit(path)
    path.write_text("1 0:1 1:1\n")
    with pytest.raises(DataError, match="uses the index 0"):
        model.predict(path)
    path.write_text("1 2:1\nspam 3:1\n")
    with pytest.raises(DataError, match=r"t\.svm as LIBSVM.*spam"):
        ingest(path, store=tmp_path / "s")
