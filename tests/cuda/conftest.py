"""Fixtures for the tests of the cuda device, which run on a GPU if there is one, and otherwise in Numba's simulator."""

import importlib.util
import os

import pytest

from tests.tables import make_mixed_table

SIMULATED_MIN_SIZE_CLASSES = (6, 5, 3, 0)

if importlib.util.find_spec("numba_cuda") is None:  # the test extra installs it only on Linux
    collect_ignore_glob = ["*"]


@pytest.fixture(scope="session")
def is_simulated():
    return os.environ["NUMBA_ENABLE_CUDASIM"] == "1"


@pytest.fixture(autouse=True)
def lower_launch_tier_thresholds(is_simulated, monkeypatch):
    """Spread the simulator's small nodes over all launch tiers. Otherwise none would use shared memory histograms."""
    from daskforest.learners.forest.cuda import launcher

    if is_simulated:
        tiers = [
            tier._replace(min_size_class=size_class)
            for tier, size_class in zip(launcher.LAUNCH_TIERS, SIMULATED_MIN_SIZE_CLASSES, strict=True)
        ]
        monkeypatch.setattr(launcher, "LAUNCH_TIERS", tiers)


@pytest.fixture(scope="session")
def table(is_simulated):
    """Return `(X, targets)`. The simulator takes milliseconds per node; a GPU needs nodes of every launch tier."""
    return make_mixed_table(70 if is_simulated else 250_000)
