"""The functions that upstream's `gpu-to-llvm` calls, on the emulated device."""

import ctypes
from ctypes import c_char_p, c_int32, c_void_p
from ctypes import c_size_t as word

from emulated_cuda.ptx import Kernel, Memory


class MlirRuntime:
    def __init__(self):
        self.memory, self.kernels, self.buffers, self.faults = Memory(), [None], set(), []
        self.launches = self.copies = 0
        nothing = lambda *_: 1  # noqa: E731
        bodies = {
            "ModuleLoadJIT": (self._load, c_char_p),
            "ModuleGetFunction": (int, word),
            "LaunchKernel": (self._launch, *[word] * 7, c_int32, word, word),
            "MemAlloc": (self._allocate, word),
            "MemFree": (self._free, word),
            "Memcpy": (self._copy, word, word, word),
            **dict.fromkeys(("ModuleUnload", "StreamCreate", "StreamDestroy"), (nothing,)),
            "StreamSynchronize": (nothing,),
        }
        self.functions = {
            f"mgpu{name}": ctypes.CFUNCTYPE(c_void_p, *kinds)(self._watched(body))
            for name, (body, *kinds) in bodies.items()
        }

    def _watched(self, body):
        def watched(*arguments):
            try:
                return body(*arguments)
            except Exception as fault:
                self.faults.append(fault)

        return watched

    def _load(self, text):
        self.kernels.append(Kernel(text.decode()))
        return len(self.kernels) - 1

    def _launch(self, number, *rest):
        *sizes, _, _, parameters = rest
        kernel, self.launches = self.kernels[number], self.launches + 1
        pointers = (word * kernel.parameters).from_address(parameters)
        kernel.run(
            self.memory, sizes[:3], sizes[3:], [word.from_address(p).value for p in pointers]
        )

    def _allocate(self, size):
        self.buffers.add(address := self.memory.allocate(size))
        return address

    def _free(self, address):
        self.buffers.remove(address)
        self.memory.free(address)

    def _copy(self, *arguments):
        *ends, size = arguments
        assert sum(end in self.buffers for end in ends) == 1
        self.copies += 1
        ctypes.memmove(
            *(self.memory.on_host(e, size) if e in self.buffers else e for e in ends), size
        )
