"""Where tensor cores cannot read a recipe's codes, the two-form kernel writes 16-bit values."""

from unittest import mock

import pytest
import torch

import fewbits as fb
from fewbits._quant import REPORT, checked_recipe, forms
from fewbits._quant.widening import widened
from fewbits.nn._training import operands
from training.passes import passes
from training.test_forms import BF16, F16, F32, _matrix
from training.test_recipes import RECIPES, assert_near

slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("scheme", "wide"),
    [
        ("mxfp8", "bf16"),
        ("mxfp4:had32:seed3", "bf16:had32:seed3"),
        ("mxint8", "bf16"),
        ("nvfp4", "f16:tensor"),
        ("e2m1:16x16:e4m3:global", "f16:tensor"),
        ("hif8:tensor", "f16:tensor"),
        # Tensor cores read these as they are.
        *((each, None) for each in ("e4m3:tensor", "int4:tensor", "e4m3:128:e8m0")),
        # These have too many bits, too wide a range, or too many scales.
        *((each, None) for each in ("int8:32:e4m3", "e4m3:32", "e6m1:tensor", "hif8:row")),
    ],
)
def test_which_schemes_are_widened(scheme, wide):
    assert widened(fb.scheme(scheme)) == (wide and fb.scheme(wide))


def _check(x, schemes, rounding):
    """The widened forms must have the values of `quantize`, and count as the codes do."""
    recipes = tuple(
        checked_recipe("quantize", fb.scheme(each), rounding, REPORT, 32, False) for each in schemes
    )
    seeds = [torch.tensor(seed, device=x.device) for seed in (11, 12)]
    wide, narrow = (
        forms.form_pair(recipes, True, (widens,) * 2).run(x, seeds, None, (0, 1))
        for widens in (True, False)
    )
    torch.testing.assert_close(wide.new_tallies, narrow.new_tallies, equal_nan=True)
    for side, source in enumerate((x.cpu(), x.cpu().t().contiguous())):
        seed = {"seed": 11 + side} if rounding else {}
        q = fb.quantize(source, schemes[side], rounding=rounding, overflow=REPORT, **seed)
        expected = fb.QuantizedTensor(q._packing.unrotated, q._buffers, F32).dequantize()
        found = fb.QuantizedTensor(wide.packings[side].unrotated, wide.buffers[side], F32)
        found = found.cpu().dequantize().t() if side else found.cpu().dequantize()
        assert not found[:, source.shape[1] :].nan_to_num().any()
        # The two scales multiply in another order, and bfloat16 ends at 2^-133.
        torch.testing.assert_close(
            found[:, : source.shape[1]], expected, rtol=2**-22, atol=2**-133, equal_nan=True
        )


@pytest.mark.parametrize(
    ("schemes", "dtype", "rounding"),
    [
        (("nvfp4", "nvfp4:had16"), BF16, "stochastic"),
        pytest.param(("mxfp8:rceil",) * 2, BF16, None, marks=slow),
        pytest.param(("e5m2:32:e8m0",) * 2, F32, "stochastic", marks=slow),
        pytest.param(("mxint8",) * 2, F16, None, marks=slow),
        pytest.param(("hif8:tensor",) * 2, F32, None, marks=slow),
        pytest.param(("e2m1:16x16:e4m3:global",) * 2, BF16, None, marks=slow),
    ],
)
def test_widened_forms_have_the_values_of_quantize(place, schemes, dtype, rounding):
    shape = (139, 48) if place == "cpu" else (1163, 400)
    _check(_matrix(shape, dtype, False).to(place), schemes, rounding)
    _check(_matrix((128, 16), dtype, True).to(place).t().contiguous().t(), schemes, rounding)


@slow
def test_a_finite_value_stays_finite(place):
    x = torch.full((16, 32), torch.finfo(BF16).max, dtype=BF16, device=place)
    recipe = checked_recipe("quantize", fb.scheme("mxfp8:rceil"), None, REPORT, 32, False)
    found = forms.form_pair((recipe, None), False, (True, False)).run(x, [None] * 2, None, None)
    assert torch.equal(found.buffers[0].codes.view(BF16), x)


@slow
@pytest.mark.parametrize(
    ("keywords", "is_widened"),
    [
        *((RECIPES[name], True) for name in ("mxfp8", "hif8", "nvfp4")),
        (RECIPES["fp8-tensor"], False),
        (RECIPES["mxfp8"] | {"weights": "nvfp4"}, False),
        (RECIPES["mxfp8"] | {"gradients": None}, False),
        (RECIPES["mxfp8"] | {"accumulator": fb.TensorCore("b200")}, False),
    ],
)
def test_a_layer_keeps_codes_and_gives_what_codes_give(place, keywords, is_widened):
    layer = fb.nn.Linear(64, 96, device=place, **keywords)
    text, x, saved = layer._settings["weight"].text, torch.randn(128, 64, device=place), []
    (weight,) = operands.Operands(text, "matrices", (None,) * 3, None).forms(1, layer.weight, [1])
    assert (weight.scheme.element.bits == 16) == is_widened
    torch.manual_seed(1)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        found = passes(layer, layer, x)
    assert sum(t.nbytes for t in saved if t.dtype == torch.uint8) < 1.1 * x.numel()
    with torch.no_grad():
        assert torch.equal(layer(x), found[0])
    torch.manual_seed(1)
    with mock.patch.object(forms, "has_kernel", lambda x: False):
        general = passes(layer, layer, x)
    for ours, theirs in zip(found, general, strict=True):
        assert_near(ours, theirs.detach().cpu().double())


@slow
def test_a_layer_that_needs_codes_shares_no_widened_input(place):
    recipe = dict.fromkeys(("weights", "activations", "gradients"), "nvfp4")
    widening = fb.nn.Linear(64, 24, device=place, **recipe)
    layer = fb.nn.Linear(64, 32, device=place, accumulator=fb.TensorCore("b200"), **recipe)
    x = torch.randn(32, 64, device=place, requires_grad=True)
    alone, shared = layer(x * 1), x * 1
    widening(shared)
    assert torch.equal(layer(shared), alone)
