"""QPyTorch's ten functions: its own outputs, and its faults that must not be copied."""

import pytest
import torch

from fewbits.compat import qtorch, quant_cpu, quant_cuda
from reference import assert_same, load_cases

quant = qtorch.quant
NAN, INF = float("nan"), float("inf")
ROUNDINGS = ["nearest", "stochastic"]
CALLS = {
    "fixed": lambda x, rounding: quant.fixed_point_quantize(x, 8, 4, rounding=rounding),
    "float": lambda x, rounding: quant.float_quantize(x, 5, 2, rounding),
    "block": lambda x, rounding: quant.block_quantize(x, 8, -1, rounding),
    "rows": lambda x, rounding: quant.block_quantize(x, 8, 0, rounding),
    "sim": lambda x, rounding: getattr(quant_cuda, f"block_quantize_sim_{rounding}")(x, 8),
}


def outputs(module, case, device):
    result = getattr(module, case["fn"])(case["x"].to(device), *case["args"])
    if "mask" in case:
        assert result[1].dtype == torch.uint8
        assert_same(result[1], case["mask"])
    return result[0] if "mask" in case else result


@pytest.mark.parametrize("case", load_cases("qtorch.npz"), ids=lambda case: case["name"])
def test_vectors(case, backend):
    assert_same(outputs(quant_cuda, case, backend), case["y"], case["x"])
    if not case["name"].startswith("cuda_"):
        assert_same(outputs(quant_cpu, case, backend), case["y"], case["x"])


@pytest.mark.parametrize("case", load_cases("qtorch_cuda.npz"), ids=lambda case: case["name"])
def test_vectors_from_a_gpu(case, backend):
    assert_same(outputs(quant_cuda, case, backend) + 0, case["y"] + 0, case["x"])


def test_each_extension_keeps_its_own_ties(device):
    x = torch.tensor([0.5, 1.5, 2.5, -0.5], device=device)
    away, even = [1, 2, 3, -1], [0, 2, 2, 0]
    assert_same(quant_cuda.fixed_point_quantize_nearest(x, 8, 0, True, False), away)
    assert_same(quant_cpu.fixed_point_quantize_nearest(x, 8, 0, True, False), even)
    assert_same(
        quant.fixed_point_quantize(x, 8, 0, rounding="nearest"), away if x.is_cuda else even
    )


def test_masks_and_blocks(device):
    x = torch.tensor([7.95, 7.97, INF, NAN], device=device)
    y, mask = quant_cuda.fixed_point_quantize_nearest_mask(x, 8, 4, False)
    assert_same(y, [7.9375, 7.9375, 7.9375, NAN])
    assert mask.tolist() == [0, 1, 1, 0]
    x = torch.tensor([7.9, -7.9, 0.5, -0.5, -1.5], device=device)
    assert_same(quant_cuda.block_quantize_nearest(x, 4, -1), [7, -7, 1, 0, -1])
    assert_same(quant_cuda.block_quantize_sim_nearest(x, 4), [8, -8, 1, -1, -2])


def test_widths_that_no_format_has(device):
    x = torch.tensor([0.3, 2.0**40, -(2.0**40), NAN], dtype=torch.float64, device=device)
    y, mask = quant_cuda.fixed_point_quantize_nearest_mask(x, 40, 2, False)
    assert_same(y, [0.25, 2.0**37 - 0.25, -(2.0**37), NAN])
    assert mask.tolist() == [0, 1, 1, 0]
    assert quant.fixed_point_quantize(x[:3], 1, 0, symmetric=True).tolist() == [0, 0, 0]


@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize("exp", [5, 8])
def test_nan_stays(exp, rounding, device):
    x = torch.tensor([0x7FC00000, 0x7FFFFFFF], dtype=torch.int32, device=device).view(torch.float32)
    assert quant.float_quantize(x, exp, 2, rounding).isnan().all()


@pytest.mark.parametrize("rounding", ROUNDINGS)
def test_no_bits_to_drop(rounding, device):
    assert quant.float_quantize(torch.tensor([3.0], device=device), 8, 23, rounding).item() == 3


def test_one_rounding(device):
    under = torch.tensor([2.0**-17 * (1 - 2.0**-24)], device=device)
    assert quant.float_quantize(under, 5, 2, "nearest").item() == 0
    x = torch.tensor([0.5 + 2.0**-24, 2.0**23 + 1], device=device)
    assert quant_cpu.fixed_point_quantize_nearest(x, 30, 0, True, False).tolist() == [1, 2**23 + 1]
    x = torch.randn(2**18, device=device)
    for wl in (8, 16, 22):
        step, most = 2.0 ** (x.abs().max().log2().floor().item() + 2 - wl), 2 ** (wl - 1) - 1
        expected = (x.double() / step + 0.5).floor().clamp(-most, most) * step
        assert_same(quant.block_quantize(x, wl, rounding="nearest"), expected)


@pytest.mark.parametrize("steps", [20001, 2**22 + 1])
def test_values_on_the_grid_never_move(steps, device):
    x = torch.full((2**18,), steps / 4, device=device)
    assert torch.equal(quant.fixed_point_quantize(x, 25, 2), x)


@pytest.mark.parametrize("name", CALLS)
def test_stochastic_rounding_is_unbiased_and_follows_manual_seed(name, device):
    x, draws = torch.full((4, 2**16), 1.3, device=device), []
    for _ in range(2):
        torch.manual_seed(0)
        draws += [CALLS[name](x, "stochastic"), CALLS[name](x, "stochastic")]
    assert torch.equal(draws[0], draws[2])
    assert not torch.equal(draws[0], draws[1])
    below, above = draws[0].unique().tolist()
    assert abs(draws[0].mean().item() - 1.3) < 0.005 * (above - below)


@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize("name", ["fixed", "float", "block", "sim"])
def test_the_sign_of_zero(name, rounding, device):
    y = CALLS[name](torch.tensor([0.0, -0.0, -1e-20, 1.0], device=device), rounding)
    assert_same(y, [0.0, -0.0, -0.0, 1.0] if name == "float" else [0.0, 0.0, 0.0, 1.0])


def test_ends_of_the_range(device):
    def tensor(*values):
        return torch.tensor(values, device=device)

    huge = tensor(2.0**127, -(2.0**126), 2.0**121)
    assert_same(quant.block_quantize(huge, 8, rounding="nearest"), huge)
    tiny = tensor(2.0**-127, 2.0**-129)
    assert_same(quant.block_quantize(tiny, 8, rounding="nearest"), [2.0**-127, 0])
    assert_same(
        quant.fixed_point_quantize(tensor(3e38, -INF), 8, 4, clamp=False), tensor(3e38, -INF)
    )
    for special in (NAN, INF):
        assert quant_cuda.block_quantize_sim_nearest(tensor(1.0, special), 8).isnan().all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: quant.block_quantize(x, 1), "wl is 1"),
        (lambda x: quant.block_quantize(x, 25), "wl is 25"),
        (lambda x: quant.block_quantize(x, 8, dim=1), "axis 1"),
        (lambda x: quant.fixed_point_quantize(x, -1, 0), "wl is -1"),
        (lambda x: quant.float_quantize(x, 5, 24), "man_bits is 24"),
        (lambda x: quant.float_quantize(x, 0, 2), "exp_bits is 0"),
        (lambda x: quant.float_quantize(x, 9, 2), "exp_bits is 9"),
    ],
)
def test_nonsense_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call(torch.ones(2))


def test_the_widest_and_narrowest_blocks():
    x = torch.tensor([1 + 2.0**-22, 0.75])
    assert quant.block_quantize(x, 24, rounding="nearest").tolist() == x.tolist()
    assert quant.block_quantize(x, 2, rounding="nearest").tolist() == [1, 1]


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64], ids=str)
def test_any_float_tensor(name, dtype, device):
    x = torch.randn(6, 10, device=device).bfloat16().to(dtype).t()[::2].requires_grad_()
    y = CALLS[name](x, "nearest")
    assert (y.dtype, y.requires_grad) == (dtype, False)
    assert_same(y, CALLS[name](x.float().contiguous(), "nearest"))
    assert CALLS[name](x[:0], "stochastic").shape == (0, 6)


def test_the_current_stream(cuda):
    x, side = torch.zeros(2**20, device=cuda), torch.cuda.Stream()
    CALLS["block"](x.fill_(0), "nearest")
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(10**8)
        assert (CALLS["block"](x.fill_(3), "nearest") == 3).all()
