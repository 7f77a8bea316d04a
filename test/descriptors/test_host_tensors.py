"""The fills, comparisons and host references, on plain, float8 and quantized tensors."""

import math
import zlib

import ml_dtypes
import numpy as np
import pytest
import torch
import torch.nn.functional as F

import fewbits as fb
from fewbits.conv import Conv2dProblemSize, Operator
from fewbits.test import assert_within, equals, fill, fill_random, to_tensor
from fewbits.test.conv import host as conv_host
from fewbits.test.gemm.host import gemm, gemm_saturate
from without_memory import each_maker, refused

FLOAT8 = ["float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz"]
E4M3 = torch.float8_e4m3fn
SCHEMES = ["int8:row", "int4:32:zp", "nvfp4", "e4m3", "q4_0"]


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def exact(x):
    return (x.dequantize(torch.float64) if isinstance(x, fb.QuantizedTensor) else x.double()).cpu()


@pytest.mark.parametrize("name", FLOAT8)
def test_every_float8_code_and_tie_agrees_with_ml_dtypes(name, device):
    ours, theirs = getattr(torch, name), getattr(ml_dtypes, name)
    codes = torch.arange(256, dtype=torch.uint8)
    values = codes.numpy().view(theirs).astype(np.float64)
    np.testing.assert_array_equal(to_tensor(codes.to(device).view(ours)), values)

    finite = np.unique(values[np.isfinite(values)])
    ties = (finite[1:] + finite[:-1]) / 2
    given = np.concatenate([ties, finite, 1.03 * finite, 3 * finite, [math.inf, math.nan]])
    given = given.astype(np.float32)
    x = torch.empty(len(given), dtype=ours, device=device)
    fill(x, given)
    np.testing.assert_array_equal(exact(x), given.astype(theirs).astype(np.float64))

    # By way of float32, these would become ties.
    x = torch.empty(len(ties), dtype=ours, device=device)
    for toward, neighbours in ((math.inf, finite[1:]), (-math.inf, finite[:-1])):
        fill(x, np.nextafter(ties, toward))
        np.testing.assert_array_equal(exact(x), neighbours)


def test_a_strided_tensor_is_filled_and_its_gaps_are_left(device):
    whole = torch.full((4, 3, 6), 9, dtype=torch.int8, device=device)
    fill(whole[1:, :, ::2].transpose(0, 2), [2.5, -300, 3.5])
    expected = torch.full((4, 3, 6), 9, dtype=torch.int8)
    expected[1:, :, ::2] = torch.tensor([2, -128, 4]).view(3, 1, 1)
    assert torch.equal(whole.cpu(), expected)
    assert torch.equal(to_tensor(whole.mT), expected.mT.long())


@pytest.mark.parametrize("shape", [(), (0,), (3, 0), (5,), (2, 0, 3), (1, 2, 1, 2, 1, 2)], ids=str)
@pytest.mark.parametrize("kind", [torch.uint16, torch.bfloat16, torch.complex64, E4M3], ids=str)
def test_any_rank_and_no_elements(shape, kind):
    x = torch.empty(shape, dtype=kind)
    fill_random(x)
    fill(x, 3)
    assert to_tensor(x).shape == shape and (to_tensor(x).numpy() == 3).all()
    assert equals(x, x.clone())
    assert_within(x, torch.full(shape, 3))


@pytest.mark.parametrize("kind", [torch.int8, torch.float16, torch.complex64], ids=str)
def test_a_tensor_gets_the_random_values_of_a_view(kind, device):
    memory = torch.zeros(5, 7, dtype=kind)
    view = fb.get_tensor_ref(memory, kind, fb.RowMajor(7)).view((5, 7))
    x = torch.zeros(7, 5, dtype=kind, device=device).t()
    fill_random(view, seed=3)
    assert not equals(x, view)
    fill_random(x, seed=3)
    assert torch.equal(x.cpu(), memory) and equals(x, view)
    fill(x, 0)
    fill(x, view)
    assert torch.equal(x.cpu(), memory)


@pytest.mark.parametrize(
    ("x", "lowest", "highest"),
    [
        (torch.empty(4096, dtype=E4M3), -1, 1),
        (torch.empty(4096, dtype=torch.float8_e8m0fnu), 0, 1),
        (fb.quantize(torch.zeros(4096), "int4:none"), -8, 7),
        (fb.quantize(torch.zeros(4096), "int8:32"), -1, 1),
        (fb.quantize(torch.zeros(4096), "uint8:32"), 0, 1),
    ],
    ids=["e4m3", "e8m0", "int4", "int8:32", "uint8:32"],
)
def test_random_values_cover_the_usual_range(x, lowest, highest):
    fill_random(x)
    assert [*map(float, exact(x).aminmax())] == pytest.approx([lowest, highest], abs=0.01)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_quantized_tensor_is_filled_as_quantize_would(scheme, device):
    x, q = randn(6, 64), fb.quantize(torch.zeros(6, 64, device=device), scheme)
    expected = fb.quantize(x, scheme)
    assert not equals(q, expected)
    fill(q, x)
    assert torch.equal(to_tensor(q), exact(expected))
    assert equals(q, expected) and equals(exact(expected), q)
    assert_within(q, expected)
    with pytest.raises(AssertionError, match="elements are wrong"):
        assert_within(q, x)
    fill(q.t(), 2 * x.t())
    assert torch.equal(exact(q), exact(fb.quantize(2 * x, scheme)))


def test_float8_tensors_are_compared_as_numbers():
    x = torch.tensor([0.0, 1.5, 448]).to(E4M3)
    assert equals(x, torch.tensor([-0.0, 1.5, 448]).to(E4M3))
    assert not equals(x, x[:2])
    with pytest.raises(AssertionError, match=r"at \(1,\), is 1.5 where 1.75"):
        assert_within(x, torch.tensor([0, 1.75, 448]), 0.125)
    with pytest.raises(TypeError, match="e4m3 and f32"):
        equals(x, x.float())


@pytest.mark.parametrize(
    ("x", "error", "message"),
    [
        ([1.0], TypeError, r"view is \[1.0\]; it must be a tensor or a tensor view"),
        (torch.zeros(2, dtype=torch.bool), TypeError, "view is torch.bool"),
        (torch.empty(2, dtype=torch.float4_e2m1fn_x2), TypeError, "view is torch.float4"),
        (torch.zeros(1).expand(3), ValueError, "view has elements that share memory"),
        (torch.zeros(2, requires_grad=True), ValueError, "view requires a gradient"),
    ],
    ids=["list", "bool", "float4", "expanded", "gradient"],
)
def test_what_cannot_be_filled_is_refused(x, error, message):
    with pytest.raises(error, match=f"fill: {message}"):
        fill(x, 1)
    with pytest.raises(error, match=f"fill_random: {message}"):
        fill_random(x)


@each_maker
def test_a_tensor_without_memory_is_refused(make):
    for use in (to_tensor, fill_random, conv_host.TensorHash):
        with refused():
            use(make())


@pytest.mark.parametrize("kind", [torch.float64, torch.bfloat16, E4M3, *SCHEMES], ids=str)
def test_gemm_agrees_with_float64(kind, device):
    def operand(rows, seed):
        x = randn(rows, 64, seed=seed).to(device)
        return fb.quantize(x, kind) if isinstance(kind, str) else x.to(kind)

    a, b, c = operand(5, 1), operand(7, 2).t(), randn(5, 14).to(device)[:, ::2]
    d = torch.empty(7, 5, dtype=torch.float64, device=device).t()
    gemm((5, 7, 64), 0.5, a, b, -2, c, d, accumulator=torch.float64)
    expected = 0.5 * exact(a) @ exact(b) - 2 * exact(c)
    torch.testing.assert_close(d.cpu(), expected, rtol=0, atol=1e-13)


def test_gemm_rounds_to_each_kind_of_result():
    a, b = torch.tensor([[3], [100]], dtype=torch.int8), torch.tensor([[7, -5]], dtype=torch.int8)
    for reference, kind, expected in [
        (gemm, torch.int8, [[21, -15], [-68, 12]]),
        (gemm_saturate, torch.int8, [[21, -15], [127, -128]]),
        (gemm, E4M3, [[20, -15], [math.nan, math.nan]]),
        (gemm_saturate, E4M3, [[20, -15], [448, -448]]),
    ]:
        d = torch.empty(2, 2, dtype=kind)
        reference((2, 2, 1), 1, a, b, 0, None, d)
        np.testing.assert_array_equal(exact(d), expected)
    q = fb.quantize(torch.zeros(2, 2), "int4:row")
    gemm((2, 2, 1), 1, a, b, 0, None, q)
    assert q.dequantize().tolist() == [[21, -15], [700, -500]]


def test_gemm_takes_empty_tensors_and_a_result_that_is_an_operand():
    d = torch.ones(2, 3)
    gemm((2, 3, 0), 1, torch.empty(2, 0), torch.empty(0, 3), 4, d, d)
    assert d.tolist() == [[4] * 3] * 2
    gemm((0, 3, 2), 1, torch.empty(0, 2), d, 0, None, torch.empty(0, 3))
    x = torch.tensor([[1.0, 2], [3, 4]])
    gemm((2, 2, 2), 1, x, x.t(), 0, None, x)
    assert x.tolist() == [[5, 11], [11, 25]]


@pytest.mark.parametrize("kind", [torch.float16, E4M3, "int8:axis0"], ids=str)
def test_conv2d_takes_torchs_axes(kind, device):
    def operand(x):
        return fb.quantize(x.to(device), kind) if isinstance(kind, str) else x.to(device).to(kind)

    problem = Conv2dProblemSize((2, 7, 6, 4), (6, 3, 2, 2), (1, 0), (2, 1), groups=2)
    x, w, g = (operand(randn(*shape)) for shape in [(2, 4, 7, 6), (6, 2, 3, 2), (2, 6, 4, 5)])
    leaves = [exact(each).requires_grad_() for each in (x, w)]
    y = F.conv2d(*leaves, stride=(2, 1), padding=(1, 0), groups=2)
    dx, dw = torch.autograd.grad(y, leaves, exact(g))
    for operator, a, b, expected in [
        (Operator.fprop, x, w, y.detach()),
        (Operator.dgrad, g, w, dx),
        (Operator.wgrad, g, x, dw),
    ]:
        d = torch.ones_like(expected, device=device)
        conv_host.conv2d(operator, problem, a, b, d, d, beta=3, accumulator=torch.float64)
        torch.testing.assert_close(d.cpu(), expected + 3, rtol=0, atol=1e-13)
    with pytest.raises(ValueError, match=r"A has shape \(2, 7, 6, 4\), but \(2, 4, 7, 6\)"):
        conv_host.conv2d(Operator.fprop, problem, torch.zeros(2, 7, 6, 4), w, None, y.detach())


def test_hashes_and_keys_of_tensors():
    x = randn(3, 5).t()
    assert conv_host.TensorHash(x) == zlib.crc32(x.numpy().tobytes())
    assert conv_host.TensorHash(x.to(E4M3)) == zlib.crc32(
        x.numpy().astype(ml_dtypes.float8_e4m3fn).tobytes()
    )
    one, problem = torch.ones(1, 1, 1, 1), Conv2dProblemSize((1, 1, 1, 1), (1, 1, 1, 1))
    operands = one, one.to(E4M3), fb.quantize(one, "int8:axis0")
    key = conv_host.CreateCachedConv2dTestKey(Operator.fprop, problem, 1, 0, *operands)
    assert key.types == "f32:TensorNHWC e4m3:TensorNHWC int8:axis0:TensorNHWC"
