"""`torch.compile(backend="tilestep")`. The reference is always PyTorch's own run."""

import copy
import ctypes
import gc
import io
import subprocess
import tomllib
import warnings
from importlib.metadata import EntryPoint
from pathlib import Path

import numpy as np
import pytest
from onnx import numpy_helper
from test_tolerance import narrow_is_fast  # noqa: F401

import tilestep
from tilestep.plugin import api

torch = pytest.importorskip("torch")
nn = torch.nn
ONLY_DIRECT = {"algorithms": "direct", "threads": 1}


@pytest.fixture(scope="module")
def backend():
    """As the package declares it, whatever the installed metadata says."""
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    declared = project["entry-points"]["torch_dynamo_backends"]["tilestep"]
    return EntryPoint("tilestep", declared, "torch_dynamo_backends").load()


@pytest.fixture(autouse=True)
def builds(monkeypatch, tmp_path):
    """The libraries that are built. The test has a cache of its own for them."""
    from tilestep.plugin.torch import code as plugin

    def counted(*arguments, **keywords):
        found.append(arguments)
        return results_for(*arguments, **keywords)

    found, results_for, cached_code = [], api.results_for, plugin.cached_code
    monkeypatch.setattr(api, "results_for", counted)
    shelf = str(tmp_path / "libraries")
    monkeypatch.setattr(plugin, "cached_code", lambda _, *rest: cached_code(shelf, *rest))
    torch.compiler.reset()
    torch.manual_seed(0)
    with warnings.catch_warnings(), torch.no_grad():
        warnings.filterwarnings("error", "tilestep")
        yield found


@pytest.fixture
def compiled(backend):
    return lambda module, **rest: torch.compile(
        module, backend=backend, options=ONLY_DIRECT, **rest
    )


def network():
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.AdaptiveAvgPool2d(1)
    module = nn.Sequential(*layers, nn.Flatten(), nn.Linear(8, 4)).eval()
    module[1].running_var.uniform_(0.5, 2)
    return module


def assert_agrees(fast, module, *inputs, in_torch=False):
    """Twice, since PyTorch also runs a graph at its first sizes."""
    for _ in range(2):
        with torch.profiler.profile() as profile:
            found = fast(*inputs)
        torch.testing.assert_close(found, module(*inputs), atol=1e-4, rtol=1e-4, equal_nan=True)
    ops = {event.name for event in profile.events()}
    assert bool(ops & {"aten::linear", "aten::conv2d", "aten::matmul"}) == in_torch
    assert in_torch or "aten::copy_" not in ops
    return found


def test_instances_and_changed_weights_share_one_library(compiled, builds):
    first, second, x = network(), network(), torch.randn(2, 3, 8, 8)
    fast, other = compiled(first), compiled(second)
    changes = (
        lambda: None,
        lambda: first[0].weight[3, 1, 1, 1].add_(5),
        lambda: first[5].weight.data.mul_(2),
        lambda: setattr(first[0].weight, "data", torch.randn(8, 3, 3, 3)),
        lambda: setattr(first[5], "bias", nn.Parameter(torch.ones(4))),
        lambda: (first.train()(x), first.eval()),
    )
    for change in changes:
        change()
        assert_agrees(fast, first, x)
        assert_agrees(other, second, x)
    first[5].weight[0, 0] = torch.inf
    with pytest.warns(UserWarning, match="NaN or an infinity"):
        assert_agrees(fast, first, x, in_torch=True)
    first.load_state_dict(second.state_dict())
    assert_agrees(fast, second, x)
    torch.compiler.reset()  # as in the next process
    gc.collect()
    assert_agrees(compiled(third := network()), third, x)
    assert len(builds) == 1


def test_one_element_that_is_written_by_any_route_is_noticed(backend, builds, tmp_path):
    with torch.inference_mode():  # such a tensor counts no versions at all
        last = nn.Linear(8, 4)
    module, x = network(), torch.randn(2, 3, 8, 8)
    module[5], weight, mean = last, module[0].weight, module[1].running_mean
    mean.data = torch.from_file(str(tmp_path / "mean"), shared=True, size=8)
    fast, frozen = (
        torch.compile(module, backend=backend, options=ONLY_DIRECT | {"frozen": is_frozen})
        for is_frozen in (False, True)
    )
    before, three = frozen(x), np.float32(3).tobytes()
    other_process = "dd", "of=mean", "bs=4", "seek=5", "conv=notrunc", "status=none"
    for write in (
        lambda: weight.data[3, 1, 1, 1].add_(5),
        lambda: weight.numpy(force=True).put(101, 4),
        lambda: io.BytesIO(three).readinto(module[1].running_var.numpy()[6:7]),
        lambda: ctypes.memmove(last.weight.data_ptr() + 4 * 21, three, 4),
        lambda: subprocess.run(other_process, input=three, cwd=tmp_path, check=True),
    ):
        old = fast(x)
        write()
        assert not torch.allclose(assert_agrees(fast, module, x), old, atol=1e-3)
    assert torch.equal(frozen(x), before)
    torch.compiler.reset()
    fast(x)
    with torch.compiler.set_stance(skip_guard_eval_unsafe=True):
        weight.data = weight.data.transpose(2, 3)
        assert_agrees(fast, module, x)
        weight.data = weight.data[..., :2]
        with pytest.warns(UserWarning, match="changed its shape"):
            assert_agrees(fast, module, x, in_torch=True)
    assert len(builds) == 1


def test_the_digest_covers_every_bit_on_any_number_of_threads(tmp_path):
    from tilestep.passes.torch.digest import digest_of

    api.apply("mb1ic4ih4oc4kh1", weights="argument").save(tmp_path / "any.so")
    model, rng = tilestep.load(tmp_path / "any.so", threads=3), np.random.default_rng(0)
    assert model._entries.fork
    tensors = [torch.zeros(n) for n in (1, 15, 1024, 1041)] + [torch.zeros(400, 1000).t()[::2]]
    seen = {digest_of(tensors)}
    for words in (each.numpy().view(np.uint32) for each in tensors):
        for place in {0, words.size - 1, *rng.integers(words.size, size=40).tolist()}:
            words.flat[place] ^= 1 << place % 32
            found = digest_of(tensors, model)
            assert found == digest_of(tensors) and found not in seen
            seen.add(found)


class Broken(nn.Module):
    """Two graphs, between which it keeps a value in an attribute."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(64, 32), nn.Linear(32, 32)
        self.gain = torch.zeros(())

    def forward(self, x, sign=1):
        self.kept = self.first(x)
        torch._dynamo.graph_break()
        y = self.second(self.kept)
        torch._dynamo.graph_break()
        return {"y": sign * y + torch.sin(self.gain * y), "kept": self.kept}


@pytest.mark.usefixtures("narrow_is_fast")
def test_a_tolerance_holds_across_graph_breaks_and_for_its_own_weights(backend, builds, tmp_path):
    def error():
        found, expected = (torch.cat([*run(x, sign=-1).values()]) for run in (fast, module))
        return (found - expected).abs().max() / expected.abs().max()

    module, (x, *given) = Broken(), torch.randn(5, 24, 64)
    np.savez(path := tmp_path / "sample.npz", x=given[0].numpy())
    options = {"tolerance": 5e-2, "inputs": [path, given[1], (given[2],), {"x": given[3]}]}
    fast = torch.compile(module, backend=backend, options=ONLY_DIRECT | options)
    assert 1e-5 < error() < 5e-2 and 1e-5 < error() < 5e-2
    assert [each[1].tolerance for each in builds] == [2.5e-2] * 2
    module.gain += 1e3  # which magnifies the layers' errors
    module.second.weight.data[3, 4] += 1
    with pytest.warns(UserWarning, match="keeps the function in f32: .* over the tolerance"):
        assert error() < 5e-2
    module.gain.zero_()
    assert error() < 1e-5


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"inputs": [torch.ones(4)] * 3, "tolerance": 0.1}, "at least 4"),
        ({"inputs": [{"y": torch.ones(4)}]}, "'y' is none of the call's arguments: x"),
        ({"inputs": [torch.ones(4).double()]}, "float32 and rank 1 is expected"),
        ({"inputs": [torch.ones(4)]}, "other results for it each time"),
    ],
)
def test_samples_that_cannot_judge_are_refused(backend, options, words):
    def function(x):
        return added(linear(x))

    linear, total = nn.Linear(4, 4), torch.zeros(4)
    added = torch.compiler.disable(lambda y: total.add_(y))
    for own in (copy.deepcopy(options) for _ in range(2)):  # which Dynamo compares
        with pytest.raises(Exception, match=words):
            torch.compile(function, backend=backend, options=own)(torch.ones(4))


def test_dynamic_sizes_and_channels_last(compiled, builds):
    module = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.LeakyReLU(0.3)).eval()
    fast = compiled(module, dynamic=True)
    for batch, height, width in ((2, 9, 12), (4, 7, 7), (5, 6, 20), (2, 31, 8)):
        x = torch.randn(batch, height, width, 3).permute(0, 3, 1, 2)
        assert assert_agrees(fast, module, x).stride() == module(x).stride()
    assert len(builds) == 1


def test_a_dynamic_size_may_fall_below_a_shift(compiled):
    def function(x):
        return linear(x.roll((5, -1), (0, 1))) * torch.tensor([1.0, 2, 3, 4])

    linear, fast = nn.Linear(4, 4), compiled(function, dynamic=True)
    for rows in (8, 7, 3):
        assert_agrees(fast, function, torch.randn(rows, 4))


def test_graph_breaks_keep_sizes_and_shared_memory(compiled, builds):
    first, second = nn.Linear(6, 8), nn.Linear(8, 4)

    def function(x):
        y, rows = first(x), x.shape[0] * 2
        left, flipped = y[1:, :4], x.t()
        torch._dynamo.graph_break()
        left.zero_()
        torch._dynamo.graph_break()
        return second(y).reshape(rows, -1), flipped

    fast = compiled(function, dynamic=True)
    for count in (3, 3, 5):
        found = fast(x := torch.randn(count, 6))
        torch.testing.assert_close(found, function(x))
        assert found[1].data_ptr() == x.data_ptr()
    assert len(builds) == 2


def test_a_parameter_that_is_a_bound_and_a_float_may_change(compiled):
    linear, most = nn.Linear(4, 4), nn.Parameter(torch.full((1,), 0.1))

    def function(x, gain):
        return (linear(x) * torch.tensor([1.0, 2, 3, 4])).clamp(max=most[0]) * gain

    fast, x = compiled(function), torch.randn(3, 4)
    for gain in (2.0, 3.0, 3.0):
        most.sub_(0.2)
        assert_agrees(fast, function, x, gain)


@pytest.mark.parametrize("norm_first", [False, True])
def test_the_stand_ins_compute_what_torch_does(monkeypatch, norm_first):
    from tilestep.passes.torch.stand_ins import STAND_INS

    activation, x = "gelu" if norm_first else "relu", torch.randn(2, 5, 8)
    layer = nn.TransformerEncoderLayer(8, 2, 16, 0, activation, 1e-2, True, norm_first).eval()
    for each in layer.parameters():
        each.normal_()
    padding, causal = torch.arange(5) > torch.tensor([[4], [2]]), torch.ones(5, 5).triu(1).bool()

    def results():
        masks = (None, None), (None, padding), (causal, None), (causal, padding)
        found = [(layer(x, a, b), layer.self_attn(x, x, x, b, attn_mask=a)) for a, b in masks]
        return found, torch.diff(x, 2, 1, prepend=x[:, :1]), torch.diff(padding)

    expected, calls = results(), set()
    for own, stand_in in STAND_INS.items():
        counted = lambda *a, f=stand_in, **k: calls.add(f) or f(*a, **k)  # noqa: E731
        monkeypatch.setattr(torch, own.__name__, counted)
    torch.testing.assert_close(results(), expected, atol=1e-4, rtol=1e-4)
    assert len(calls) == len(STAND_INS)


def test_what_is_read_through_data_is_not_built_in(compiled):
    linear, like = nn.Linear(4, 4), torch.zeros(())

    def function(x):
        return (linear(x.data) * linear.bias.data).to(like)

    fast = compiled(function)
    for _ in range(2):
        linear.bias.add_(1)
        assert_agrees(fast, function, torch.randn(3, 4))


def test_values_that_the_exporter_gets_wrong_may_come_after_the_first_call(compiled):
    def function(x, i):
        product, hidden = x @ x, torch.where(x == 0, -torch.inf, 0.0)
        halved = i + 0
        halved //= 2
        return (
            (i // 2, x // 0.75, halved, i >> 1, i.any(), product.atan2(x), x.atan2(-x.T)),
            (x.index_add(0, i.abs(), x, alpha=2), product.clone().index_add_(-1, i.abs(), x)),
            (x[i, i], x[None][..., i[:2, None], None, i], nn.functional.logsigmoid(100 * x)),
            (x % 0.75, i % -3, 1 // (x.abs() + 0.1), torch.cosine_similarity(x, x.T * 1e-9)),
            nn.functional.scaled_dot_product_attention(*[x[None, None]] * 3, attn_mask=hidden),
        )

    fast = compiled(function)
    assert_agrees(fast, function, torch.full((4, 4), 0.5), torch.arange(4))
    odd = torch.tensor([[0, 0, 0, 0], [-3, 1, -1, 1], [1, -1, 5, 5], [0, -2, 0.5, -0.5]])
    assert_agrees(fast, function, odd, torch.tensor([-1, -3, 3, 1]))


def test_nan_and_infinities_land_where_torch_puts_them(compiled):
    def function(x, w):
        y, ties = x + w @ w, x.repeat(1, 8)
        return (
            (y.sign(), y.atan(), y.atan2(y.T), y.clamp(min=x[1, 1]), y.clamp(max=x[1, 1])),
            (y.argmax(1), y.argmin(0), y.argmax(), *y.max(0), *y.min(1)),
            (ties.argsort(stable=True), *ties.sort(stable=True, descending=True)),
        )

    nan, inf, zeros = torch.nan, torch.inf, torch.zeros(4, 4)
    fast = compiled(function)
    assert_agrees(fast, function, torch.randn(4, 4), zeros)
    odd = [[inf, 1, nan, nan], [-inf, nan, 0, -inf], [0, 2, 2, -inf], [-inf, -inf, -inf, -inf]]
    assert_agrees(fast, function, torch.tensor(odd), zeros)


def test_torch_runs_the_calls_in_which_a_nan_meets_an_accident_of_its_kernels(compiled):
    def function(q, k, v, image, x, y):
        return (
            nn.functional.scaled_dot_product_attention(q, k, linear(norm(v)), attn_mask=seen),
            nn.functional.max_pool2d(image, 2, return_indices=True),
            nn.functional.gelu(linear(nn.functional.gelu(x))),
            torch.var_mean(y, 1),
        )

    linear, norm = nn.Linear(4, 4), nn.LayerNorm(4)
    seen = torch.ones(20, 20).tril(-1).bool()  # the first query sees nothing
    fast, plain = compiled(function), [*torch.randn(4, 1, 1, 20, 4), *torch.randn(2, 3, 4)]
    with pytest.warns(UserWarning, match="only in calls where a NaN") as caught:
        for place, value in enumerate([torch.nan] * 4 + [torch.inf] * 2):
            assert_agrees(fast, function, *plain)
            odd = [each.clone() for each in plain]
            odd[place].view(-1)[-2] = value  # of a key that no query sees
            assert_agrees(fast, function, *odd, in_torch=True)
    assert len(caught) == 1


SHIFT = torch.tensor(1)


def through_a_view(x, w):
    y = x @ w
    y.view(-1).clamp_(max=100)
    return y


def through_a_buffer(x, w):
    y = torch.ones(5, 4)
    y[1:] = x @ w
    return y.logit(0.1)


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x, w: torch.linalg.eigvalsh(x @ w), "eig"),
        (lambda x, w: torch.linalg.det(x @ w), "operator Det"),
        (lambda x, w: (x @ w).long().abs().log2(), "log2 on integers is not known"),
        (lambda x, w: torch.cat([x @ w, w]).div_(2, rounding_mode="trunc"), "div with rounding"),
        (lambda x, w: nn.functional.avg_pool2d((x @ w)[None], 2, divisor_override=4), "divisor"),
        (lambda x, w: nn.functional.multilabel_soft_margin_loss(x @ w, w), "log_sigmoid"),
        (lambda x, w: nn.functional.dropout(x @ w), "random numbers"),
        (lambda x, w: nn.functional.dropout(x @ w, 1.0), "dropout of everything"),
        (lambda x, w: x.abs_() @ w, "writes to an input"),
        (through_a_view, "writes through a view"),
        (through_a_buffer, "logit"),
        (lambda x, w: (x @ w).roll(SHIFT, 0), "fix a tensor's value"),
        (lambda x, w: (x @ w).index_put((SHIFT[None],), w[0], True), "repeated indices"),
        (lambda x, w: x.bfloat16() @ w.bfloat16(), "bfloat16"),
    ],
)
def test_what_we_cannot_take_runs_in_torch_with_one_warning(compiled, monkeypatch, function, cause):
    from tilestep.passes.torch import proven

    monkeypatch.setattr(proven, "PROVEN", proven.PROVEN | {("linalg_det", "f")})  # which we lack
    fast, inputs = compiled(function), [(torch.rand(4, 4) * n, torch.rand(4, 4)) for n in (1, -900)]
    with pytest.warns(UserWarning, match=cause) as caught:
        for pair in inputs:
            runs = [(torch.manual_seed(1), f(*copy.deepcopy(pair)))[1] for f in (fast, function)]
            torch.testing.assert_close(*runs)
    assert len(caught) == 1


def test_any_operator_may_compute_what_is_the_same_in_every_call(compiled):
    def function(x):
        return (x @ x) * torch.arange(1, 5).float().div(2, rounding_mode="trunc")

    assert_agrees(compiled(function), function, torch.randn(4, 4))


def test_a_graph_without_weights(compiled):
    assert_agrees(compiled(lambda a, b: a @ b), torch.matmul, torch.randn(4, 8), torch.randn(8, 4))


def test_gradients_flow_through_torch(compiled, builds):
    module, x = nn.Linear(4, 2), torch.ones(3, 4)
    with torch.enable_grad(), pytest.warns(UserWarning, match="needs gradients") as caught:
        fast = compiled(module)
        for _ in range(2):
            fast(x).sum().backward()
    assert len(caught) == 1 and not builds and module.weight.grad.eq(6).all()


def test_an_export_that_fixes_a_size_is_noticed(compiled, monkeypatch):
    from tilestep.plugin import torch as plugin

    def faulty(*arguments, **named):
        """It divides by the length of the first call."""
        model = export(*arguments, **named)
        model.graph.node[-1].input[1] = "length"
        model.graph.initializer.append(numpy_helper.from_array(np.float32(5), "length"))
        return model

    def function(x):
        return linear(x) / x.shape[1]

    export, linear = plugin.export, nn.Linear(4, 4)
    monkeypatch.setattr(plugin, "export", faulty)
    fast = compiled(function, dynamic=True)
    for batch in (2, 3, 6, 7):
        assert_agrees(fast, function, torch.randn(batch, 5, 4))
    with pytest.warns(UserWarning, match="beside PyTorch's, a result is off"):
        assert_agrees(fast, function, torch.randn(2, 9, 4), in_torch=True)


def test_bad_options_and_bad_inputs_raise(backend, compiled):
    with pytest.raises(Exception, match="there is no option 'tme'"):
        torch.compile(nn.Linear(4, 4), backend=backend, options={"tme": 1})(torch.ones(4))
    module = nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 4))
    assert_agrees(fast := compiled(module), module, torch.tensor([1, 4]))
    with pytest.raises(IndexError):
        fast(torch.tensor([1, 5]))
