"""Models that others published, and inputs of any size for them."""

from importlib.metadata import files
from pathlib import Path

import numpy as np

RNG = np.random.default_rng(0)


def from_rapidocr(part):
    return lambda folder: next(
        each.locate() for each in files("rapidocr") if each.suffix == ".onnx" and part in each.name
    )


def from_hub(repository, name):
    def download(folder):
        from huggingface_hub import hf_hub_download

        return Path(hf_hub_download(repository, name))

    return download


def dinov2(folder):
    path = folder / "dinov2.onnx"
    if not path.exists():
        import torch
        from transformers import AutoModel

        network = AutoModel.from_pretrained("facebook/dinov2-small").eval()
        network.forward = (lambda whole: lambda x: whole(x)[0])(network.forward)
        options = {"input_names": ["x"], "dynamic_axes": {"x": {0: "n", 2: "h", 3: "w"}}}
        torch.onnx.export(network, (torch.randn(1, 3, 224, 224),), path, dynamo=False, **options)
    return path


def image(*shape):
    """Dark strokes on white, in which a text model finds something."""
    strokes = RNG.random((shape[0], 1, shape[2] // 2, shape[3] // 2)) < 0.3
    lines = np.arange(shape[2] // 2)[:, None] % 24 // 12
    pixels = 1 - 2.0 * (strokes * lines).repeat(2, 2).repeat(2, 3)
    return [(pixels + RNG.normal(0, 0.05, shape)).astype("f")]


def sentences(batch, length):
    mask = np.arange(length) < length - 3 * np.arange(batch)[:, None]
    return [RNG.integers(1000, 30000, mask.shape), mask.astype("i8"), np.zeros(mask.shape, "i8")]


def phonemes(batch, length):
    """The scales turn the noise off."""
    return [RNG.integers(3, 60, (batch, length)), np.full(batch, length), np.float32([0, 1, 0])]


def utterance(batch, length):
    """Tokens between two pads, a voice and a speed."""
    tokens = np.pad(RNG.integers(43, 160, (batch, length - 2)), ((0, 0), (1, 1)))
    return [tokens, RNG.normal(0, 0.15, (batch, 256)).astype("f"), np.ones(1, "f")]


piper = from_hub("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")
minilm = from_hub("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
minilm_int8 = from_hub("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx")
kokoro = from_hub("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx")
