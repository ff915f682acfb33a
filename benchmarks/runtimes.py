"""Published models of many kinds, beside the faster of ONNX Runtime and OpenVINO."""

import argparse
import logging
import subprocess
import tempfile
import time
from pathlib import Path
from statistics import geometric_mean

import networks
import numpy as np
import onnx
import peers
import published
from checkouts import ROOT, run_from
from models import feeds_of, noise
from racing import race

import tilestep
from tilestep.passes.mlir.host import host_target


def in_4_bits(level):
    def make(folder):
        from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

        model = onnx.load(kept("distilgpt2", folder))
        # The quantiser takes MatMul alone.
        for at, node in reversed(list(enumerate(model.graph.node))):
            if node.op_type == "Gemm":
                sums = f"{node.output[0]}_sums"
                add = onnx.helper.make_node("Add", [sums, node.input.pop()], node.output)
                node.op_type, node.output[0] = "MatMul", sums
                node.ClearField("attribute")
                model.graph.node.insert(at + 1, add)
        quantiser = MatMulNBitsQuantizer(
            model, block_size=32, is_symmetric=True, accuracy_level=level
        )
        quantiser.process()
        onnx.save(quantiser.model.model, path := folder / f"distilgpt2_4_bits_level_{level}.onnx")
        return path

    return make


def dynamically_quantised(name):
    def make(folder):
        from onnxruntime.quantization import QuantType, quantize_dynamic

        path = folder / f"{name}_dynamic_int8.onnx"
        quantize_dynamic(kept(name, folder), path, weight_type=QuantType.QUInt8)
        return path

    return make


def resnet18(folder):
    onnx.save(networks.pretrained_resnet(18), path := folder / "resnet18.onnx")
    return path


def exported(repository, kind, example, varying, is_masked=False, **settings):
    """A model of `transformers` on one input, with its first output."""

    def make(folder):
        import torch
        import transformers

        network = getattr(transformers, kind).from_pretrained(repository, **settings).float().eval()
        whole, masks = network.forward, [torch.ones_like] * is_masked
        network.forward = lambda x: whole(x, *(mask(x) for mask in masks))[0]
        options = {"input_names": ["x"], "dynamic_axes": {"x": varying}, "dynamo": False}
        torch.onnx.export(
            network, (torch.from_numpy(example[0]),), path := folder / "exported.onnx", **options
        )
        return path

    return make


def from_timm(name, side):
    def make(folder):
        import timm
        import torch

        network = timm.create_model(name, pretrained=True).eval()
        torch.onnx.export(
            network,
            (torch.randn(1, 3, side, side),),
            path := folder / "exported.onnx",
            dynamo=False,
        )
        return path

    return make


def step(tokens, past):
    return [published.RNG.integers(0, 50000, (1, tokens)), *noise(1, 12, past, 64) * 12]


STEPS = {"token": step(1, 64), "prompt": step(32, 1)}
SPEECH = {f"{n} s": noise(1, 16000 * n) for n in (2, 5)}
IMAGE = {"224": noise(1, 3, 224, 224)}
# How each is made, and its inputs. It is built for the first, or with `--all-shapes` for each.
MODELS = {
    "minilm_int8": (published.minilm_int8, {"128": published.sentences(1, 128)}),
    "resnet18": (resnet18, IMAGE),
    "resnet18_dynamic_int8": (dynamically_quantised("resnet18"), IMAGE),
    "distilgpt2": (networks.distilgpt2, STEPS),
    "distilgpt2_4_bits_level_0": (in_4_bits(0), STEPS),
    "distilgpt2_4_bits_level_4": (in_4_bits(4), STEPS),
    "wav2vec2": (
        exported("facebook/wav2vec2-base-960h", "AutoModelForCTC", noise(1, 16000), {1: "t"}),
        SPEECH,
    ),
    "kokoro": (published.kokoro, {"20": published.utterance(1, 20)}),
}
MOBILE = {"mobilenetv3": "mobilenetv3_large_100.ra_in1k", "efficientnet": "efficientnet_b0.ra_in1k"}
MODELS |= {
    f"{name}_{side}": (from_timm(weights, side), {str(side): noise(1, 3, side, side)})
    for name, weights in MOBILE.items()
    for side in (224, 640)
}
TOKENS = {"128": published.sentences(1, 128)[:1]}
MODELS |= {
    "vit": (exported("google/vit-base-patch16-224", "AutoModel", IMAGE["224"], {}), IMAGE),
    "detr": (
        exported(
            "facebook/detr-resnet-50", "AutoModelForObjectDetection", noise(1, 3, 320, 320), {}
        ),
        {"320": noise(1, 3, 320, 320)},
    ),
    "t5_encoder": (
        exported("google-t5/t5-small", "T5EncoderModel", TOKENS["128"], {1: "n"}),
        TOKENS,
    ),
    "mpnet": (
        exported("sentence-transformers/all-mpnet-base-v2", "AutoModel", TOKENS["128"], {1: "n"}),
        TOKENS,
    ),
    "smollm2": (
        exported(
            "HuggingFaceTB/SmolLM2-135M-Instruct",
            "AutoModel",
            TOKENS["128"],
            {1: "n"},
            is_masked=True,  # without a mask it needs an operator that the exporter lacks
            attn_implementation="eager",
            use_cache=False,
        ),
        TOKENS,
    ),
    "whisper_decoder": (published.whisper_decoder, {"token": published.whisper_step(24)}),
    "deberta": (published.deberta, {"2x96": published.sentences(2, 96)[:2]}),
    "dgcnn": (published.dgcnn, {"512": noise(1, 3, 512)}),
    "faster_rcnn": (published.faster_rcnn, {"320": [published.RNG.random((3, 320, 320), "f")]}),
    "minilm_bnb4": (published.minilm_bnb4, {"128": published.sentences(1, 128)}),
}


def kept(name, folder, make=None):
    if not (path := folder / f"{name}.onnx").exists():
        made = (make or MODELS[name][0])(folder).resolve()
        if made != path.resolve():
            made.rename(path) if made.parent == folder.resolve() else path.symlink_to(made)
    return path


def shapes_of(feeds):
    return ",".join(f"{name}={'x'.join(map(str, x.shape))}" for name, x in feeds.items())


def runners_of(path, library, feeds, threads, names):
    model = tilestep.load(library, threads)
    runners = {"tilestep": lambda: model(**feeds)}
    for name in names:
        try:
            runners[name] = getattr(peers, name)(path, feeds, threads)
        except Exception as error:  # the peers' errors have no common class
            print(f"{name} cannot run {path.name}: {error!s:.80}")
    return model, runners


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=[*MODELS.keys() - {"resnet18"}])
    parser.add_argument("--time", type=float, default=0, help="of tuning; with 0 it is `apply`")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--peers", nargs="+", default=["onnx_runtime", "openvino"])
    parser.add_argument("--keep", type=Path, help="a folder that keeps the models")
    parser.add_argument("--profile", action="store_true", help="also list the slowest kernels")
    parser.add_argument("--all-shapes", action="store_true", help="such as a token and a prompt")
    given = parser.parse_args()
    logging.disable(logging.WARNING)
    print(host_target().key)
    print("| Model | Input | Threads | Build | Time | Peers ÷ ours |\n|---|---|--:|--:|--:|---|")
    ratios = []
    with tempfile.TemporaryDirectory() as temporary:
        for name in given.models:
            path, library = kept(name, given.keep or Path(temporary)), Path(temporary, f"{name}.so")
            cases = {case: feeds_of(path, arrays) for case, arrays in MODELS[name][1].items()}
            command = ["tune", path, "--time", given.time] if given.time else ["apply", path]
            named = list(cases.values())[: None if given.all_shapes else 1]
            command += [
                *(x for feeds in named for x in ("--shape", shapes_of(feeds))),
                "-o",
                library,
            ]
            started = time.perf_counter()
            run_from(ROOT, [*command, "--db", Path(temporary, "db")], subprocess.DEVNULL)
            seconds = time.perf_counter() - started
            for (case, feeds), threads in ((x, n) for x in cases.items() for n in given.threads):
                model, runners = runners_of(path, library, feeds, threads, given.peers)
                times = race(runners, threads, 1.5)
                ours = times.pop("tilestep")
                ratios.append(min(times.values()) / ours)
                others = ", ".join(f"{peer} {own / ours:.2f}" for peer, own in times.items())
                print(
                    f"| {name} | {case} | {threads} | {seconds:.0f} s",
                    f"| {ours * 1e3:.2f} ms | {others} |",
                    flush=True,
                )
                if given.profile:
                    print_profile(model.profile(**feeds, seconds=0.3))
    print(f"against the faster peer: geomean {geometric_mean(ratios):.2f}, least {min(ratios):.2f}")


def print_profile(ops):
    totals = {op.kernel: np.zeros(2) for op in ops}
    for op in ops:
        totals[op.kernel] += op.seconds, 1
    for kernel, (seconds, count) in sorted(totals.items(), key=lambda pair: -pair[1][0])[:14]:
        print(f"    {seconds * 1e3:8.3f} ms  {count:3.0f} × {kernel}")


if __name__ == "__main__":
    main()
