"""The docstrings of the Python API are complete, agree with the signatures, and have examples that run."""

import doctest
import inspect
import re

import pytest
from sklearn.datasets import load_iris

import daskforest
from daskforest.estimators.docstrings import complete_docstring, parse_entries

ESTIMATOR_NAMES = [name for name in daskforest.__all__ if name.endswith(("Classifier", "Regressor", "Search"))]
FUNCTION_NAMES = ["ingest", "load"]


def get_section(docstring, title):
    """Return the text of one numpydoc section, or "" if there is none."""
    match = re.search(rf"^{title}\n-+\n(.*?)(?=^\w+\n-+\n|\Z)", docstring, re.MULTILINE | re.DOTALL)
    return match[1] if match else ""


def assert_parameters_match_signature(target):
    section = get_section(inspect.getdoc(target), "Parameters")
    documented = re.findall(r"^(\w+) : .+?(?:, default=(.+))?\n {4}\S", section, re.MULTILINE)
    expected = [
        (name, "" if parameter.default is parameter.empty else repr(parameter.default))
        for name, parameter in inspect.signature(target).parameters.items()
        if name != "self"
    ]
    assert documented == expected, target


def list_public_methods(estimator_class):
    """Return the methods that daskforest defines, as opposed to those that scikit-learn provides."""
    return [
        method
        for name, method in inspect.getmembers(estimator_class, inspect.isfunction)
        if not name.startswith("_") and method.__module__.startswith("daskforest")
    ]


@pytest.mark.parametrize("name", ESTIMATOR_NAMES + FUNCTION_NAMES)
def test_documented_parameters_and_defaults_equal_the_signature(name):
    assert_parameters_match_signature(getattr(daskforest, name))


@pytest.mark.parametrize("name", ESTIMATOR_NAMES + FUNCTION_NAMES)
def test_every_required_section_is_present(name):
    docstring = inspect.getdoc(getattr(daskforest, name))
    assert get_section(docstring, "Returns" if name in FUNCTION_NAMES else "Attributes")
    assert name in get_section(docstring, "Examples")


@pytest.mark.parametrize("name", ESTIMATOR_NAMES)
def test_every_public_method_documents_its_parameters_and_result(name):
    methods = list_public_methods(getattr(daskforest, name))
    assert {"fit", "predict", "score", "save"} <= {method.__name__ for method in methods}
    for method in methods:
        assert_parameters_match_signature(method)
        assert get_section(inspect.getdoc(method), "Returns"), method


@pytest.mark.slow
@pytest.mark.parametrize("name", ESTIMATOR_NAMES + FUNCTION_NAMES)
def test_examples_give_the_documented_output(name):
    examples = doctest.DocTestParser().get_doctest(getattr(daskforest, name).__doc__, {}, name, None, 0)
    result = doctest.DocTestRunner().run(examples)
    assert result.attempted > 0
    assert result.failed == 0


def create_small_estimator(name):
    estimator_class = getattr(daskforest, name)
    if name == "ForestSearch":
        return estimator_class(daskforest.RandomForestClassifier(3), {"max_depth": [1, 2]})
    if name.startswith("Learner"):
        return estimator_class("tree")
    estimator = estimator_class()
    values = {"n_estimators": 20, "max_iter": 2, "n_generations": 2, "bootstrap": True, "oob_score": True}
    return estimator.set_params(**{key: values[key] for key in values.keys() & estimator.get_params().keys()})


@pytest.mark.slow
@pytest.mark.parametrize("name", ESTIMATOR_NAMES)
def test_documented_attributes_equal_the_fitted_attributes(name):
    estimator = create_small_estimator(name).fit(*load_iris(return_X_y=True, as_frame=True))
    documented_names = set(parse_entries(get_section(inspect.getdoc(type(estimator)), "Attributes")))
    actual_names = {
        attribute
        for attribute in dir(estimator)
        if attribute.endswith("_") and not attribute.startswith("_") and hasattr(estimator, attribute)
    }
    if name.startswith("Learner"):  # these depend on the learner's capabilities
        actual_names -= {"feature_importances_", "expected_value_"}
    assert documented_names == actual_names


def test_an_entry_in_the_docstring_overrides_a_shared_entry():
    @complete_docstring(parse_entries("first : int\n    Shared.\nsecond : int\n    Shared.\n"))
    def function(first, second="a"):
        """Summary.

        Parameters
        ----------
        second : str
            Specific.
        """

    expected = (
        "Summary.\n\nParameters\n----------\nfirst : int\n    Shared.\nsecond : str, default='a'\n    Specific.\n"
    )
    assert function.__doc__ == expected


def test_an_undocumented_parameter_raises():
    def function(undocumented):
        """Summary."""

    with pytest.raises(KeyError, match="undocumented"):
        complete_docstring()(function)
