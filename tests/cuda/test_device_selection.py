"""Selecting the cuda device. An unsupported request raises an error, and never falls back to the CPU."""

import os
import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import daskforest
from daskforest.core.errors import ParameterError, ResourceError
from daskforest.runtime.cluster import start_local_cluster
from daskforest.runtime.gpu import GpuInfo, compute_gpu_budget
from tests.tables import create_forest, make_noisy_table

X, y = make_noisy_table(40, 3)


def test_command_without_gpu_fails_before_writing_a_model(tmp_path):
    pd.DataFrame(X, columns=list("abc")).assign(y=y).to_csv(tmp_path / "table.csv", index=False)
    arguments = ["train", "table.csv", "--target", "y", "--model", "model", "--device", "cuda"]
    environment = os.environ | {"NUMBA_ENABLE_CUDASIM": "0", "CUDA_VISIBLE_DEVICES": ""}
    process = subprocess.run(
        [sys.executable, "-m", "daskforest", *arguments], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert process.returncode == 1
    assert process.stderr.startswith("error: the cuda device has no usable GPU: ")
    assert process.stderr.count("\n") == 1
    assert not (tmp_path / "model").exists()


def test_missing_cuda_extra_is_reported(monkeypatch):
    model = create_forest("regression").fit(X, y).set_params(device="cuda")
    monkeypatch.setitem(sys.modules, "numba_cuda", None)
    with pytest.raises(ResourceError, match="cuda extra"):
        model.fit(X, y)
    with pytest.raises(ResourceError, match="cuda extra"):
        model.predict(X[:1])


def test_cpu_device_does_not_import_cuda():
    script = "import sys, daskforest as d; d.RandomForestRegressor(1).fit([[0], [1]], [0, 1]); print(*sys.modules)"
    imported_modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "numba.cuda" not in imported_modules


@pytest.mark.parametrize("device", ["gpu", "cuda:1", None, 0])
def test_unknown_device_is_rejected(device):
    with pytest.raises(ParameterError, match="device must be cpu or cuda"):
        create_forest("regression", device=device).fit(X, y)
    with pytest.raises(ParameterError, match="device must be cpu or cuda"):
        create_forest("regression").fit(X, y).set_params(device=device).predict(X[:1])


@pytest.mark.parametrize(
    ("learner", "X_train", "capability"),
    [("rotation", X, "rotations"), ("forest", scipy.sparse.csr_array(X), "sparse tables")],
)
def test_unsupported_learners_and_tables_are_rejected(learner, X_train, capability, tmp_path):
    model = create_forest("regression", learner).fit(X_train, y).set_params(device="cuda")
    store_path = tmp_path / "store"
    daskforest.ingest(X_train, y, store=store_path)
    for call in (lambda: model.predict(X_train), lambda: model.fit(X_train, y), lambda: model.fit(store_path)):
        with pytest.raises(ParameterError, match=f"does not support {capability}"):
            call()


def test_search_is_rejected():
    search = daskforest.ForestSearch(create_forest("regression", device="cuda"), {"max_depth": [1, 2]})
    with pytest.raises(ParameterError, match="does not support searches"):
        search.fit(X, y)


def test_model_trained_on_gpu_loads_and_predicts_on_cpu(tmp_path):
    model = create_forest("regression", n_estimators=1, max_depth=2, device="cuda").fit(X, y)
    expected = model.predict(X)
    model.save(tmp_path / "model")
    assert daskforest.load(tmp_path / "model").device == "cpu"
    unpickled_model = pickle.loads(pickle.dumps(model))
    np.testing.assert_array_equal(unpickled_model.set_params(device="cpu").predict(X), expected)


def test_workers_on_one_gpu_divide_its_memory():
    exclusive_gpu = GpuInfo(name="", device_id="a", free_bytes=1000)
    shared_gpu = GpuInfo(name="", device_id="b", free_bytes=1600)
    assert compute_gpu_budget([exclusive_gpu, shared_gpu]) == 850
    assert compute_gpu_budget([exclusive_gpu, shared_gpu, shared_gpu]) == 680


def test_local_workers_are_assigned_separate_gpus():
    with start_local_cluster(2, 1, ["3", "GPU-b"]) as client:
        assert sorted(client.run(os.getenv, "CUDA_VISIBLE_DEVICES").values()) == ["3", "GPU-b"]
