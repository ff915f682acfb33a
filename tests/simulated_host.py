"""A fixed machine in place of this one's measurements, which are slow and noisy."""

import msgspec
import pytest

from tilestep.passes.mlir.host import host_target
from tilestep.passes.simulated.correction import Correction
from tilestep.plugin.machines import host
from tilestep.schedules.cpu.machine import Machine


@pytest.fixture
def fixed_host(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    machine = Machine(host_target().isa.name, 2, 1, 32 << 10, 1 << 20, 16 << 20, 20.0, 3.0)
    host._cache_path().parent.mkdir(parents=True)
    known = host.HostCalibration(host._key(), machine, Correction.unlearned())
    host._cache_path().write_bytes(msgspec.json.encode(known))
    return machine
