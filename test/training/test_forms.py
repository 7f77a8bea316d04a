"""One GPU kernel quantizes a layer's operand and its transpose, with the bits of `quantize`."""

from unittest import mock

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch._functorch.partitioners import min_cut_rematerialization_partition

import fewbits as fb
from fewbits._quant import (
    PROPAGATE,
    REPORT,
    checked_recipe,
    forms,
    packing_of,
    record_kernels,
    tallies,
)
from fewbits._runtime.compiler import compile_kernel
from fewbits.nn._training import shared_inputs
from fewbits.nn._training.matrix_forms import matrix_forms
from fewbits.nn._training.precision import GRADIENTS
from training.passes import passes
from training.test_recipes import RECIPES, assert_near

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def fresh():
    torch.compiler.reset()
    torch.manual_seed(0)


def _matrix(shape, dtype, has_specials):
    """Its rows and its columns each have sizes of their own."""
    generator = torch.Generator().manual_seed(0)
    rows, columns = (torch.randn(size, generator=generator).mul(1.5).exp() for size in shape)
    x = torch.randn(shape, generator=generator) * rows[:, None] * columns
    x[3], x[:, 5], x[7, 7], x[9] = 0, 0, -0.0, x[9] * 1e-20
    if has_specials:
        x[1, 2], x[-1, -1] = torch.nan, -torch.inf
    return x.to(dtype)


def _check(x, schemes, rounding=None, overflow=PROPAGATE, counts=False, largest=None, pads=False):
    recipes = tuple(
        each and checked_recipe("quantize", fb.scheme(each), rounding, overflow, 32, False)
        for each in schemes
    )
    pair = forms.form_pair(recipes, pads, (False, False))
    assert pair.fits(x.shape) and all(map(forms.has_form, filter(None, recipes)))
    seeds = [torch.tensor(seed, device=x.device) for seed in (11, 12)]
    _, made, found = pair.run(x, seeds, None, (0, 1) if counts else None, largest)
    for side, source in enumerate((x.cpu(), x.cpu().mT)):
        if schemes[side] is None:
            assert made[side] is None
            continue
        seed = {"seed": 11 + side} if rounding == "stochastic" else {}
        source = source.contiguous()
        scheme = schemes[side].replace("tensor", "axis0") if x.dim() == 3 else schemes[side]
        q = fb.quantize(source, scheme, rounding=rounding, overflow=overflow, **seed)
        if side and pads:
            _assert_padded(made[side], q, pair.padded_rows(len(x)))
        else:
            for ours, theirs in zip(made[side].present(), q._buffers.present(), strict=True):
                assert torch.equal(ours.cpu(), theirs)
        if counts:
            expected = torch.zeros(5, dtype=torch.float64)
            tallies.count_codes(expected, source, q._packing, q._buffers, rounding)
            assert found[side, [0, 1, 4]].tolist() == expected[[0, 1, 4]].tolist()
            # A block sums its squares in float32.
            torch.testing.assert_close(
                found[side].cpu(), expected, rtol=1e-5, atol=0, equal_nan=True
            )


def _assert_padded(buffers, q, padded_length):
    (lines, length), values = q.shape, torch.tensor(q.scheme.element.values)
    packing = packing_of(q.scheme, (lines, padded_length), (0, 1))
    padded = fb.QuantizedTensor(packing, buffers, q.dtype).cpu()
    assert padded_length % 128 == 0 and torch.equal(padded.codes()[:, :length], q.codes())
    assert not values[padded.codes()[:, length:].long()].any()
    for ours, theirs in zip(padded.scales, q.scales, strict=True):
        ours = ours[..., : theirs.shape[-1]] if theirs.dim() else ours
        torch.testing.assert_close(ours.float(), theirs.float(), rtol=0, atol=0, equal_nan=True)


CASES = [
    (("e4m3:row",) * 2, BF16, None),
    (("nvfp4", "nvfp4:had16"), BF16, "stochastic"),
    *(
        pytest.param(*each, marks=slow)
        for each in [
            (("e5m2:tensor",) * 2, F16, None),
            (("e4m3:128",) * 2, F32, None),
            (("e4m3:128x128",) * 2, BF16, None),
            (("mxfp8",) * 2, BF16, None),
            (("hif8:tensor",) * 2, F32, None),
            ((None, "e2m1:16x16:e4m3:global"), BF16, None),
            (("int8:row", None), F16, None),
        ]
    ),
]


@pytest.mark.parametrize(("schemes", "dtype", "rounding"), CASES)
def test_forms_have_the_bits_of_quantize_and_count_alike(place, schemes, dtype, rounding):
    shape = (144, 176) if place == "cpu" else (1168, 400)
    _check(_matrix(shape, dtype, False).to(place), schemes, rounding, REPORT, counts=True)
    _check(_matrix((16, 48), dtype, True).to(place), schemes, rounding, REPORT, counts=True)


@pytest.mark.parametrize(("schemes", "dtype", "rounding"), CASES)
def test_each_matrix_of_a_stack_has_its_own_scales(place, schemes, dtype, rounding):
    rows, columns = (144, 16) if place == "cpu" else (1168, 400)
    x = _matrix((3 * rows, columns), F32, False).view(3, rows, columns)
    x = (x * torch.tensor([0.01, 1, 0.1]).view(3, 1, 1)).to(place, dtype)
    _check(x, schemes, rounding, REPORT, counts=True)
    x[1, 2, 3] = torch.nan
    _check(x[:2].mT, schemes, rounding, REPORT, counts=True)


@pytest.mark.parametrize(
    ("schemes", "dtype", "rounding"),
    [
        (("e4m3:row",) * 2, BF16, None),
        pytest.param(("nvfp4", "nvfp4:had16"), BF16, "stochastic", marks=slow),
        pytest.param(("e5m2:row", "e5m2:32:had128"), F32, "stochastic", marks=slow),
        pytest.param(("e4m3:64x64",) * 2, BF16, None, marks=slow),
    ],
)
def test_any_number_of_rows_is_padded_in_the_transpose(place, schemes, dtype, rounding):
    for rows in (11, 235, 128):
        x = _matrix((rows, 48), dtype, rows == 11).to(place)
        # What lies past the last row must not be read.
        x = torch.cat([x, torch.full_like(x, 1e9)])[:rows]
        for view in (x, x.t().contiguous().t()):
            _check(view, schemes, rounding, REPORT, counts=True, pads=True)


@slow
def test_a_transposed_strided_or_unaligned_matrix_is_read_rightly(place):
    x = _matrix((32, 49), BF16, False).to(place)
    for view in (x[:, :48], x[:, :48].t().contiguous().t(), x.flatten()[1:513].view(32, 16)):
        _check(view, ("e4m3:row",) * 2, None, REPORT, counts=True)


@slow
def test_hif8_is_looked_up_rightly_on_both_sides_of_every_tie(place):
    # The largest element makes the scale 1.
    ties = (torch.arange(100 * 16, 142 * 16, dtype=torch.int32) << 19).unsqueeze(1)
    x = (ties + torch.tensor([-1, 0, 1], dtype=torch.int32)).view(F32).reshape(-1, 16)
    x = torch.cat([x, -x, torch.full((4, 16), 32768.0)])
    scheme = fb.Scheme("hif8", "tensor", target=32768)
    assert fb.quantize(x, scheme).scale.item() == 1
    _check(x.to(place), (scheme, scheme), None, REPORT, counts=True)


def _layer(recipe, device):
    return fb.nn.Linear(64, 48, device=device, **RECIPES[recipe])


def _seeded_passes(function, layer, x):
    torch.manual_seed(1)
    return passes(function, layer, x)


@slow
@pytest.mark.parametrize("recipe", ["fp8-row", "deepseek", "nvfp4"])
def test_a_layer_gives_what_the_general_path_gives(place, recipe):
    layer, x = _layer(recipe, place), torch.randn(2, 16, 64, device=place)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        found = _seeded_passes(layer, layer, x)
    # The input's transpose is kept with its tokens innermost, as the weight's gradient reads it.
    assert (64, 64 if recipe == "nvfp4" else 128) in [each.shape for each in saved]
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(_seeded_passes(compiled, layer, x), found, rtol=0, atol=0)
    with mock.patch.object(forms, "has_kernel", lambda x: False):
        general = _seeded_passes(layer, layer, x)
    for ours, theirs in zip(found, general, strict=True):
        assert_near(ours, theirs.detach().cpu().double())


_WITHOUT_ZERO = fb.Scheme(fb.Table([each - 7.5 for each in range(16)]), 32)


@slow
@pytest.mark.parametrize(
    ("keywords", "outputs", "is_padded"),
    [
        (RECIPES["fp8-row"], 48, True),
        (RECIPES["deepseek"], 48, True),
        (RECIPES["nvfp4"], 48, True),
        # These rotations do not cancel.
        (RECIPES["mxfp8"] | {"activations": "mxfp8:had32"}, 48, False),
        (
            RECIPES["mxfp8"] | {"activations": "mxfp8:had16", "gradients": "mxfp8:had16:seed1"},
            48,
            False,
        ),
        # The kernel takes only the input.
        (RECIPES["deepseek"], 10, False),
        (
            {"weights": _WITHOUT_ZERO, "activations": _WITHOUT_ZERO, "gradients": _WITHOUT_ZERO},
            48,
            False,
        ),
        (RECIPES["fp8-row"] | {"weights": torch.sign}, 48, True),
    ],
)
def test_any_number_of_tokens_gives_what_the_general_path_gives(
    place, keywords, outputs, is_padded
):
    layer = fb.nn.Linear(64, outputs, device=place, **keywords)
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True, dynamic=True)
    for tokens in (7, 128, 141):
        x, saved = torch.randn(tokens, 64, device=place), []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda t, s=saved: s.append(t) or t, lambda t: t
        ):
            found = _seeded_passes(layer, layer, x)
        assert tokens != 141 or any(t.shape in ((64, 128), (64, 256)) for t in saved) == is_padded
        torch.testing.assert_close(_seeded_passes(compiled, layer, x), found, rtol=0, atol=0)
        with mock.patch.object(forms, "has_kernel", lambda x: False):
            general = _seeded_passes(layer, layer, x)
        for ours, theirs in zip(found, general, strict=True):
            assert_near(ours, theirs.detach().cpu().double())


@slow
@pytest.mark.parametrize("recipe", ["fp8-row", "fp8-tensor", "mxfp8", "nvfp4"])
def test_the_number_of_tokens_may_depend_on_data(place, recipe):
    layer, x = _layer(recipe, place), torch.randn(40, 64, device=place)

    def run(x):
        return layer(x[x[:, 0] > 0])

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        found = _seeded_passes(torch.compile(run, backend="aot_eager", fullgraph=True), layer, x)
    for ours, theirs in zip(found, _seeded_passes(run, layer, x), strict=True):
        assert_near(ours, theirs.detach().cpu().double())


@slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("trace", [torch.jit.trace, lambda *x: torch.export.export(*x).module()])
def test_a_layer_is_exported_without_the_kernel(place, trace):
    layer, (x, other) = _layer("fp8-row", place), torch.randn(2, 21, 64, device=place)
    with torch.no_grad():
        assert_near(trace(layer, (x,))(other), layer(other).cpu().double())


@slow
@pytest.mark.parametrize("target", ["sm_80", "sm_90a"])
def test_the_kernels_stay_in_registers(target, monkeypatch):
    monkeypatch.setattr(forms, "has_kernel", lambda x: True)
    x, seeds = torch.empty(256, 256, dtype=BF16), torch.zeros(6, dtype=torch.int64)
    with record_kernels() as sources:
        for recipe, rows in (("fp8-row", 251), ("nvfp4", 256)):
            text = _layer(recipe, "meta")._settings["weight"].text
            assert matrix_forms(x[:rows], seeds, None, text, GRADIENTS, [1, 0], True)
    found = [compile_kernel(source, target) for source in sources]
    assert [(each.spilled_bytes, each.stack_bytes) for each in found] == [(0, 0)] * 4


class _Block(torch.nn.Module):
    def __init__(self, recipe):
        super().__init__()
        self.gate, self.up, self.down = (torch.nn.Linear(32, 32, bias=False) for _ in range(3))
        fb.nn.convert(self, **RECIPES[recipe])

    def forward(self, x):
        return x + self.down(self.gate(x).sigmoid() * self.up(x))


@slow
@pytest.mark.parametrize("recipe", ["fp8-row", "fp8-tensor"])
def test_the_back_end_fuses_the_sums_of_both_passes_at_any_length(place, recipe, monkeypatch):
    def run_as_it_is(module, inputs, **_):
        return make_boxed_func(module.forward)

    if place == "cpu":
        monkeypatch.setattr("fewbits._torch.backend.compile_fx_inner", run_as_it_is)
    block = _Block(recipe).to(place)
    compiled = torch.compile(block, backend="fewbits", fullgraph=True)
    for length in (8, 16, 24, 5, 71):
        x = torch.randn(2, length, 32, device=place)
        found = passes(compiled, block, x)
        for ours, theirs in zip(found, passes(block, block, x), strict=True):
            assert_near(ours, theirs.detach().cpu().double())
        forward, backward = fb.explain(passes, compiled, block, x).split("a backward graph")
        assert "has a residual" in forward and "has a residual" in backward


@slow
@pytest.mark.parametrize("special", [None, 0.0, torch.nan, -torch.inf])
def test_a_compiler_measures_each_operand_of_tensor_scales_once(place, special):
    graphs = []

    def keep(module, _):
        graphs.append(module.graph)
        return make_boxed_func(module.forward)

    layer = _layer("fp8-tensor", place).bfloat16()
    x = _matrix((32, 64), BF16, False).to(place)
    if special is not None:
        x = x * bool(special)
        x[2, 3] = special
    backend = aot_autograd(fw_compiler=keep, partition_fn=min_cut_rematerialization_partition)
    found = _seeded_passes(torch.compile(layer, backend=backend, fullgraph=True), layer, x)
    expected = _seeded_passes(layer, layer, x)
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)
    # The forward pass measures the input and the weight, and the backward pass only the gradient.
    measured = [g.find_nodes(op="call_function", target=torch.ops.aten.abs.default) for g in graphs]
    assert list(map(len, measured)) == [2, 1]


@slow
@pytest.mark.parametrize("scheme", ["e4m3:tensor", "e2m1:16x16:e4m3:global"])
def test_a_given_largest_magnitude_gives_the_same_bits(place, scheme):
    x = _matrix((48, 32), BF16, False).to(place)
    _check(x, (scheme, scheme), None, REPORT, counts=True, largest=x.abs().max())


def test_a_given_largest_magnitude_spares_the_measuring_pass():
    x = torch.ones(32, 32)
    recipes = (checked_recipe("quantize", fb.scheme("e4m3:tensor"), None, REPORT, 32, False),) * 2
    for largest, kernels in ((None, 2), (x.max(), 1)):
        with record_kernels() as sources:
            forms.form_pair(recipes, False, (False, False)).run(x, [None] * 2, None, None, largest)
        assert len(sources) == kernels


class _Attention(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.ModuleList(torch.nn.Linear(32, n) for n in (32, 16, 16))
        fb.nn.convert(self, **RECIPES["fp8-row"])

    def forward(self, x):
        x = x.sin()
        return torch.cat([layer(x) for layer in self.layers], -1)


def _kept_codes(model, x):
    kept = set()

    def keep(tensor):
        # These are the input, its transpose, and that with its tokens padded.
        if tensor.dtype == torch.uint8 and tensor.shape in ((48, 32), (32, 48), (32, 128)):
            kept.add(tensor.data_ptr())
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        return model(x), kept


@pytest.mark.parametrize("backend", [None, "aot_eager_decomp_partition"])
def test_layers_that_share_an_input_quantize_it_once(backend, device):
    model, x = _Attention().to(device), torch.randn(3, 16, 32, device=device, requires_grad=True)
    run = torch.compile(model, backend=backend, fullgraph=True) if backend else model
    assert len(_kept_codes(run, x)[1]) == 1

    def apart(x):
        return torch.cat([layer(x.sin()) for layer in model.layers], -1)

    assert len(_kept_codes(apart, x)[1]) == 3
    torch.testing.assert_close(passes(run, model, x), passes(apart, model, x))


@slow
@pytest.mark.parametrize("backend", [None, "aot_eager_decomp_partition"])
def test_each_layer_counts_the_input_that_they_quantize_once(backend, place):
    model, x = _Attention().to(place), torch.randn(3, 16, 32, device=place, requires_grad=True)
    run = torch.compile(model, backend=backend, fullgraph=True) if backend else model
    with fb.nn.statistics(model) as seen:
        y, kept = _kept_codes(run, x)
        y.sum().backward()
    assert len(kept) == 1
    with (
        mock.patch.object(forms, "has_kernel", lambda x: False),
        fb.nn.statistics(model) as general,
    ):
        model(x).sum().backward()
    assert len(seen.by_quantizer()) == 18
    for name, numbers in general.by_quantizer().items():
        if "gradients" not in name:
            assert seen.by_quantizer()[name] == pytest.approx(numbers, rel=1e-5)


def test_shared_forms_are_never_stale_and_go_with_their_input(device):
    first, second, third = _Attention().to(device).layers
    leaf = torch.randn(16, 32, device=device, requires_grad=True)

    def check(layer, x):
        found = layer(x)
        with torch.no_grad():
            assert torch.equal(found, layer(x))

    x = leaf * 2
    check(first, x)
    check(second, x.add_(1))
    check(third, x[:8])
    check(first, x[8:])
    second.activations = "int8:row"
    check(second, x[8:])
    # No version shows these writes.
    x.data.mul_(3)
    check(second, x[8:])
    check(first, leaf)
    leaf.data.mul_(3)
    check(third, leaf)
    # A frozen float layer keeps no input, so torch allows such a write after it.
    check(first.requires_grad_(False), x)
    x.data.mul_(3)
    check(third.requires_grad_(False), x)
    check(second, x)
    assert shared_inputs._latest is not None
    del x
    assert shared_inputs._latest is None
