"""Which GPU to build for, and what is believed about it before anything is measured."""

from contextlib import closing
from functools import cache

from tilestep.passes.gpu.discovery import discovered
from tilestep.plugin.options import Options
from tilestep.schedules.errors import InputError
from tilestep.schedules.gpu import features
from tilestep.schedules.gpu.target import CUDA_CHIPS, PORTABLE, Gpu
from tilestep.search.prior.prior import FORMAT_VERSION, Covariance, Prior, Trained
from tilestep.search.store import Store


def gpu_for(options: Options) -> Gpu:
    """The device that is here; or else a recorded one, or a typical one, that fits the target."""
    api, name = options.api, (options.target or "native").lower()
    assert api is not None
    here = _candidates(options)
    if exact := Gpu.from_key(options.target or ""):
        if exact.api != api:
            raise InputError(f"the target is a {exact.api} device, and not one of {api}")
        return next((gpu for gpu in here if gpu == exact), exact)
    with closing(Store(options.store_path, create=False)) as store:
        recorded = [each for each in store.targets() if isinstance(each, Gpu) and each.api == api]
    for gpu in (*here, *recorded):
        if name in ("native", gpu.cpu, gpu.model.lower()):
            return gpu
    if name == "native":
        return PORTABLE[api]
    if api == "cuda" and name in CUDA_CHIPS:
        return CUDA_CHIPS[name]
    chips = f", or choose from {', '.join(CUDA_CHIPS)}" * (api == "cuda")
    raise InputError(
        f"there is no {api} target {options.target!r}; name one as `tilestep db list` does{chips}"
    )


def gpu_to_measure(options: Options) -> Gpu:
    """Raises InputError, with the remedy, unless the device is here."""
    assert options.api is not None
    if isinstance(reason := discovered(options.api), str):
        raise InputError(f"{options.api} cannot be measured here: {reason}")
    if (gpu := gpu_for(options)).number is None:
        raise InputError(f"{options.target} is not in this machine, so it cannot be measured")
    return gpu


def has_device_for(gpu: Gpu) -> bool:
    found = discovered(gpu.api)
    return not isinstance(found, str) and any(
        each.runs_code_of(gpu) for each in found[gpu.number or 0 :][:1]
    )


@cache
def gpu_prior() -> Prior:
    """It has no trees, so it ranks by the one-shot model."""
    kernel = Covariance(features.SPREAD, features.NOISE, features.WEIGHTS)
    return Prior(Trained(FORMAT_VERSION, {}, [], kernel, []))


def _candidates(options: Options) -> list[Gpu]:
    api, _, number = options.device.partition(":")
    found = [] if isinstance(listed := discovered(api), str) else listed
    if number and found and int(number) >= len(found):
        raise InputError(f"there is no device {options.device}; `tilestep devices` lists them")
    return found[int(number) :][:1] if number else found
