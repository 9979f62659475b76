"""Score exported models in other runtimes, with the code that docs/serving.md shows.

Each `score_` function takes a file's path and a dataframe. It returns the labels, or None for a regression, and the
outputs [n_rows, n_outputs].
"""

import json
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pandas as pd
import pytest
import treelite

from tests.reference.explanations import predict_outputs


def load_documented_functions():
    """Execute the code blocks of docs/serving.md that define functions, so that the tests check those examples."""
    documentation = (Path(__file__).parents[2] / "docs/serving.md").read_text("utf-8")
    namespace = {}
    for code in re.findall(r"```python\n(.*?)```", documentation, re.DOTALL):
        if "def " in code:
            exec(code, namespace)
    return SimpleNamespace(**namespace)


examples = load_documented_functions()


def score_onnx(path, frame):
    onnx.checker.check_model(path, full_check=True)
    results = examples.score_onnx(path, frame)
    labels = results[0] if len(results) == 2 else None
    return labels, results[-1].reshape(len(frame), -1)


def score_treelite(path, frame):
    attributes = treelite.Model.deserialize(path).get_header_accessor().get_field("attributes")
    classes = np.array(json.loads(attributes)["classes"])
    outputs = examples.score_treelite(path, frame).reshape(len(frame), -1)
    if len(classes) > outputs.shape[1]:  # boosted trees for two classes give only the second probability
        outputs = np.hstack([1 - outputs, outputs])
    labels = classes[outputs.argmax(axis=1)] if len(classes) else None
    return labels, outputs


def require_java():
    if not shutil.which("java"):
        pytest.skip("the PMML evaluators need Java")


def split_labels_and_outputs(results):
    if len(results.columns) == 1:
        return None, results.to_numpy(float)
    return results.iloc[:, 0].to_numpy(), results.iloc[:, 1:].to_numpy(float)


def score_jpmml(path, frame):
    require_java()
    from jpmml_evaluator import make_evaluator

    evaluator = make_evaluator(str(path), backend="py4j").verify()  # an in-process JVM would take over signal handling
    columns = {}
    for field in evaluator.getInputFields():
        convert = examples.convert_to_text if field.dataType == "string" else examples.convert_to_numbers
        columns[field.name] = convert(frame[field.name])
    results, errors = evaluator.evaluateAll(pd.DataFrame(columns), error_col=None)
    assert errors is None, errors.dropna().iloc[0]
    return split_labels_and_outputs(results[[field.name for field in evaluator.getOutputFields()]])


def score_pypmml(path, frame):
    require_java()
    from pypmml import Model

    model = Model.fromFile(str(path))
    columns = []
    for field in model.inputFields:
        if field.dataType == "string":
            columns.append(examples.convert_to_text(frame[field.name]))
        else:  # numbers are passed as text too, because PyPMML rounds those in a dataframe
            columns.append([json.dumps(number) for number in examples.convert_to_numbers(frame[field.name]).tolist()])
    request = {"columns": model.inputNames, "data": list(zip(*columns, strict=True))}
    response = json.loads(model.predict(json.dumps(request)))
    return split_labels_and_outputs(pd.DataFrame(response["data"], columns=response["columns"]))


RUNTIMES_BY_SUFFIX = {"onnx": [score_onnx], "tl": [score_treelite], "pmml": [score_jpmml, score_pypmml]}

# The PMML evaluators each start a Java process.
parametrize_formats = pytest.mark.parametrize("suffix", ["onnx", "tl", pytest.param("pmml", marks=pytest.mark.slow)])


def assert_runtimes_agree(model, path, frame, tolerance=1e-9):
    """Export `model` to `path`, and check that every runtime for that format reproduces its predictions on `frame`."""
    model.export(path)
    expected_outputs = predict_outputs(model, frame)
    for score_rows in RUNTIMES_BY_SUFFIX[path.suffix.removeprefix(".")]:
        labels, outputs = score_rows(path, frame)
        np.testing.assert_allclose(outputs, expected_outputs, rtol=1e-14, atol=tolerance, err_msg=score_rows.__name__)
        if hasattr(model, "classes_"):
            top_probabilities = np.sort(expected_outputs)[:, -2:]
            margins = np.diff(top_probabilities, prepend=0)[:, -1]  # the 0 is the runner-up of a single class
            has_no_tie = margins > tolerance
            assert labels[has_no_tie].tolist() == model.predict(frame)[has_no_tie].tolist()
