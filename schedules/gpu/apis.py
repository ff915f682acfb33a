"""The names that `--device` takes. They are apart from the targets so that `--help` stays quick."""

import re

from tilestep.schedules.errors import InputError

APIS = "cuda", "opencl", "vulkan"


def parse_device(text: object) -> tuple[str, int | None]:
    """`cpu`, or an API; and the number after a colon, if there is one."""
    found = re.fullmatch(
        rf"(cpu)|({'|'.join(APIS)})(?: *: *([0-9]{{1,4}}))?", str(text).strip().lower()
    )
    if found is None:
        raise InputError(
            f"device must be cpu or one of {', '.join(APIS)}, perhaps with a number as in "
            f"vulkan:1, not {text!r}"
        )
    return found[1] or found[2], None if found[3] is None else int(found[3])
