import pytest
import torch

import fewbits as fb
from reference import sample


def assert_product(y, x, weight, bias=None):
    """Within what float32 sums of K terms and one narrowing allow."""
    x, values = x.double(), weight.dequantize(torch.float32).double()
    bias = torch.zeros(len(values)) if bias is None else bias
    expected, size = x @ values.T + bias, x.abs() @ values.abs().T + bias.abs()
    bound = size * (x.shape[-1] + 4) * 2.0**-24 + expected.abs() * torch.finfo(y.dtype).eps
    assert y.shape == expected.shape
    assert ((y.double() - expected).abs() <= bound).all()


@pytest.mark.parametrize(
    ("scheme", "shape", "columns", "dtype"),
    [
        ("int4:32:zp", (2, 7, 1024), 33, torch.float32),
        ("nvfp4", (1, 256), 70, torch.bfloat16),
        ("int3:5x7", (9, 67), 13, torch.float16),
        ("e4m3", (12,), 6, torch.float64),
    ],
)
def test_products(webgpu, scheme, shape, columns, dtype):
    x, bias = sample(shape).to(dtype), sample(columns, seed=2).to(dtype)
    weight = fb.quantize(sample((columns, shape[-1]), seed=1), scheme)
    y = webgpu.linear(x, weight, bias)
    assert y.dtype == dtype
    assert_product(y, x, weight, bias)


def test_a_weight_is_used_where_it_was_made(webgpu):
    x, bias = sample((5, 64)), sample(24)
    weight = webgpu.quantize(webgpu.upload(sample((24, 64), seed=1)), "int4:32:zp")
    y = webgpu.linear(webgpu.upload(x), weight, webgpu.upload(bias))
    assert_product(y.download(), x, weight.download(), bias)
    assert (webgpu.linear(x.numpy(), weight, bias.numpy()) == y.download().numpy()).all()


def test_transposed_operands(webgpu):
    x, weight = sample((64, 3)).t(), fb.quantize(sample((64, 10), seed=1), "int8:row").t()
    assert_product(webgpu.linear(x, weight), x, weight)


def test_the_longest_rows_are_summed_to_their_end(webgpu):
    x = torch.ones(2, 2**17 - 1)
    assert (webgpu.linear(x, fb.quantize(x, "nf4")) == 2**17 - 1).all()


@pytest.mark.parametrize(("rows", "columns", "depth"), [(0, 3, 8), (2, 0, 8), (2, 3, 0)])
def test_empty(webgpu, rows, columns, depth):
    x, bias = sample((rows, depth)), sample(columns)
    weight = fb.quantize(sample((columns, depth)), "int8:row")
    assert_product(webgpu.linear(x, weight, bias), x, weight, bias)


def test_bad_operands(webgpu):
    x, weight = sample((2, 8)), fb.quantize(sample((3, 8)), "int8")
    long = torch.ones(1, 2**17 + 1)
    for error, message, operands in [
        (TypeError, "weight must be a QuantizedTensor", (x, x)),
        (TypeError, "input is quantized already", (weight, weight)),
        (ValueError, r"\(2, 7\) and weight \(3, 8\)", (x[:, 1:], weight)),
        (ValueError, r"bias has the shape \(8,\)", (x, weight, x[0])),
        (ValueError, "records no gradient", (x.clone().requires_grad_(), weight)),
        (ValueError, "at most 131072", (long, fb.quantize(long, "int8"))),
    ]:
        with pytest.raises(error, match=message):
            webgpu.linear(*operands)
