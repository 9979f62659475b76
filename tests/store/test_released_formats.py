"""Stores and models that a released version wrote must open in every later version.

format-1.zip holds what `write_examples` wrote with format version 1, format-2.zip what `write_rotations` wrote with
version 2, format-3.zip what `write_boosted` wrote, format-5.zip what `write_evolved` wrote, and
format-6.zip what `write_parsed` wrote with model version 6 and store version 2.
Never regenerate them: add an archive for each new version.
"""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.sparse

from daskforest import (
    BinnedStore,
    DecisionTreeClassifier,
    DecisionTreeRegressor,
    EvolvedTreeClassifier,
    FileOptions,
    GradientBoostingClassifier,
    RandomRotationRegressor,
    ingest,
    load,
)
from daskforest.core.parsing import TextFormats
from daskforest.store.container import ContainerReader

FRAME = pd.DataFrame(
    {"size": [0.5, 1.5, np.nan, 4, 4, 4], "kind": [*"abcaaa"], "id": 2**60 + np.array([0, 0, 0, 1, 2, 2])}
)
LABELS = ["x", "y", "z", "y", "x", "z"]
PROBABILITIES = [[1, 0, 0], [0, 1, 0], [0, 0, 1], [0, 1, 0], [0.25, 0, 0.75], [0.25, 0, 0.75]]
SPARSE = scipy.sparse.eye_array(4, 9, format="csr")
VALUES = [[1.5, -2], [2.5, 0], [0, 8], [-1, 1]]
ROTATION_FRAME = FRAME.assign(id=[3, 1, 4, 1.5, 9, 2])
GRID = pd.DataFrame([(a, b, kind) for a in range(9) for b in range(9) for kind in "pq"], columns=["a", "b", "kind"])
OBLIQUE_LABELS = np.where(GRID.kind == "p", "x", np.where(GRID.a + 2 * GRID.b > 11, "y", "z"))
TEXT = pd.DataFrame(
    {
        "mass": ["1,5 kg", "2 kg", "-999", "2 kg", "2 kg", "2 kg"],
        "day": ["13/01/62", "13/01/62", "13/01/62", "02/11/06", "13/01/62", "13/01/62"],
        "town": ["Oslo", "Oslo", "OSLO", "Oslo", "Rome", "Oslo"],
        "y": ["$1", "$2", "$3", "$4", "$5", "$2"],
    }
)


def write_examples(directory):
    dense = ingest(FRAME, LABELS, sample_weight=[1, 1, 1, 1, 1, 3], store=directory / "dense-store")
    DecisionTreeClassifier(random_state=0).fit(dense).save(directory / "classifier")
    DecisionTreeRegressor(random_state=0).fit(ingest(SPARSE, VALUES, store=directory / "sparse-store")).save(
        directory / "regressor"
    )


def write_rotations(directory):
    model = RandomRotationRegressor(4, n_rotations=2, bootstrap=False, random_state=0)
    model.fit(ROTATION_FRAME, range(len(ROTATION_FRAME))).save(directory / "rotations")


def write_boosted(directory):
    model = GradientBoostingClassifier(
        max_iter=3, min_samples_leaf=1, subsample=0.9, l2_regularization=0.5, random_state=0
    )
    model.fit(FRAME, LABELS).save(directory / "boosted")


def write_evolved(directory):
    EvolvedTreeClassifier(n_generations=40, random_state=0).fit(GRID, OBLIQUE_LABELS).save(directory / "evolved")


def write_parsed(directory):
    store = ingest(TEXT, target="y", store=directory / "parsed-store", options=FileOptions(na=["-999"]))
    DecisionTreeRegressor(random_state=0).fit(store).save(directory / "parsed")


@pytest.fixture(params=["format-1.zip", "current"])
def examples(request, tmp_path):
    if request.param == "current":
        write_examples(tmp_path)
    else:
        shutil.unpack_archive(Path(__file__).with_name(request.param), tmp_path)
    return tmp_path


def test_models_give_the_released_predictions(examples):
    assert load(examples / "classifier").predict_proba(FRAME).tolist() == PROBABILITIES
    assert load(examples / "regressor").predict(SPARSE).tolist() == VALUES


def test_stores_train_the_released_models(examples):
    assert (
        DecisionTreeClassifier().fit(BinnedStore(examples / "dense-store")).predict_proba(FRAME).tolist()
        == PROBABILITIES
    )
    assert DecisionTreeRegressor().fit(BinnedStore(examples / "sparse-store")).predict(SPARSE).tolist() == VALUES


def test_rotation_model_matches_the_released_one(tmp_path):
    shutil.unpack_archive(Path(__file__).with_name("format-2.zip"), tmp_path / "released")
    write_rotations(tmp_path)
    released = load(tmp_path / "released/rotations")
    assert released.predict(ROTATION_FRAME).tolist() == list(range(len(ROTATION_FRAME)))
    assert released.forest_.fingerprint() == load(tmp_path / "rotations").forest_.fingerprint()


def test_boosting_model_matches_the_released_one(tmp_path):
    shutil.unpack_archive(Path(__file__).with_name("format-3.zip"), tmp_path / "released")
    write_boosted(tmp_path)
    released = load(tmp_path / "released/boosted")
    np.testing.assert_allclose(
        released.predict_proba(FRAME[:2]),
        [[0.4413378669, 0.2913532469, 0.2673088862], [0.2640200805, 0.4794213968, 0.2565585227]],
        atol=1e-9,
    )
    assert released.forest_.fingerprint() == load(tmp_path / "boosted").forest_.fingerprint()


def test_evolved_tree_matches_the_released_one(tmp_path):
    shutil.unpack_archive(Path(__file__).with_name("format-5.zip"), tmp_path / "released")
    write_evolved(tmp_path)
    released = load(tmp_path / "released/evolved")
    current = load(tmp_path / "evolved")
    assert released.predict(GRID).tolist() == OBLIQUE_LABELS.tolist()
    assert released.oblique_weights_.any()
    assert released.rules(exact=True) == current.rules(exact=True)
    assert released.fitness_curve_.tolist() == current.fitness_curve_.tolist()


def test_text_is_parsed_with_the_training_formats(tmp_path):
    shutil.unpack_archive(Path(__file__).with_name("format-6.zip"), tmp_path / "released")
    write_parsed(tmp_path)
    released = load(tmp_path / "released/parsed")
    refitted = DecisionTreeRegressor().fit(BinnedStore(tmp_path / "released/parsed-store"))
    for model in (released, refitted):
        assert [model.predict(TEXT[row : row + 1]).item() for row in range(6)] == [1, 2, 3, 4, 5, 2]
    assert (
        released.forest_.metadata.schema.text_formats == load(tmp_path / "parsed").forest_.metadata.schema.text_formats
    )


def test_only_a_schema_with_text_formats_needs_the_later_format_version(tmp_path):
    write_examples(tmp_path)
    write_parsed(tmp_path)
    contents = {"dense-store": "store", "classifier": "model", "parsed-store": "store", "parsed": "model"}
    versions = [
        ContainerReader(tmp_path / name, content).manifest["format_version"] for name, content in contents.items()
    ]
    assert versions == [1, 1, 2, 6]


def test_schema_without_text_formats_parses_times_as_earlier_releases_did():
    frame = pd.DataFrame({"day": pd.to_datetime(["1962-01-13", "2062-01-13"])})
    model = DecisionTreeClassifier().fit(frame, [1962, 2062])
    object.__setattr__(model.forest_.metadata.schema, "text_formats", TextFormats())
    assert model.predict(pd.DataFrame({"day": ["13/01/62"]})).tolist() == [2062]
    assert model.predict(frame.assign(day=frame.day.dt.tz_localize("UTC"))).tolist() == [1962, 2062]
