"""The example in docs/explaining.md that passes SHAP values to the shap package."""

import re
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pytest

from tests.tables import TARGETS, create_booster, create_forest, make_mixed_table

pytestmark = pytest.mark.slow  # importing shap takes several seconds

DOCUMENTATION = (Path(__file__).parents[2] / "docs/explaining.md").read_text("utf-8")
[EXAMPLE_CODE] = re.findall(r"```python\n(.*?)```", DOCUMENTATION, re.DOTALL)


def predict_explained_outputs(model, X):
    """Return what SHAP values sum to: the scores of boosting, and otherwise probabilities or target values."""
    if hasattr(model, "decision_function"):
        return model.decision_function(X)
    if hasattr(model, "predict_proba"):
        return model.predict_proba(X)
    return model.predict(X)


@pytest.mark.parametrize("create_model", [create_forest, create_booster])
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("n_rows", [2, 5, 14, 30])  # shap confuses axes of equal length
def test_documented_waterfall_plot(create_model, target, n_rows):
    X, targets = make_mixed_table(300)
    model = create_model(target).fit(X, targets[target])
    X_test = X.iloc[100 : 100 + n_rows, ::-1].assign(unused=1)
    namespace = {"model": model, "X": X_test}

    plt.switch_backend("agg")
    plt.figure()
    exec(EXAMPLE_CODE.replace("[0])", "[0], show=False)"), namespace)
    labels = [label.get_text() for label in plt.gcf().axes[0].get_yticklabels()]
    plt.close("all")
    assert f"{X_test.city.iloc[0]} = city" in labels or f"{X_test['count'].iloc[0]} = count" in labels

    expected = predict_explained_outputs(model, X_test).reshape(n_rows, -1)[-1, -1]
    last_row = namespace["explanation"][n_rows - 1]
    np.testing.assert_allclose(last_row.base_values + last_row.values.sum(), expected, atol=1e-9)
