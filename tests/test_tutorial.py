"""The code of docs/tutorial.md runs, and prints the IR and the text that the page shows."""

import io
import re
import shutil
from contextlib import redirect_stdout

import pytest
from support import ROOT

import tilestep
from tilestep.schedules.cpu.target import KNOWN_CPUS
from tilestep.schedules.transaction import Savepoint

PAGE = (ROOT / "docs" / "tutorial.md").read_text(encoding="utf-8")
# A block of `mlir` or `text` is output of the `python` before it. One with no language has times.
BLOCKS = re.findall(r"^```(\w*)\n(.*?)^```$", PAGE, re.DOTALL | re.MULTILINE)


def shows(excerpt, printed):
    """`...` stands for any lines if it is alone, and else for any text within its line."""
    pattern = "".join(
        r"(?:.*\n)*?" if line == "..." else ".*".join(map(re.escape, line.split("..."))) + r"\n"
        for line in map(str.strip, excerpt.splitlines())
    )
    lines = "".join(f"{line.strip()}\n" for line in printed.splitlines())
    return re.search(f"^{pattern}", lines, re.MULTILINE) is not None


def follow(blocks):
    """Runs them in one session, and returns its variables."""
    variables, printed = {}, ""
    try:
        for language, text in blocks:
            if language == "python":
                with redirect_stdout(io.StringIO()) as output:
                    exec(text, variables)
                printed = output.getvalue()
            elif language:
                assert shows(text, printed), f"the page shows\n{text}\nbut it printed\n{printed}"
    finally:
        if "lowering" in variables:
            variables["lowering"].close()
    return variables


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """The tutorial writes files where it runs."""
    (tmp_path / "examples").mkdir()
    shutil.copy(ROOT / "examples" / "conv.mlir", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_the_tutorial_does_what_it_shows(folder):
    assert [language for language, _ in BLOCKS].count("mlir") == 3
    variables = follow(BLOCKS)
    for run in ("estimate", "baseline", "alone"):
        assert isinstance(variables[run], tilestep.Timed), variables[run]
    assert str(variables["lowering"].schedule).startswith("direct tile(k,16)")
    assert "vector.fma" in (folder / "conv_lowered.mlir").read_text()
    assert (folder / "conv.h").exists()


def test_the_example_script_is_searched(folder):
    script = ROOT / "examples" / "choices.mlir"
    tilestep.tune("examples/conv.mlir", script=script, trials=4).save("tuned.transform.mlir")
    winners = """%k = transform.tune.knob<"filters"> = ... from options = [4, 16] -> !size
        ...
        transform.tune.alternatives<"order"> selected_region = ... {"""
    assert shows(winners, (folder / "tuned.transform.mlir").read_text())


@pytest.mark.parametrize("cpu", ["avx2", "avx512", "neon"])
def test_the_ir_is_the_same_on_other_cpus(cpu, monkeypatch):
    """This machine may not run their code, so the runs are faked and nothing is compiled."""
    monkeypatch.setattr("tilestep.plugin.targets.host_target", lambda: KNOWN_CPUS[cpu])
    for method in ("probe", "measure"):
        monkeypatch.setattr(Savepoint, method, lambda *_: tilestep.Timed(1.0, 0.0))
    end = next(i for i, (_, text) in enumerate(BLOCKS) if ".compile()" in text)
    assert follow(BLOCKS[:end])["lowering"].task.target == KNOWN_CPUS[cpu]


def test_an_excerpt_must_match_line_by_line():
    printed = "a {\n  b = 1\n  c\n}\n"
    assert shows("a {\n...\n}", printed)
    assert shows("b = ...\nc", printed)
    for wrong in ("a {\nc", "b = 2", "b", "c\n...\na {", "a ... c"):
        assert not shows(wrong, printed)
