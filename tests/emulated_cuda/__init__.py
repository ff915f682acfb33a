"""A stand-in for NVIDIA's driver, so that our host and our PTX run without a GPU.

EMULATED_CUDA_VERSION sets its version, by default the oldest that tilestep supports. With a path in
EMULATED_CUDA_EXCLUSIVE, only one process at a time can hold the device.
"""

import ctypes
import os
import subprocess
from pathlib import Path

# A host finds every other function through this one.
_LIBRARY = """
int PyGILState_Ensure(void);
void PyGILState_Release(int), *PyImport_ImportModule(const char *), *PyLong_AsVoidPtr(void *);
void *PyObject_CallMethod(void *, const char *, const char *, ...);
int cuGetProcAddress_v2(const char *name, void **found, int version) {
  int state = PyGILState_Ensure();
  void *driver = PyImport_ImportModule("emulated_cuda.driver");
  *found = PyLong_AsVoidPtr(PyObject_CallMethod(driver, "address_of", "si", name, version));
  PyGILState_Release(state);
  return *found ? 0 : 500;
}
"""


def install(folder):
    """Makes it this process's cuda:0, and returns the variables that do the same for a child."""
    variables = build(folder)
    ctypes.CDLL(Path(folder, "libcuda.so.1"))
    return variables


def build(folder):
    library = Path(folder, "libcuda.so.1")
    command = ["cc", "-shared", "-fPIC", f"-Wl,-soname,{library.name}", "-xc", "-", "-o", library]
    subprocess.run(command, input=_LIBRARY, text=True, check=True)
    paths = [str(Path(__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
    return {"LD_LIBRARY_PATH": str(folder), "PYTHONPATH": os.pathsep.join(paths)}
