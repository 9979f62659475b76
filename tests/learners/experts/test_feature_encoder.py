"""Categorical features in the design matrix of linear experts."""

import numpy as np
import pandas as pd

from daskforest import LocalExpertsRegressor


def test_every_category_of_a_one_byte_feature_gets_a_column():
    rng = np.random.default_rng(0)
    categories = rng.integers(200, size=8000)
    X = pd.DataFrame({"shop": [f"shop {category}" for category in categories]})
    y = rng.normal(size=200)[categories]
    model = LocalExpertsRegressor(random_state=0).fit(X[:6000], y[:6000])
    assert model.score(X[6000:], y[6000:]) > 0.9
