"""Compiles candidates for a table's layers into a bundle, which races them against cuDNN.

On the GPU machine, `python bundle.pyz` needs NumPy, ml_dtypes, msgspec, cuda-bindings, vulkan and
PyTorch, and no MLIR.
"""

import argparse
import pickle
import shutil
import tempfile
import zipapp
from dataclasses import replace
from itertools import islice
from pathlib import Path

from joblib import Parallel, delayed

import tilestep
from tilestep.passes.gpu.candidates import compile_layer
from tilestep.plugin.gpus import gpu_prior
from tilestep.plugin.importers.layers import layers_as_source
from tilestep.plugin.importers.table import parse_table
from tilestep.plugin.options import Options
from tilestep.plugin.tuning import network_of
from tilestep.schedules.gpu.target import CUDA_CHIPS, HARDWARE, Gpu
from tilestep.schedules.space import Space
from tilestep.search.prior.guesses import ranked_pool, shortlist

HERE = Path(__file__).parent


def candidates_of(task, count):
    """The first choice, and then those that most hedge against the model's errors."""
    chosen = islice(shortlist(ranked_pool(Space(task), gpu_prior().scores), gpu_prior()), count)
    return task, [(each.schedule, compile_layer(task, each.schedule)) for each in chosen]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", nargs="?", type=Path, default=HERE / "tables" / "resnet18.csv")
    parser.add_argument("-o", "--output", type=Path, default=Path("bundle.pyz"))
    parser.add_argument("--chip", default="sm_90", choices=CUDA_CHIPS)
    parser.add_argument("--batches", default="1,32")
    parser.add_argument("--candidates", type=int, default=24, help="for each layer and API")
    arguments = parser.parse_args()
    card = CUDA_CHIPS[arguments.chip]
    gpus = card, Gpu.of("vulkan", "", HARDWARE, card.units, card.most_threads, card.l1)
    options = Options.of(device="cuda", target=arguments.chip)
    layers = parse_table(arguments.table.read_text(), arguments.table.name)
    batches = map(int, arguments.batches.split(","))
    sized = [replace(layer, batch=batch) for batch in batches for layer in layers]
    sites = network_of(layers_as_source(sized, "table", options), options, True).sites
    tasks = [replace(site.task, target=gpu) for site in sites for gpu in gpus]
    compiled = Parallel(-1)(delayed(candidates_of)(task, arguments.candidates) for task in tasks)
    with tempfile.TemporaryDirectory() as folder:
        unneeded = shutil.ignore_patterns("__pycache__", "plugin", "search", "mlir", "onnx", "tvm")
        shutil.copytree(Path(tilestep.__file__).parent, Path(folder, "tilestep"), ignore=unneeded)
        Path(folder, "tilestep", "__init__.py").write_text("")  # old import paths need real files
        shutil.copy(HERE / "cudnn_runner.py", Path(folder, "__main__.py"))
        Path(folder, "candidates").write_bytes(pickle.dumps(compiled))
        zipapp.create_archive(folder, arguments.output, compressed=True)
    print(f"{arguments.output}: {sum(len(each) for _, each in compiled)} candidates")


if __name__ == "__main__":
    main()
