import gc

import pytest
from gpu_support import api, cuda_variables  # noqa: F401
from hypothesis import HealthCheck, settings
from simulated_host import fixed_host  # noqa: F401

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
gc.set_threshold(50_000)  # as the command does


def pytest_collection_finish():
    """Spare every later collection the million objects of PyTorch, TVM and the like."""
    gc.freeze()


@pytest.fixture(autouse=True)
def store(tmp_path, monkeypatch):
    """Each test has an empty store, and none touches the user's."""
    monkeypatch.setenv("TILESTEP_DB", str(tmp_path / "records.db"))
    return tmp_path / "records.db"
