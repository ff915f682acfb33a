"""Reads the real inputs that `--inputs` gives, and makes up those for a profile."""

import os
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from tokenize import TokenError

import numpy as np

from tilestep.passes.loader.signature import Parameter
from tilestep.schedules.elements import Array, is_float
from tilestep.schedules.errors import InputError

_MALFORMED = ValueError, EOFError, RuntimeError, TokenError, zipfile.BadZipFile, zlib.error


@dataclass(frozen=True, eq=False)
class Sample:
    name: str  # its file's, or its place in the list
    arrays: Mapping[str, Array]


def read_samples(given: object) -> tuple[Sample, ...]:
    """Each is the path of a file, or a mapping from input names to arrays."""
    samples = []
    for number, each in enumerate(given if isinstance(given, list | tuple) else [given]):
        name = f"inputs[{number}]"
        if isinstance(each, str | os.PathLike):
            samples.append(Sample(os.fspath(each), read_arrays(Path(each))))
        elif isinstance(each, Mapping):
            try:  # they are copied, as the check may come long after
                samples.append(Sample(name, {str(n): np.array(x) for n, x in each.items()}))
            except (ValueError, TypeError, RuntimeError) as error:
                raise InputError(f"{name}: it holds something that is no array ({error})") from None
        else:
            raise InputError(
                f"{name} must be a dictionary of arrays by input name, or the path of an .npz "
                f"file, not {type(each).__name__}"
            )
    return tuple(samples)


def noise_for(parameter: Parameter, shape: Sequence[int]) -> Array:
    """Integers are all 1, since they may be indices."""
    if is_float(parameter.type):
        rng = np.random.default_rng(list(parameter.name.encode()))
        return rng.uniform(-1, 1, shape).astype(parameter.dtype)
    return np.ones(shape, parameter.dtype)


def read_arrays(path: Path) -> dict[str, Array]:
    """Nothing is unpickled."""
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file) as stored:
            arrays = dict(stored)
    except OSError as error:
        raise InputError(f"{path}: {(error.strerror or 'cannot be read').lower()}") from None
    except _MALFORMED as error:
        if "pickle" in str(error):
            raise InputError(f"{path}: it holds Python objects; save only arrays") from None
        raise InputError(f"{path}: this is no file that numpy.savez wrote") from None
    if not all(isinstance(array, np.ndarray) for array in arrays.values()):
        raise InputError(f"{path}: this is no file that numpy.savez wrote")
    return arrays
