"""A fixed machine in place of this one's measurements, which are slow and noisy."""

import msgspec
import numpy as np
import pytest

from tilestep.passes.mlir.cache import cache_folder
from tilestep.passes.mlir.host import host_target
from tilestep.passes.simulated.correction import _DEVIATIONS, _MEANS, _SCATTER, Correction
from tilestep.plugin.machines import host
from tilestep.schedules.cpu.machine import Machine

UNLEARNED = Correction(_MEANS.tolist(), np.diag(_DEVIATIONS**2).tolist(), _SCATTER)


def forget_calibration(folder, monkeypatch):
    """Move to a new cache, which shares the compiled code of the old one."""
    cache = folder / "cache" / "tilestep"
    cache.mkdir(parents=True)
    for shelf in ("kernels", "runtime", "zig"):
        if kept := cache_folder(shelf):
            (cache / shelf).symlink_to(kept)
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache.parent))


@pytest.fixture
def fixed_host(tmp_path, monkeypatch):
    forget_calibration(tmp_path, monkeypatch)
    machine = Machine(host_target().isa.name, 2, 1, 32 << 10, 1 << 20, 16 << 20, 20.0, 3.0)
    known = host.HostCalibration(host._key(), machine, UNLEARNED)
    host._cache_path().write_bytes(msgspec.json.encode(known))
    return machine
