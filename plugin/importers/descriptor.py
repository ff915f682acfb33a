"""benchdnn's convolution descriptors, such as `mb1ic64ih56oc64kh3ph1`."""

import re
from dataclasses import replace

from tilestep.plugin.importers.layers import StatedLayer, window_of
from tilestep.schedules.conv.problem import Window
from tilestep.schedules.errors import InputError

_FIELD = re.compile(r"_?(g|mb|ic|oc|[ioksdp][dhw])([0-9]{1,9})|_?n(.*)", re.IGNORECASE | re.DOTALL)
# benchdnn's lists of shapes have it at the end of the name, inside the quotes.
_COUNT = re.compile(r'\*([0-9]{1,9})(?="?$)')


def parse_descriptor(text: str) -> StatedLayer:
    """As in benchdnn: `mb` is 2 unless given, dilation counts from 0, and `w` follows `h`."""
    fields: dict[str, int] = {}
    name, position = "main", 0
    repeated, rest = _COUNT.search(text), _COUNT.sub("", text)
    try:
        while position < len(rest):
            if not (found := _FIELD.match(rest, position)):
                raise ValueError(f"cannot read {rest[position:]!r}")
            if found[1] is None:
                name = found[3].strip('"') or name
            elif found[1].lower() in fields:
                raise ValueError(f"{found[1]} is given twice")
            else:
                fields[found[1].lower()] = int(found[2])
            position = found.end()
        if missing := [key for key in ("ic", "oc") if key not in fields]:
            raise ValueError(f"it gives no {' and no '.join(missing)}")
        along = {a: {key[0]: n for key, n in fields.items() if key[1:] == a} for a in "dhw"}
        axes = "dhw"[next((i for i, axis in enumerate("dhw") if along[axis]), 1) :]
        windows: list[Window] = []
        for axis in axes:
            windows.append(
                _window(axis, along[axis]) if along[axis] or not windows else windows[-1]
            )
        sizes = fields.get("mb", 2), fields.get("g", 1), fields["ic"], fields["oc"]
        return StatedLayer(name, *sizes, tuple(windows), int(repeated[1]) if repeated else 1)
    except ValueError as error:
        raise InputError(f"{text}: no such file, and as a benchdnn descriptor {error}") from None


def _window(axis: str, given: dict[str, int]) -> Window:
    if missing := [key + axis for key in "ik" if key not in given]:
        raise ValueError(f"it gives no {' and no '.join(missing)}")
    window = window_of(
        given["i"], given["k"], given.get("s", 1), given.get("p", 0), given.get("d", 0) + 1
    )
    if "o" not in given:
        return window
    window = replace(window, out=given["o"])
    return window if "p" in given else replace(window, pad=max(0, window.reach - window.size) // 2)
