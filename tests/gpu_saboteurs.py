"""Builders that spoil every GPU kernel with two buffers. The worker imports this."""

import time

import msgspec

from tilestep.passes.gpu import measuring
from tilestep.passes.gpu.hosts import host_of
from tilestep.passes.gpu.hosts.base import DeviceError


def is_spoiled(schedule):
    return "buffers(2)" in str(schedule)


def _on_a_faulty_device(task, schedule, fault):
    """From then on, every call of the device has the fault."""
    kernel = measuring.build_kernel(task, schedule)
    if is_spoiled(schedule):
        host_of(task.target.api, task.target.number).record = fault
    return kernel


def lost(task, schedule):
    def fault(*_):
        raise DeviceError("Vulkan: VkErrorDeviceLost")

    return _on_a_faulty_device(task, schedule, fault)


def hanging(task, schedule):
    return _on_a_faulty_device(task, schedule, lambda *_: time.sleep(3600))


def wrong(task, schedule):
    """It leaves the last workgroup out."""
    program = measuring._in_the_child("compile_layer", task, schedule)
    launches = program.bodies[0].launches
    if is_spoiled(schedule):
        launches[0] = msgspec.structs.replace(launches[0], workgroups=launches[0].workgroups - 1)
    return measuring.load_kernel(task, schedule, program)
