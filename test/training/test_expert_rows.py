"""Training experts move and pad their rows, and quantize them in the kernel for two forms."""

from unittest import mock

import pytest
import torch

import fewbits as fb
from fewbits._quant import forms
from fewbits.nn._training import products
from models.test_experts import COUNT, KINDS, assert_near, experts, looped, routed
from training.test_recipes import RECIPES

slow = pytest.mark.slow


def _passes(function, layer, x, index, weights):
    """The result, and the gradients of x, of the router's weights and of the parameters."""
    x, weights = x.detach().requires_grad_(), weights.detach().requires_grad_()
    torch.manual_seed(1)
    y = function(x, index, weights)
    gradient = torch.arange(y.numel(), device=y.device).view(y.shape).sin().to(y.dtype)
    return y, *torch.autograd.grad(y, (x, weights, *layer.parameters()), gradient)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "gradients",
    [
        "f32",
        "f32:had16",
        {"*up_proj": "f32:had16", "down_proj": "f32:had4"},
        {"*up_proj": "f32", "down_proj": "f32:had16"},
    ],
    ids=["unpadded", "padded", "padded apart", "half padded"],
)
def test_with_no_rounding_they_train_as_floats_do(kind, gradients, device):
    layer, floats = experts(kind, device), experts(kind, device)
    fb.nn.convert(layer, "f32", gradients=gradients)
    for tokens in (1, 21):
        given = routed(tokens, device, ids=COUNT + 1)
        expected = _passes(lambda *x: looped(floats, *x), floats, *given)
        for ours, theirs in zip(_passes(layer, layer, *given), expected, strict=True):
            assert_near(ours, theirs.double())


@pytest.mark.parametrize("gradients", ["int8:16", {"*up_proj": "int8:8", "down_proj": "int8:16"}])
def test_a_bias_leaves_the_padding_zeros(gradients, device):
    layer, seen = experts("biased", device), []
    fb.nn.convert(layer, "int8:row", lambda x: seen.append(x) or x, gradients=gradients)
    layer(*routed(7, device))
    assert [(len(x) > 21, int(x.any(1).sum())) for x in seen] == [(True, 21)] * 2


def test_the_models_own_code_sees_no_padding(device):
    layer, seen = experts("norm", device), []
    fb.nn.convert(layer, **RECIPES["deepseek"])
    layer.act_fn.register_forward_pre_hook(lambda _, given: seen.append(len(given[0])))
    layer._apply_post_expert_norm = lambda y, ids: seen.append(len(y)) or y
    layer(*routed(7, device))
    assert seen == [21, 21]


@pytest.mark.parametrize(("seed", "is_undone"), [("", False), (":seed1", True)])
def test_only_unlike_rotations_are_undone_for_the_weights_gradient(seed, is_undone, device):
    layer, floats, given = experts(device=device), experts(device=device), routed(21, device)
    fb.nn.convert(layer, "f32", "f32:had16", gradients=f"f32:had16{seed}")
    with mock.patch.object(products, "unrotated", wraps=products.unrotated) as spy:
        found = _passes(layer, layer, *given)
    assert spy.call_count == (0 if is_undone else 4)
    expected = _passes(lambda *x: looped(floats, *x), floats, *given)
    for ours, theirs in zip(found, expected, strict=True):
        assert_near(ours, theirs.double())


@pytest.mark.parametrize("recipe", ["fp8-row", "deepseek"])
def test_no_tokens_give_no_gradient(recipe, device):
    layer = experts("biased", device)
    fb.nn.convert(layer, **RECIPES[recipe])
    y, *gradients = _passes(layer, layer, *routed(0, device))
    assert not len(y) and not any(each.any() for each in gradients)


@slow
@pytest.mark.parametrize("kind", ["plain", "biased"])
@pytest.mark.parametrize("recipe", RECIPES)
def test_the_kernel_gives_and_counts_what_the_general_path_does(kind, recipe, place):
    layer, given = experts(kind, place), routed(21, place, ids=COUNT + 1)
    fb.nn.convert(layer, **RECIPES[recipe])

    def counted():
        with fb.nn.statistics(layer) as seen:
            return _passes(layer, layer, *given), seen

    with mock.patch.object(forms._Plan, "run", autospec=True, side_effect=forms._Plan.run) as spy:
        found, seen = counted()
    assert sorted(call.args[1].dim() for call in spy.call_args_list) == [2] * 4 + [3] * 4
    with mock.patch.object(forms, "has_kernel", lambda x: False):
        general, expected = counted()
    for ours, theirs in zip(found, general, strict=True):
        # A last place may move a code of the second product.
        assert (ours - theirs).norm() <= 1e-2 * theirs.norm()
    ours, theirs = seen.by_quantizer(), expected.by_quantizer()
    assert {k: v["elements"] for k, v in ours.items()} == {
        k: v["elements"] for k, v in theirs.items()
    }
    torch.testing.assert_close(_passes(layer, layer, *given), found, rtol=0, atol=0)


@slow
@pytest.mark.parametrize("recipe", ["fp8-row", "fp8-tensor", "deepseek", "nvfp4"])
def test_they_compile_for_any_number_of_tokens(recipe, place):
    torch.compiler.reset()
    layer = experts("biased", place)
    # A compiler may draw the seeds of the two products in another order.
    fb.nn.convert(layer, **RECIPES[recipe] | {"gradient_rounding": None})
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    for tokens in (16, 21, 50):
        given = routed(tokens, place, ids=COUNT + 1)
        found, expected = (_passes(each, layer, *given) for each in (compiled, layer))
        torch.testing.assert_close(found, expected, rtol=0, atol=0)
