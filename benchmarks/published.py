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


def export(run, network, inputs, path, varying=None):
    """`run` takes the network and the inputs, which are named x0, x1 and so on."""
    import torch

    whole = torch.nn.ModuleList([network]).eval()
    whole.forward = lambda *tensors: run(network, *tensors)
    names = [f"x{i}" for i in range(len(inputs))]
    options = {"input_names": names, "dynamic_axes": dict(zip(names, varying or (), strict=False))}
    tensors = tuple(map(torch.from_numpy, inputs))
    torch.onnx.export(whole, tensors, path, opset_version=17, dynamo=False, **options)
    return path


def whisper_step(past):
    """A token, and for each layer its own keys and values and those of 30 seconds of sound."""
    caches = [RNG.standard_normal((1, 6, n, 64), "f") for n in (past, past, 1500, 1500) * 4]
    return [RNG.integers(0, 50000, (1, 1)), *caches]


def whisper_decoder(folder):
    import torch
    from transformers import DynamicCache, EncoderDecoderCache, WhisperForConditionalGeneration

    def step(network, token, *past):
        own, cross, states = DynamicCache(), DynamicCache(), torch.zeros(1, 1500, 384)
        for at in range(0, len(past), 2):
            (cross if at % 4 else own).update(*past[at : at + 2], at // 4)
        cache = EncoderDecoderCache(own, cross)
        result = network.model.decoder(token, encoder_hidden_states=states, past_key_values=cache)
        return network.proj_out(result[0]), *(x for e in own.layers for x in (e.keys, e.values))

    network = WhisperForConditionalGeneration.from_pretrained(
        "openai/whisper-tiny", attn_implementation="eager"
    )
    varying = [{}, *[{2: "past"}, {2: "past"}, {}, {}] * 4]
    return export(step, network, whisper_step(5), folder / "whisper_decoder.onnx", varying)


def deberta(folder):
    """Three layers of DeBERTa-v3-xsmall, with random weights."""
    import torch
    from transformers import DebertaV2Config, DebertaV2Model

    sizes = {"hidden_size": 384, "num_attention_heads": 6, "intermediate_size": 1536}
    positions = {"relative_attention": True, "position_buckets": 256, "share_att_key": True}
    positions |= {"norm_rel_ebd": "layer_norm", "pos_att_type": ["p2c", "c2p"]}
    torch.manual_seed(0)
    network = DebertaV2Model(
        DebertaV2Config(vocab_size=30000, num_hidden_layers=3, **sizes, **positions)
    )
    path, varying = folder / "deberta.onnx", [{0: "batch", 1: "tokens"}] * 2
    return export(lambda own, *x: own(*x)[0], network, sentences(2, 96)[:2], path, varying)


def dgcnn(folder):
    """Edge convolutions over the 20 nearest neighbours of each point, with random weights."""
    import torch

    def run(layers, x):
        for layer in layers:
            points, squares = x[0].T, (x * x).sum(1)
            near = points[(2 * points @ x[0] - squares - squares.T).topk(20)[1]]
            own = points[:, None].expand_as(near)
            edges = torch.cat([near - own, own], 2)[None].permute(0, 3, 1, 2)
            x = torch.nn.functional.leaky_relu(layer(edges), 0.2).max(3)[0]
        return torch.cat([x.max(2)[0], x.mean(2)], 1)

    torch.manual_seed(0)
    layers = torch.nn.ModuleList(torch.nn.Conv2d(2 * n, 64, 1) for n in (3, 64, 64))
    cloud = [RNG.standard_normal((1, 3, 512), "f")]
    return export(run, layers, cloud, folder / "dgcnn.onnx", [{2: "points"}])


def faster_rcnn(folder):
    """With random weights, under batch norms that have seen one image."""
    import torch
    from torchvision.models.detection import fasterrcnn_mobilenet_v3_large_320_fpn

    torch.manual_seed(0)
    network = fasterrcnn_mobilenet_v3_large_320_fpn(weights_backbone=None, num_classes=6)
    for module in network.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1
    network.backbone(torch.randn(1, 3, 320, 320))
    pixels, path = [RNG.random((3, 320, 320), "f")], folder / "faster_rcnn.onnx"
    return export(lambda own, x: own([x]), network, pixels, path)


def minilm_bnb4(folder):
    import onnx
    from onnxruntime.quantization.matmul_bnb4_quantizer import MatMulBnb4Quantizer

    quantiser = MatMulBnb4Quantizer(onnx.load(minilm(folder)), MatMulBnb4Quantizer.NF4, 64)
    quantiser.process()
    onnx.save(quantiser.model.model, path := folder / "minilm_bnb4.onnx")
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
