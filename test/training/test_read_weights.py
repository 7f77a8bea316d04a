"""A parent that multiplies by `layer.weight` gets the bits of calling the training layer."""

import collections
import copy
import pickle
import warnings
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint
from transformers.pytorch_utils import Conv1D

import fewbits as fb
from architectures import ARCHITECTURES, build
from tiny_models import tiny

INT8 = {"weights": "int8:row", "activations": "int8:row", "gradients": "int8:row"}
warns = pytest.mark.skipif(torch.__version__ < "2.11", reason="compiling silences the warning")
pytestmark = pytest.mark.filterwarnings("error:the weight of")


class Parent(nn.Module):
    def __init__(self, layer, use):
        super().__init__()
        self.layer, self.use = layer, use

    def forward(self, x):
        return self.use(self.layer, x)


def called(layer, x):
    return layer(x)


def linear(layer, x):
    return F.linear(x, layer.weight, layer.bias)


def passes(model, x):
    x = x.detach().requires_grad_()
    model.zero_grad()
    y = model(x)
    y.backward(torch.linspace(-1, 2, y.numel(), device=y.device).view(y.shape).to(y.dtype))
    return y, x.grad, *(each.grad for each in model.parameters() if each.grad is not None)


def assert_same(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def square():
    return nn.Linear(16, 16, bias=False)


def masked_in_place(layer, x):
    with torch.no_grad():
        layer.weight *= torch.ones_like(layer.weight)
    return linear(layer, x)


def checkpointed(reentrant):
    return lambda layer, x: checkpoint(lambda x: linear(layer, x), x, use_reentrant=reentrant)


USES = {
    "linear": (lambda: nn.Linear(16, 24), (3, 5, 16), linear),
    "matmul": (square, (3, 5, 16), lambda m, x: x @ m.weight.T),
    "cast": (square, (5, 16), lambda m, x: x @ m.weight.double().float().t().contiguous()),
    "on the left": (square, (3, 5, 16), lambda m, x: (m.weight @ x.mT).mT),
    "vector": (square, (16,), lambda m, x: m.weight.mv(x)),
    "addmm": (lambda: Conv1D(24, 16), (5, 16), lambda m, x: torch.addmm(m.bias, x, m.weight)),
    "a bias for each row": (square, (5, 16), lambda m, x: torch.addmm(0 * x, x, m.weight.T)),
    "depthwise": (
        lambda: nn.Conv1d(4, 4, 3, groups=4),
        (2, 4, 9),
        lambda m, x: F.conv1d(x, weight=m.weight.squeeze(1).unsqueeze(1), bias=m.bias, groups=4),
    ),
    "conv2d": (
        lambda: nn.Conv2d(4, 6, 3, 2),
        (2, 4, 7, 7),
        lambda m, x: F.conv2d(x, m.weight, m.bias, 2),
    ),
    "transposed": (
        lambda: nn.ConvTranspose2d(4, 6, 2, 2),
        (2, 4, 3, 3),
        lambda m, x: F.conv_transpose2d(x, m.weight, m.bias, 2),
    ),
    "written": (square, (5, 16), masked_in_place),
    "checkpointed": (square, (5, 16), checkpointed(False)),
    "reentrant": (square, (5, 16), checkpointed(True)),
}


@pytest.mark.parametrize("backend", [None, pytest.param("aot_eager", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", USES)
@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_a_product_with_the_weight_is_the_layers_own(name, backend, device):
    if backend and name == "written" and torch.__version__ < "2.11":
        pytest.skip("this Dynamo cannot assign a parameter that has a subclass")
    make, shape, use = USES[name]
    torch.manual_seed(0)
    layer, x = make().to(device), torch.randn(shape, device=device)
    weight, floats = layer.weight, passes(Parent(layer, use), x)
    fb.nn.convert(reader := Parent(layer, use), **INT8)
    torch.compiler.reset()
    found = passes(torch.compile(reader, backend=backend, fullgraph=True) if backend else reader, x)
    assert_same(found, passes(Parent(layer, called), x))
    assert not any(map(torch.equal, found[:3], floats))
    assert layer.weight is weight
    with torch.no_grad():
        assert_same(reader(x), found[0])


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_it_holds_in_a_pickle_under_autocast(backend):
    fb.nn.convert(reader := Parent(square(), linear), **INT8)
    twin, x = pickle.loads(pickle.dumps(reader)), torch.randn(5, 16)
    torch.compiler.reset()
    with torch.autocast("cpu"):
        found = passes(torch.compile(twin, backend=backend, fullgraph=True) if backend else twin, x)
        assert_same(found, passes(Parent(reader.layer, called), x))


@pytest.mark.parametrize("use", [linear, called])
def test_the_weight_keeps_its_identity_and_goes_with_its_model(use):
    def checked(layer, x):
        assert layer.weight is kept() and isinstance(layer.weight, nn.Parameter)
        assert layer.weight.factor == 4
        return use(layer, x)

    # Here `kept` is an empty cell of the function that convert reads.
    fb.nn.convert(Parent(square(), checked), **INT8)
    model = Parent(square(), checked)
    kept, model.layer.weight.factor = weakref.ref(model.layer.weight), 4
    fb.nn.convert(model, **INT8)
    passes(model, torch.randn(5, 16))
    fb.optim.Quantized(torch.optim.AdamW(model.parameters()), state="e4m3:16").step()
    assert type(model.state_dict()["layer.weight"]) is torch.Tensor
    assert type(fb.nn.dequantize(copy.deepcopy(model)).layer.weight) is nn.Parameter
    layer = weakref.ref(model.layer)
    del model
    assert layer() is None


@pytest.mark.parametrize(
    ("name", "read"),
    [
        ("llama", set()),
        ("gpt2", set()),
        ("resnet", set()),
        ("lfm2", {"conv"}),
        ("mamba", {"conv1d", "x_proj", "dt_proj", "out_proj"}),
    ],
)
def test_only_the_weights_that_a_model_names_change_their_class(name, read):
    model = tiny(name, layer_types=["conv"], num_hidden_layers=1) if name == "lfm2" else build(name)
    fb.nn.convert(model, **INT8)
    changed = [key for key, p in model.named_parameters() if type(p) is not nn.Parameter]
    assert {key.split(".")[-2] for key in changed} == read
    assert all(type(p) is nn.Parameter for p in fb.nn.dequantize(model).parameters())


class _StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx, weight, mask):
        return weight * mask

    @staticmethod
    def backward(ctx, gradient):
        return gradient, None


@pytest.mark.parametrize("backend", [None, "aot_eager"])
@pytest.mark.parametrize(
    "options", [INT8, {"weights": "int8:row", "simulate": True}, {"activations": "int8:row"}]
)
def test_a_function_that_returns_the_weight_keeps_its_gradient(options, backend):
    if backend and torch.__version__ < "2.11":
        pytest.skip("this Dynamo drops the subclass of a function's result")

    def use(layer, x):
        return F.linear(x, _StraightThrough.apply(layer.weight, mask))

    mask, x = torch.arange(16) % 2, torch.randn(5, 16)
    fb.nn.convert(reader := Parent(square(), use), **options)
    torch.compiler.reset()
    run = torch.compile(reader, backend=backend, fullgraph=True) if backend else reader
    assert_same(passes(run, x)[2], passes(Parent(reader.layer, called), x)[2])


def test_a_slice_and_joined_weights_are_quantized_as_they_are_multiplied():
    def use(layers, x):
        return F.linear(x, torch.cat([layers[0].weight, layers[1].weight])[4:20])

    reader, x = Parent(nn.ModuleList([square(), square()]), use), torch.randn(5, 16)
    whole = fb.nn.Linear(16, 16, bias=False, **INT8)
    whole.weight.data = torch.cat([each.weight for each in reader.layer]).detach()[4:20]
    fb.nn.convert(reader, **INT8)
    y, of_x, *of_weights = passes(reader, x)
    assert_same((y, of_x, torch.cat(of_weights)[4:20]), passes(whole, x))


@pytest.mark.parametrize(
    "use",
    [
        lambda m, x: x @ m.weight,
        lambda m, x: F.linear(x, m.weight.detach()),
        lambda m, x: F.linear(x, m.weight.clone()),
        lambda m, x: x * (m.weight @ m.weight.T).norm(),
    ],
    ids=["a tied decoder", "detached", "cloned", "a penalty"],
)
def test_any_other_use_reads_the_floats(use):
    reader, x = Parent(square(), use), torch.randn(5, 16)
    expected = reader(x)
    fb.nn.convert(reader, **INT8)
    assert_same(reader(x), expected)


def test_a_pruned_layer_trains():
    fb.nn.convert(layer := square(), **INT8)
    twin, x = copy.deepcopy(layer), torch.randn(5, 16)
    twin.weight.data *= prune.l1_unstructured(layer, "weight", 0.5).weight_mask
    assert_same(passes(Parent(layer, called), x)[:2], passes(twin, x)[:2])


@pytest.mark.parametrize(
    "name",
    [x if x == "mamba" else pytest.param(x, marks=pytest.mark.slow) for x in ARCHITECTURES],
)
def test_each_listed_layer_of_an_architecture_quantizes_its_gradient(name):
    model = build(name).train()
    summary = fb.nn.convert(model, **INT8)
    with fb.nn.statistics(model) as seen:
        y = model(**ARCHITECTURES[name].inputs)
        (y if isinstance(y, torch.Tensor) else y.logits).square().mean().backward()
    assert {*summary.gradients} == {
        key.split("/")[0] for key in seen.by_quantizer() if "gradients" in key
    }


class _Kernel(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight.T

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        return gradient @ weight, gradient.T @ x


class Hider(nn.Module):
    def __init__(self):
        super().__init__()
        self.called, self.read = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x):
        x = checkpoint(self.called, x, use_reentrant=False)
        return (x[:, None] * self.read.weight).sum(-1)


def warnings_of_training(model, width):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            model(torch.randn(4, width, requires_grad=True)).sum().backward()
    return [str(each.message) for each in caught if "trains in floats" in str(each.message)]


@warns
@pytest.mark.parametrize("way", ["eager", "pickled", "compiled"])
def test_a_layer_whose_product_cannot_be_taken_over_is_reported_once(way):
    model = nn.Sequential(collections.OrderedDict(blocks=nn.Sequential(Hider(), Hider())))
    fb.nn.convert(model, **INT8)
    model, graphs = pickle.loads(pickle.dumps(model)) if way == "pickled" else model, []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    for block in model.blocks if way == "compiled" else ():
        block.compile(backend=backend, fullgraph=True)
    said = warnings_of_training(model, 8)
    assert len(said) == 2 and all("skip=['blocks.*.read']" in each for each in said)
    assert len(graphs) == (way == "compiled")


@warns
def test_a_backward_pass_of_the_models_own_is_reported_even_after_an_evaluation():
    reader = Parent(square(), lambda m, x: _Kernel.apply(x, m.weight))
    fb.nn.convert(reader, **INT8)
    with torch.no_grad():
        reader.layer.eval()(torch.randn(4, 16))
    assert len(warnings_of_training(reader, 16)) == 1


def test_tied_layers_in_reentrant_checkpoints_are_not_reported():
    def use(layers, x):
        return checkpoint(
            layers[1], checkpoint(layers[0], x, use_reentrant=True), use_reentrant=True
        )

    model = Parent(nn.ModuleList([square(), square()]), use)
    model.layer[1].weight = model.layer[0].weight
    fb.nn.convert(model, **INT8)
    assert not warnings_of_training(model, 16)


@warns
@pytest.mark.parametrize(("axis", "scheme"), [(0, "e4m3"), (1, "int8:row")])
def test_weights_joined_with_other_settings_or_along_their_inputs_are_reported(axis, scheme):
    def use(layers, x):
        return x @ torch.cat([each.weight.t() for each in layers], 1 - axis)

    model = Parent(nn.ModuleList([nn.Linear(16, 48), nn.Linear(16, 48)]), use)
    fb.nn.convert(model, **INT8)
    model.layer[1].weights = scheme
    assert len(warnings_of_training(model, 16 << axis)) == 2


@pytest.mark.parametrize(
    "change", [lambda model: fb.nn.convert(model, "int8:row", simulate=True), fb.nn.dequantize]
)
def test_a_weight_that_leaves_training_needs_no_call(change):
    model = Hider()
    fb.nn.convert(model, **INT8)
    change(model)
    assert not warnings_of_training(model, 8)
