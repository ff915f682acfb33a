"""How time and memory grow with ten times the job, and how fast input past a limit is refused."""

import subprocess
import tempfile
import time
from pathlib import Path

import msgspec
from models import seconds_and_megabytes

from search import COMMAND, tune
from tilestep.schedules.conv.resize import resized
from tilestep.search.store import Store

HEADER = "in_channels,out_channels,height,kernel,pad\n"
LAYER = "mb1ic32ih14oc32kh3ph1"


def show(job, sizes, command):
    figures = [seconds_and_megabytes(COMMAND, *command(size)) for size in sizes]
    cells = (
        f"{size:,}: {s:.1f} s, {mb:.0f} MB" for size, (s, mb) in zip(sizes, figures, strict=True)
    )
    print(f"| {job} | {' | '.join(cells)} |", flush=True)


def growth(folder):
    def table(count):
        rows = (f"{16 + i % 20 * 4},{16 + i // 20 * 4},14,3,1\n" for i in range(count))
        (folder / "t.csv").write_text(HEADER + "".join(rows))
        return (
            "apply",
            folder / "t.csv",
            "-o",
            folder / "t.so",
            "--weights=argument",
            "--db",
            folder / "none",
        )

    show("`apply`, distinct layers", (10, 100), table)
    show(
        "`tune`, batch",
        (10, 100),
        lambda n: ("tune", f"mb{n}{LAYER[3:]}", "--trials", 5, "--db", folder / "b"),
    )

    tune(folder / "seed.db", LAYER, "--trials", 20).communicate()
    seeds, encoder = list(Store(folder / "seed.db").records()), msgspec.json.Encoder()

    def imported(count):
        with (folder / "export").open("wb") as file:
            for task in range(count // 100):
                problem = resized(seeds[0].problem, 1 + task, 1, 1, False)
                copies = (
                    msgspec.structs.replace(seeds[i % len(seeds)], problem=problem, at=i)
                    for i in range(100)
                )
                file.write(encoder.encode_lines(copies))
        return "db", "import", folder / "export", "--db", folder / f"{count}.db"

    sizes = 100_000, 1_000_000
    show("`db import`, records", sizes, imported)
    show("`db list`, records", sizes, lambda n: ("db", "list", "--db", folder / f"{n}.db"))
    show(
        "`tune`, records",
        sizes,
        lambda n: ("tune", "mb1ic48ih14oc32kh3ph1", "--trials", 5, "--db", folder / f"{n}.db"),
    )


def refusals(folder):
    with (folder / "large.onnx").open("wb") as file:
        file.truncate(5 << 30)
    (folder / "deep.mlir").write_text("module {" * 1_000_000)
    (folder / "wide.mlir").write_text("func.func private @f(tensor<99999x99999x9xf32>)")
    (folder / "long.csv").write_text(HEADER + "8,8,8,1,0\n" * 500_000)
    (folder / "heavy.csv").write_text(HEADER + "20000,20000,1,1,0\n" * 100)
    for name in ("large.onnx", "deep.mlir", "wide.mlir", "long.csv", "heavy.csv"):
        started = time.perf_counter()
        done = subprocess.run(
            [COMMAND, "tune", name, "--db", "db"],
            cwd=folder,
            capture_output=True,
            text=True,
            check=False,
        )
        print(
            f"{time.perf_counter() - started:.1f} s, exit {done.returncode}: {done.stderr.strip()}"
        )


if __name__ == "__main__":
    for part in (refusals, growth):
        with tempfile.TemporaryDirectory() as name:
            part(Path(name))
