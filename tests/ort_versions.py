"""Serves a written model from other versions of ONNX Runtime, each alone in an environment, and
from C. It also compares passes/ort/abi.h with the headers of conda-forge's build.

Usage: python tests/ort_versions.py [VERSION ...]. It needs pip's index and micromamba.
"""

import re
import subprocess
import sys
import tempfile
import warnings
from importlib.resources import files
from pathlib import Path

import numpy as np
import onnx
from onnx_support import random_feeds, session_of
from support import run_c
from test_onnx_runtime import DIVIDED, model_of

import tilestep

OLDEST = "1.20.1"
SHAPE = 2, 4, 40, 56
SERVE = """
import numpy as np, onnxruntime as ort
(options := ort.SessionOptions()).register_custom_ops_library("./fast.so")
options.intra_op_num_threads = 2
y, _ = ort.InferenceSession("fast.onnx", options).run(None, {"x": np.load("x.npy")})
y.tofile("y.bin")
print(ort.__version__, end=": ")
"""
FROM_C = """
#include <onnxruntime_c_api.h>
#define OK(call) CHECK(!api->call)
%s
int main(void) {
  const OrtApi *api = OrtGetApiBase()->GetApi(ORT_API_VERSION);
  OrtEnv *env; OrtSessionOptions *options; OrtSession *session; OrtMemoryInfo *memory;
  int64_t shape[] = {%s}, count = shape[0] * shape[1] * shape[2] * shape[3];
  float *x = malloc(4 * count), *y;
  const char *input = "x", *output = "y";
  CHECK(fread(x, 4, count, fopen("x.bin", "rb")) == count);
  OK(CreateEnv(ORT_LOGGING_LEVEL_WARNING, "test", &env));
  OK(CreateCpuMemoryInfo(OrtArenaAllocator, OrtMemTypeDefault, &memory));
  for (int round = 0; round < 3; round++) { /* each loads and unloads the library */
    OrtValue *given, *result = NULL;
    OK(CreateSessionOptions(&options));
    OK(RegisterCustomOpsLibrary_V2(options, "./fast.so"));
    OK(CreateSession(env, "fast.onnx", options, &session));
    api->ReleaseSessionOptions(options);
    OK(CreateTensorWithDataAsOrtValue(memory, x, 4 * count, shape, 4, 1, &given));
    OK(Run(session, NULL, &input, (const OrtValue **)&given, 1, &output, 1, &result));
    OK(GetTensorMutableData(result, (void **)&y));
    FILE *file = fopen("y.bin", "wb");
    fwrite(y, 4, 2 * count, file);
    fclose(file);
    api->ReleaseValue(given), api->ReleaseValue(result), api->ReleaseSession(session);
  }
  printf("%%s from C: ", OrtGetApiBase()->GetVersionString());
}"""


def assertions():
    """That each of our slots and members lies where ONNX Runtime's headers put it."""
    abi = (files("tilestep.passes.ort") / "abi.h").read_text()
    members = re.findall(r"\b[A-Z]\w+(?=\)\(|[,;]\s)", abi.partition("struct Operator {")[2])
    claims = [f"offsetof(OrtApi, {x}) == 8 * AT_{x}" for x in re.findall(r"AT_(\w+) =", abi)]
    claims += [f"offsetof(OrtCustomOp, {x}) == offsetof(Operator, {x})" for x in members]
    claims += ["(int)ORT_FAIL == FAILED", "(int)ORT_INVALID_ARGUMENT == INVALID_ARGUMENT"]
    assert len(members) > 20
    return abi + "".join(f'_Static_assert({claim}, "{claim}");\n' for claim in claims)


def main(folder, versions):
    def run(*words):
        return subprocess.check_output(list(map(str, words)), cwd=folder, text=True)

    def compare(name):
        found = np.fromfile(folder / "y.bin", np.float32).reshape(expected.shape)
        (folder / "y.bin").unlink()
        print(f"{name}{(error := np.abs(found - expected).max() / np.abs(expected).max()):.0e}")
        assert error < 1e-4

    source = model_of(DIVIDED, "a", "b")
    onnx.checker.check_model(source)
    warnings.filterwarnings("ignore", ".*not supported")
    tilestep.apply(source, db=folder / "records.db").save(folder / "fast.onnx")
    feeds = random_feeds(source, [SHAPE])
    expected = session_of(source).run(None, feeds)[0]
    np.save(folder / "x.npy", feeds["x"])
    feeds["x"].tofile(folder / "x.bin")
    for number, version in enumerate(versions):
        run(sys.executable, "-m", "venv", "--without-pip", own := folder / f"python{number}")
        wanted = "onnxruntime" if version == "newest" else f"onnxruntime=={version}"
        pip = sys.executable, "-m", "pip", "--python", own / "bin/python"
        run(*pip, "install", "-q", "--no-compile", wanted)
        compare(run(own / "bin/python", "-I", "-c", SERVE))
    conda = folder / "conda"
    run("micromamba", "create", "-qy", "-p", conda, "-c", "conda-forge", "onnxruntime-cpp")
    flags = [f"-I{conda}/include/onnxruntime/core/session", f"-L{conda}/lib", "-lonnxruntime"]
    program = FROM_C % (assertions(), ", ".join(map(str, SHAPE)))
    compare(run_c(program, folder, *flags, f"-Wl,-rpath,{conda}/lib"))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary), sys.argv[1:] or [OLDEST, "newest"])
