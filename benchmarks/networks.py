"""The ONNX models of the benchmark: graphs with seeded random weights, and pretrained ones."""

import math
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

GRAPHS = Path(__file__).parent / "graphs"


def with_random_weights(name):
    """Every input after the first becomes a constant, scaled to keep activations near 1."""
    model, rng = onnx.load(GRAPHS / f"{name}.graph.onnx"), np.random.default_rng(0)
    for value in model.graph.input[1:]:
        shape = [dim.dim_value for dim in value.type.tensor_type.shape.dim]
        spread = math.sqrt(2 / math.prod(shape[1:])) if len(shape) > 1 else 0.1
        values = rng.standard_normal(shape, np.float32) * np.float32(spread)
        model.graph.initializer.append(numpy_helper.from_array(values, value.name))
    del model.graph.input[1:]
    return model


def whisper_encoder(folder):
    """Of Whisper-tiny, for 30 seconds of sound."""
    import torch
    from transformers import WhisperModel

    path = folder / "whisper.onnx"
    encoder = WhisperModel.from_pretrained("openai/whisper-tiny").encoder.eval()
    encoder.forward = (lambda whole: lambda x: whole(x)[0])(encoder.forward)
    torch.onnx.export(encoder, (torch.randn(1, 80, 3000),), path, input_names=["x"], dynamo=False)
    return path


def distilgpt2(folder):
    """For any number of tokens, with its cache of keys and values as inputs and outputs."""
    import torch
    from transformers import AutoModelForCausalLM, DynamicCache

    class Step(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = AutoModelForCausalLM.from_pretrained(
                "distilbert/distilgpt2", attn_implementation="eager"
            )

        def forward(self, tokens, *past):
            cache = DynamicCache()
            for layer in range(len(past) // 2):
                cache.update(*past[2 * layer : 2 * layer + 2], layer)
            result = self.model(tokens, past_key_values=cache, use_cache=True)
            layers = result.past_key_values.layers
            return result.logits, *(x for layer in layers for x in (layer.keys, layer.values))

    parts = [f"{kind}_{layer}" for layer in range(6) for kind in ("key", "value")]
    torch.onnx.export(
        Step().eval(),
        (torch.zeros(1, 3, dtype=torch.long), *(torch.zeros(1, 12, 5, 64) for _ in parts)),
        path := folder / "distilgpt2.onnx",
        input_names=["input_ids", *(f"past_{part}" for part in parts)],
        output_names=["logits", *(f"present_{part}" for part in parts)],
        dynamic_axes={"input_ids": {1: "tokens"}} | {f"past_{p}": {2: "past"} for p in parts},
        opset_version=17,
        dynamo=False,
    )
    return path


def pretrained_resnet(depth):
    """The graph is read off the names of timm's weights. Batch norm is left unfolded."""
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    weights = load_file(hf_hub_download(f"timm/resnet{depth}.a1_in1k", "model.safetensors"))
    nodes = []

    def node(kind, *inputs, **attributes):
        nodes.append(helper.make_node(kind, inputs, [f"{kind}_{len(nodes)}"], **attributes))
        return nodes[-1].output[0]

    def normalised(x, conv, norm, stride=1):
        pad = weights[f"{conv}.weight"].shape[-1] // 2
        x = node("Conv", x, f"{conv}.weight", strides=[stride] * 2, pads=[pad] * 4)
        parts = ("weight", "bias", "running_mean", "running_var")
        return node("BatchNormalization", x, *(f"{norm}.{part}" for part in parts))

    x = node("Relu", normalised("image", "conv1", "bn1", 2))
    x = node("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for block in sorted({name[: len("layer1.0")] for name in weights if name.startswith("layer")}):
        stride = 2 if block.endswith(".0") and block != "layer1.0" else 1
        count = 3 if f"{block}.conv3.weight" in weights else 2
        y = x
        for i in range(1, count + 1):
            y = normalised(y, f"{block}.conv{i}", f"{block}.bn{i}", stride if i == count - 1 else 1)
            y = node("Relu", y) if i < count else y
        if f"{block}.downsample.0.weight" in weights:
            x = normalised(x, f"{block}.downsample.0", f"{block}.downsample.1", stride)
        x = node("Relu", node("Add", y, x))
    x = node(
        "Gemm", node("Flatten", node("GlobalAveragePool", x)), "fc.weight", "fc.bias", transB=1
    )
    graph = helper.make_graph(
        nodes,
        "resnet",
        [helper.make_tensor_value_info("image", TensorProto.FLOAT, [1, 3, 224, 224])],
        [helper.make_tensor_value_info(x, TensorProto.FLOAT, [1, 1000])],
        [numpy_helper.from_array(a, name) for name, a in weights.items() if a.dtype == np.float32],
    )
    return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
