import gc
import os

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


def pytest_collection_finish():
    """Spare every later collection the million objects of PyTorch, TVM and the like."""
    gc.freeze()


@pytest.fixture(autouse=True)
def store(tmp_path, monkeypatch):
    """Each test has an empty store, and none touches the user's."""
    monkeypatch.setenv("TILESTEP_DB", str(tmp_path / "records.db"))
    return tmp_path / "records.db"


@pytest.fixture(autouse=True)
def children_of_tvm_tests_lack_torch(request, tmp_path_factory, monkeypatch):
    """As in a plain installation. Where PyTorch is there, TVM spends seconds on importing it."""
    if request.path.name.startswith(("test_tvm", "test_backends", "test_compare")):
        folder = tmp_path_factory.mktemp("without_torch")
        (folder / "torch.py").write_text("raise ModuleNotFoundError('hidden', name='torch')")
        monkeypatch.syspath_prepend(folder)  # a worker takes this process's path
        monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
