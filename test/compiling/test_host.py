"""Under torch.compile, a layer hands over plain buffers, and still follows its weight."""

import copy

import pytest
import torch
from torch import nn
from torch._dynamo.eval_frame import _debug_get_cache_entry_list
from torch._dynamo.testing import CompileCounter
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.pytorch_utils import Conv1D

import fewbits as fb
from tiny_models import TOKENS, tiny

LAYERS = {
    "linear": (lambda: nn.Linear(32, 16), (3, 32)),
    "conv": (lambda: nn.Conv2d(32, 16, 3), (2, 32, 5, 5)),
    "transposed": (lambda: nn.ConvTranspose1d(32, 16, 3), (2, 32, 5)),
    "gpt2": (lambda: Conv1D(16, 32), (2, 3, 32)),
}


def converted(name="linear", weights="int4:32", activations=None):
    layer = LAYERS[name][0]()
    fb.nn.convert(layer, weights, activations)
    return layer, torch.randn(LAYERS[name][1])


def graph_inputs(function, *arguments, **options):
    """Returns each input of Dynamo's graph, and whether a CUDA graph would read it in place."""
    found = []

    def backend(module, inputs):
        for node, x in zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True):
            notes = node.meta.get("tensor_dict", {})
            found.append((x, "_dynamo_static_input_type" in notes))
        return module

    with torch.no_grad():
        y = torch.compile(function, backend=backend, fullgraph=True, **options)(*arguments)
    return y, found


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_graph_takes_plain_tensors_that_stay_in_place(name, dynamic):
    layer, x = converted(name, "int4:32:zp", "uint8:zp")
    fb.nn.calibrate(layer, [x])
    y, inputs = graph_inputs(lambda x: layer(x), x, dynamic=dynamic)
    torch.testing.assert_close(y, layer(x), rtol=1e-6, atol=1e-6)
    own = [
        (each, is_static) for each, is_static in inputs if torch.is_tensor(each) and each is not x
    ]
    # These are three buffers, the bias, and the input's scale and zero point.
    assert [is_static for _, is_static in own] == [True] * 6
    assert not any(isinstance(each, fb.QuantizedTensor) for each, _ in own)


def test_experts_hand_over_plain_tensors_too():
    model = tiny("mixtral")
    fb.nn.convert(model, "mxfp4", "e4m3:row", skip=[nn.Embedding])
    _, inputs = graph_inputs(lambda tokens: model(tokens).logits, TOKENS)
    assert any(x.dtype == torch.uint8 and x.dim() == 3 for x, _ in inputs)
    assert not any(isinstance(x, fb.QuantizedTensor) for x, _ in inputs)


def test_more_layers_add_no_guard_in_python():
    def python_guards(count):
        model = nn.Sequential(*(nn.Linear(32, 32) for _ in range(count)))
        fb.nn.convert(model, "e4m3:row", "e4m3:row")

        def run(x):
            return model(x)

        torch.compiler.reset()
        graph_inputs(run, torch.randn(1, 32))
        (entry,) = _debug_get_cache_entry_list(run.__code__)
        return str(entry.guard_manager).count("LAMBDA_GUARD")

    assert python_guards(6) == python_guards(2)


def other_weight(scheme):
    return fb.quantize(torch.randn(16, 32), scheme)


def parameter(scheme):
    return nn.Parameter(other_weight(scheme), requires_grad=False)


CHANGES = {
    "a new parameter": lambda layer: setattr(layer, "weight", parameter("int4:32")),
    "as accelerate does it": lambda layer: layer._parameters.update(weight=parameter("nvfp4")),
    "floats again": lambda layer: setattr(layer, "weight", nn.Parameter(torch.randn(16, 32))),
    "new data": lambda layer: setattr(layer.weight, "data", torch.randn(16, 32)),
    "a copy": lambda layer: layer.weight.copy_(other_weight("int4:32")),
    "a copy in another scheme": lambda layer: layer.weight.copy_(other_weight("mxfp8")),
    "a swap": lambda layer: torch.utils.swap_tensors(layer.weight, parameter("int8:row")),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_compiled_layer_follows_its_weight(change):
    layer, x = converted()
    fast = torch.compile(lambda x: layer(x), backend="eager", fullgraph=True)
    with torch.no_grad():
        before = fast(x)
        CHANGES[change](layer)
        assert torch.equal(fast(x), layer(x)) and not torch.equal(layer(x), before)


def test_a_weight_that_compiled_code_replaces_is_the_one_that_it_multiplies():
    layer, x = converted()
    other = parameter("nvfp4")

    def through_functional_call(x):
        return torch.func.functional_call(layer, {"weight": other}, x), layer(x)

    def by_hand(x):
        layer._parameters["weight"] = other
        return layer(x)

    own, expected = layer(x), fb.linear(x, other, layer.bias)
    found = torch.compile(through_functional_call, backend="aot_eager", fullgraph=True)(x)
    assert torch.equal(found[0], expected) and torch.equal(found[1], own)
    assert torch.equal(torch.compile(by_hand, backend="aot_eager", fullgraph=True)(x), expected)


def test_layers_with_their_own_weights_and_scales_share_compiled_code():
    counter, layers = CompileCounter(), [converted(activations="uint8:zp") for _ in range(3)]
    fast = torch.compile(lambda layer, x: layer(x), backend=counter, fullgraph=True)
    for layer, x in layers:
        fb.nn.calibrate(layer, [x])
        assert torch.equal(fast(layer, x), layer(x))
    assert counter.frame_count == 1


def test_calibrating_one_layer_leaves_another_with_equal_scales_alone():
    layer, x = converted(activations="int8")
    fb.nn.calibrate(layer, [x])
    twin, expected = copy.deepcopy(layer), layer(x)
    fb.nn.calibrate(twin, [50 * x])
    fast = torch.compile(lambda x: (layer(x), twin(x)), backend="eager", fullgraph=True)
    assert torch.equal(fast(x)[0], expected) and torch.equal(fast(x)[1], twin(x))


def test_modes_and_the_profiler_still_see_the_operator():
    class Recording(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            seen.append((operator, args))
            return operator(*args, **kwargs or {})

    (layer, x), seen = converted(), []
    with torch.no_grad():
        with Recording():
            layer(x)
        (arguments,) = [args for each, args in seen if each is torch.ops.fewbits._product.default]
        with torch.profiler.profile() as profile:
            (y,) = torch.ops.fewbits._product.default(*arguments)
        assert torch.equal(y, torch.ops.fewbits._product.default(*arguments)[0])
    assert "fewbits::_product" in [each.name for each in profile.events()]
