"""Compare rotation ensembles with the plain forest in score, and in speed with an ensemble of scikit-learn trees.

python pipelines/benchmarks/rotations.py classes/*.parquet --trees 100
python pipelines/benchmarks/rotations.py quantities/*.parquet --regression

A table has its label in the column `target`, and is split 80/20.
"""

import argparse
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
from commands import time_call
from scipy.stats import special_ortho_group
from sklearn.metrics import accuracy_score, r2_score
from sklearn.tree import BaseDecisionTree, DecisionTreeClassifier, DecisionTreeRegressor
from tables import encode_categories, load_train_test_split
from threadpoolctl import threadpool_limits

import daskforest


class ScikitLearnRotations:
    """A baseline that rotates the raw values of the same columns as daskforest, and fits one tree per thread."""

    def __init__(self, n_trees: int, is_regression: bool) -> None:
        self.n_trees = n_trees
        self.is_regression = is_regression

    def _transform_features(self, frame: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
        """Return the standardized columns to rotate, and the other columns with missing-value indicators."""
        standardized = ((frame[self.rotated_columns] - self.means) / self.standard_deviations).fillna(0)
        other_columns = encode_categories(frame.drop(columns=self.rotated_columns))
        unrotated = np.hstack([other_columns, frame[self.columns_with_missing].isna()])
        return standardized.to_numpy(np.float32), unrotated.astype(np.float32)

    def fit(self, frame: pd.DataFrame, y: np.ndarray) -> "ScikitLearnRotations":
        """Fit each tree on a separate random rotation and Poisson bootstrap sample."""
        self.rotated_columns = [name for name in frame.select_dtypes("number") if frame[name].nunique() > 2]
        self.columns_with_missing = [name for name in self.rotated_columns if frame[name].isna().any()]
        self.means = frame[self.rotated_columns].mean()
        self.standard_deviations = frame[self.rotated_columns].std()
        standardized, unrotated = self._transform_features(frame)

        def fit_tree(seed: int) -> tuple[np.ndarray, BaseDecisionTree]:
            rng = np.random.default_rng(seed)
            rotation = special_ortho_group.rvs(len(self.rotated_columns), random_state=rng).astype(np.float32)
            tree = DecisionTreeRegressor() if self.is_regression else DecisionTreeClassifier(max_features="sqrt")
            X = np.hstack([standardized @ rotation, unrotated])
            return rotation, tree.set_params(random_state=seed).fit(X, y, rng.poisson(size=len(y)))

        with threadpool_limits(1), ThreadPoolExecutor(joblib.cpu_count()) as pool:
            self.rotations, self.trees = zip(*pool.map(fit_tree, range(self.n_trees)), strict=True)
        return self

    def score(self, frame: pd.DataFrame, y: np.ndarray) -> float:
        """Return R² or accuracy."""
        standardized, unrotated = self._transform_features(frame)
        prediction_sum = 0
        for rotation, tree in zip(self.rotations, self.trees, strict=True):
            X = np.hstack([standardized @ rotation, unrotated])
            prediction_sum += tree.predict(X) if self.is_regression else tree.predict_proba(X)
        if self.is_regression:
            return r2_score(y, prediction_sum / self.n_trees)
        return accuracy_score(y, self.trees[0].classes_[prediction_sum.argmax(axis=1)])


def compare_models(path: str, n_trees: int, is_regression: bool, max_rows: int | None) -> None:
    """Print the score and fit time of the three ensembles, and daskforest's speedup over the baseline."""
    X_train, y_train, X_test, y_test = load_train_test_split(path, max_rows)
    suffix = "Regressor" if is_regression else "Classifier"
    forest_class = getattr(daskforest, f"RandomForest{suffix}")
    rotation_class = getattr(daskforest, f"RandomRotation{suffix}")
    rotation_class(2).fit(X_train, y_train)  # compiles the kernels
    line = f"{Path(path).stem:20}"
    durations = []
    for model in (
        forest_class(n_trees, random_state=0),
        rotation_class(n_trees, random_state=0),
        ScikitLearnRotations(n_trees, is_regression),
    ):
        seconds, _ = time_call(model.fit, X_train, y_train)
        durations.append(seconds)
        line += f"  {model.score(X_test, y_test):.4f} in {seconds:6.2f} s"
    _, rotation_seconds, baseline_seconds = durations
    print(f"{line}  {baseline_seconds / rotation_seconds:5.1f}x", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tables", nargs="+")
    parser.add_argument("--regression", action="store_true")
    parser.add_argument("--trees", type=int, default=100)
    parser.add_argument("--rows", type=int, help="the maximum number of rows per table")
    arguments = parser.parse_args()
    print(f"{'table':20}  {'plain forest':18}  {'rotations':18}  {'of scikit-learn':18}  speedup")
    for table in arguments.tables:
        compare_models(table, arguments.trees, arguments.regression, arguments.rows)
