"""Scaling formulas, checked at four times the largest size that they sampled."""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path

from search import COMMAND, HERE

CASES = [
    ("mb1ic96ih28oc96kh3ph1", "batch=1,2,3,4"),
    ("mb1ic96ih28oc96kh3ph1", "size=12,24,36,48"),
    ("mb1ic128ih28oc128kh1", "channels=64,128,192,256"),
    ("mb1ic64ih28oc128kh3sh2ph1", "batch=1,2,3,4", "size=14,28,42,56"),
    ("mb1ic128ih20oc128kh1", "size=10,20,30,40", "channels=64,128,192,256"),
    ("g96mb1ic96ih28oc96kh3ph1", "size=14,28,42,56"),
    ("mb1ic48ih20oc160kh3ph1", "size=10,20,30,40"),
    ("mb1ic64ih14oc64kh3ph1", "channels=32,64,96,128"),
    ("mb1ic3ih64oc32kh7sh2ph3", "batch=1,2,3", "size=32,64,96,128"),
    (HERE / "tables" / "resnet18.csv", "batch=1,2,3,4"),
]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keep", type=Path, help="a folder for each case's samples, as JSON")
    keep = parser.parse_args().keep
    print("| input | varied | formula | off by | cost | warned |")
    for number, (source, *varied) in enumerate(CASES):
        with tempfile.TemporaryDirectory() as folder:
            words = [COMMAND, "scale", source, "--check", "--json", "--db", Path(folder, "db")]
            words += [f"--vary={each}" for each in varied]
            output = subprocess.check_output(words, stderr=subprocess.DEVNULL)
        if keep:
            (keep / f"{number}.json").write_bytes(output)
        found = json.loads(output)
        (far,) = found["predictions"]
        cells = [Path(source).name, " ".join(varied), found["formula"]]
        cells += [f"{far['seconds'] / far['measured'] - 1:+.0%}", f"{found['cost']:.0%}"]
        print(f"| {' | '.join(cells)} | {'yes' if far['warning'] else ''} |", flush=True)


if __name__ == "__main__":
    main()
