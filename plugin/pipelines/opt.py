"""`tilestep-opt`: mlir-opt's habits, with upstream's passes and ours in one pipeline."""

import io
import re
import sys
from pathlib import Path

import click

from tilestep.plugin.commands.cli import run
from tilestep.plugin.options import Options
from tilestep.plugin.unused_options import warn_ignored
from tilestep.schedules.errors import InputError, TilestepError

_SPLIT = "// -----"
_FLAGS = {
    "split-input-file": f"Treat the parts between '{_SPLIT}' lines separately.",
    "mlir-print-ir-before-all": "Print the IR before each pass, on standard error.",
    "mlir-print-ir-after-all": "Print the IR after each pass, on standard error.",
    "mlir-print-debuginfo": "Print locations.",
    "mlir-print-op-generic": "Print ops in generic form.",
    "emit-bytecode": "Write bytecode instead of text.",
    "allow-unregistered-dialect": "Accepted for mlir-opt's sake; always on.",
}


@click.command(
    context_settings={"ignore_unknown_options": True, "help_option_names": ["-h", "--help"]},
    params=[click.Option([f"--{name}"], is_flag=True, help=text) for name, text in _FLAGS.items()],
)
@click.argument("words", metavar="[INPUT] [--PASS[=OPTIONS]]...", nargs=-1, type=click.UNPROCESSED)
@click.option("-o", "--output", default="-", metavar="FILE", help="[default: standard output]")
@click.option(
    "--pass-pipeline", metavar="TEXT", help="Such as 'builtin.module(canonicalize,tilestep-apply)'."
)
def tilestep_opt(
    words: tuple[str, ...], output: str, pass_pipeline: str | None, **flags: bool
) -> None:
    """Run upstream's passes and tilestep-tune, tilestep-apply and tilestep-lower on a module."""
    from tilestep.passes.mlir.source import decode
    from tilestep.plugin import files
    from tilestep.plugin.importers import read_file
    from tilestep.plugin.pipelines.manager import parse_pipeline
    from tilestep.plugin.pipelines.passes import ApplyPass

    passes = [word[2:].partition("=") for word in words if word.startswith("--")]
    name, *others = [word for word in words if not word.startswith("--")] or ["-"]
    if others:
        raise InputError(f"{others[0]}: only one input can be given")
    if passes and pass_pipeline:
        raise InputError(f"--{passes[0][0]} cannot be combined with --pass-pipeline")
    listed = ",".join(f"{each}{{{options}}}" if options else each for each, _, options in passes)
    pipeline = pass_pipeline or f"builtin.module({listed})"
    dumps = flags["mlir_print_ir_before_all"] or flags["mlir_print_ir_after_all"]
    for flag in ("mlir_print_debuginfo", "mlir_print_op_generic"):
        if flags[flag] and flags["emit_bytecode"] and not dumps:
            warn_ignored(flag, "--emit-bytecode prints no text")
    if output != "-":
        ours = [step for step in parse_pipeline(pipeline) if isinstance(step, ApplyPass)]
        read = [file for step in ours for file in Options.of(db=step.db, prior=step.prior).files]
        files.check_output(Path(output), suffixes=(), inputs=read)

    data = read_file(Path(name))
    name = "<stdin>" if name == "-" else name
    parts, line = [data], 0
    if flags["split_input_file"]:
        parts = []
        for text in re.split(rf"(?m)^{_SPLIT}[ \t\r]*$", decode(data, name)):
            parts.append(("\n" * line + text).encode())  # so that errors give the file's own lines
            line += text.count("\n")
    result = f"{_SPLIT}\n".encode().join(_transform(part, name, pipeline, flags) for part in parts)
    if output == "-":
        sys.stdout.buffer.write(result)
    else:
        files.write_atomically(Path(output), result)


def _transform(data: bytes, name: str, pipeline: str, flags: dict[str, bool]) -> bytes:
    from mlir import ir

    from tilestep.passes.mlir.source import parse_mlir
    from tilestep.plugin.pipelines.manager import manager_of, parse_pipeline

    module = parse_mlir(data, name).module

    def text() -> str:
        debug, generic = flags["mlir_print_debuginfo"], flags["mlir_print_op_generic"]
        return str(module.get_asm(enable_debug_info=debug, print_generic_op_form=generic))

    def dump(moment: str, title: str) -> None:
        if flags[f"mlir_print_ir_{moment.lower()}_all"]:
            print(f"{_SPLIT}// IR Dump {moment} {title} //----- //\n{text()}", file=sys.stderr)

    steps = parse_pipeline(pipeline)
    # Every pass is looked up before the first one runs, which may take minutes.
    managers = [
        manager_of([step], module.context) if isinstance(step, str) else step for step in steps
    ]
    for step, manager in zip(steps, managers, strict=True):
        title = step if isinstance(step, str) else step.name
        dump("Before", title)
        try:
            manager.run(module)
        except ir.MLIRError as error:
            raise TilestepError(f"{name}: {title}: {error}") from None
        dump("After", title)
    if flags["emit_bytecode"]:
        module.write_bytecode(stream := io.BytesIO())
        return stream.getvalue()
    return text().encode()


def main() -> None:
    # Like LLVM's tools, take long options with one dash too.
    sys.argv[1:] = [
        re.sub(r"^-(?=[a-z][a-z-]|o=)", "--", word).replace("--o=", "--output=")
        for word in sys.argv[1:]
    ]
    run(tilestep_opt, "tilestep-opt")
