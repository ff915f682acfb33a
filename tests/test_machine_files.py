"""Machine files and `--vary`, as users type them."""

import pytest
from simulated_host import UNLEARNED, forget_calibration
from support import INPUTS, cli

from tilestep import InputError
from tilestep.passes.mlir.host import host_target
from tilestep.plugin.machines.file import machine_text, read_machine_file
from tilestep.plugin.machines.host import measured_host
from tilestep.plugin.machines.settings import read_sweep
from tilestep.schedules.cpu.machine import Machine
from tilestep.search.placement import Link

STORED = INPUTS.with_name("stored")
TWO = '[[device]]\nname = "a"\n[[device]]\nname = "b"\n[[link]]\n'


def read(text, folder):
    (folder / "m.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_machine_file(folder / "m.toml")


def test_files_of_format_1_open_whole():
    (device,) = read_machine_file(path := STORED / "machine_1.toml").devices
    machine = Machine(
        "avx512", 2, 2, 32 << 10, 1 << 20, 36608 << 10, 15.1, 2.5, 0.521, "skylake-avx512"
    )
    assert Machine(**device.settings) == machine
    assert machine_text(machine, "Intel(R) Xeon(R) Processor @ 2.00GHz") == path.read_text()
    several = read_machine_file(STORED / "devices_1.toml")
    assert [(x.name, x.memory) for x in several.devices] == [("host", 4 << 30), ("card", 32 << 20)]
    assert several.links == [Link(0, 1, 12e9, pytest.approx(1e-5))]


def test_a_file_as_people_save_it(tmp_path):
    clean = read('isa = "avx512"\nl2 = "2M"\nclock = 2.5\nbandwidth = 50', tmp_path)
    typed = '\ufeff# mine\r\n\r\nISA = "AVX-512"\r\nL2 = "2 MiB"\r\nClock = "2500 MHz"\r\n'
    assert read(typed + 'bandwidth = "50 GB/s"\r\n', tmp_path) == clean


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "describes nothing"),
        ("l2 = 2M", "a unit stands in quotes.*line 1"),
        ("cores = 2".encode("utf-16"), "UTF-8"),
        ("l4 = 1", "no key 'l4'"),
        ("l2 = 1024", "l2 must be a size with its unit"),
        ("cores = 0", "cores must be a whole number from 1"),
        ("cores = true", "cores must be"),
        ("clock = nan", "clock must be in GHz"),
        ("clock = 3e9", "clock must be in GHz"),
        ('isa = "sve"', "isa must be one of avx512"),
        ("format = 2\ncores = 1", "needs a newer tilestep"),
        ("format = 'one'\ncores = 1", "format must be a whole number"),
        ("format = '1'\ncores = 0", "cores must be"),
        ("l2 = '1M'\nL2 = '2M'", "stands twice"),
        ("[device]\ncores = 1", r"under \[\[device\]\]"),
        (
            '[[device]]\nname = "g"\nkind = "vulkan"\ncores = 2',
            "device 'g': there is no key 'cores'",
        ),
        ('[[device]]\nname = "a"\n[[device]]\nname = "A"', "two devices have the name"),
        (TWO + 'between = ["a", "c"]\nbandwidth = 1\nlatency = 0', "link 1: between must list two"),
        (TWO + 'between = ["a", "b"]\nbandwidth = 1', "link 1: it has no latency"),
        (TWO + 'between = ["a", "b"]\nbandwidth = 1\nlatency = 5', "a time with its unit"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(text, cause, tmp_path):
    with pytest.raises(InputError, match=f"m.toml: .*{cause}"):
        read(text, tmp_path)


def test_a_sweep_as_people_type_it():
    sweep = read_sweep(["ISA = AVX2, avx512", "l2=512k;2MB", "l2=2M,4M", "clock=2,3.5GHz"])
    sizes = [512 << 10, 2 << 20, 4 << 20]
    assert sweep == {"isa": ["avx2", "avx512"], "l2": sizes, "clock": [2, 3.5]}
    for text, cause in (
        ("cache=1M", "one of isa, fma"),
        ("cores", "give its values"),
        ("l3=8", "unit"),
    ):
        with pytest.raises(InputError, match=cause):
            read_sweep([text])


def test_doctor_measures_this_machine_and_calibrates(tmp_path, monkeypatch):
    forget_calibration(tmp_path, monkeypatch)
    done = cli("doctor", "--machine", tmp_path / "here.toml")
    assert done.returncode == 0, done.stderr
    (device,) = read_machine_file(tmp_path / "here.toml").devices
    host = measured_host()
    assert Machine(**device.settings) == host.machine
    assert (host.machine.isa, host.machine.l2) == (host_target().isa.name, host_target().l2)
    assert host.correction.factors != UNLEARNED.factors
