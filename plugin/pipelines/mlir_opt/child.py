"""The plugin's Python half: child.py PASS REMARKS [OPTION=VALUE...], from stdin to stdout."""

import os
import signal
import sys
import warnings
from pathlib import Path

from tilestep.passes.measure.children import die_with
from tilestep.plugin.options import Options
from tilestep.schedules.errors import TilestepError

_PATIENCE, _PATIENCE_A_TRIAL = 3600, 60


def main(name: str, remarks_path: str, *options: str) -> None:
    # These take seconds, during which it must already die with mlir-opt.
    from tilestep.passes.mlir.source import parse_mlir
    from tilestep.plugin.pipelines.passes import make_pass

    with Path(remarks_path).open("w") as remarks:

        def remark(kind: str, message: object) -> None:
            print(kind + " ".join(str(message).split()), file=remarks)

        warnings.showwarning = lambda message, *_, **__: remark("W", message)
        try:
            given = dict(option.split("=", 1) for option in options)
            step, text = make_pass(name, given), sys.stdin.buffer.read()
            # Unhandled, the alarm ends even a process that hangs inside MLIR.
            signal.alarm(_time_limit(given, text.count(b'"linalg.')))
            module = parse_mlir(text, "the module").module
            step.run(module)
        except (TilestepError, OSError) as error:
            remark("E", error)
        else:
            lowered = module.get_asm(enable_debug_info=True, print_generic_op_form=True)
            sys.stdout.buffer.write(lowered.encode())


def _time_limit(given: dict[str, str], most_layers: int) -> int:
    """Far more than the search that was asked for can take."""
    budget = Options.of(time=given.get("time"), trials=given.get("trials"))
    search = budget.time or most_layers * (budget.trials or 1) * _PATIENCE_A_TRIAL
    return int(min(_PATIENCE + search, 2**31 - 1))


if __name__ == "__main__":
    die_with(int(os.environ["TILESTEP_PARENT"]))
    main(*sys.argv[1:])
