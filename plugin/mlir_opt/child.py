"""The plugin's Python half: child.py PASS REMARKS [OPTION=VALUE...], from stdin to stdout."""

import sys
import warnings
from pathlib import Path

from tilestep.passes.mlir.source import parse_mlir
from tilestep.plugin.pipeline import make_pass
from tilestep.schedules.errors import TilestepError


def main(name: str, remarks_path: str, *options: str) -> None:
    with Path(remarks_path).open("w") as remarks:

        def remark(kind: str, message: object) -> None:
            print(kind + " ".join(str(message).split()), file=remarks)

        warnings.showwarning = lambda message, *_, **__: remark("W", message)
        try:
            step = make_pass(name, dict(option.split("=", 1) for option in options))
            module = parse_mlir(sys.stdin.buffer.read(), "the module").module
            step.run(module)
        except (TilestepError, OSError) as error:
            remark("E", error)
        else:
            sys.stdout.buffer.write(
                module.get_asm(enable_debug_info=True, print_generic_op_form=True).encode()
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
