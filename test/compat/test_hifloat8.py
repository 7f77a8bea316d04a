"""HiFloat8's packages: their own outputs, and their faults that must not be copied."""

import copy
from unittest import mock

import en_dtypes
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fewbits._quant import native, portable
from fewbits.compat.quant_cy import (
    QLinear,
    QType,
    quant_dequant_float,
    quant_func,
    quant_slide_window,
    utils,
)
from fewbits.compat.quant_cy.layers.QConv import QConv2d
from fewbits.compat.quant_cy.layers.QSLinear import QSLinear
from fewbits.compat.quant_cy.layers.SLinear import SLinear
from reference import assert_same, every_value, load_cases

HIF8, INF = QType("hif8"), float("inf")
BOTH_PATHS = pytest.mark.parametrize("force_py", [False, True])


@np.errstate(all="ignore")
def rounded(x):
    values = x.detach().float().cpu().numpy().astype(en_dtypes.hifloat8).astype(np.float32)
    return torch.from_numpy(values).to(x)


@BOTH_PATHS
@pytest.mark.parametrize("case", load_cases("hif8.npz"), ids=lambda case: case["name"])
def test_vectors(case, force_py, backend):
    Q = QType(case["args"][0]).dim(case["args"][1])
    assert_same(quant_dequant_float(case["x"].to(backend), Q, force_py, True), case["y"], case["x"])


@pytest.mark.parametrize(("force_py", "path"), [(False, native), (True, portable)])
def test_which_path_runs(force_py, path):
    with mock.patch.object(path, "fake_quantize", wraps=path.fake_quantize) as spy:
        quant_dequant_float(torch.ones(3), HIF8, force_py)
    spy.assert_called_once()


@BOTH_PATHS
def test_the_range(force_py, device):
    x = torch.tensor([40960, 1e6, 1e-10, INF, -1e-20, 2.0**-23, -(2.0**-23)], device=device)
    expected = [INF, INF, 0, INF, 0, 2.0**-22, -(2.0**-22)]
    assert_same(quant_dequant_float(x, HIF8, force_py), expected)


@BOTH_PATHS
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_every_half(dtype, force_py, device):
    x = every_value(dtype).to(device)
    y = quant_dequant_float(x, HIF8, force_py, ignored=1)
    assert y.dtype == dtype
    assert_same(y, rounded(x), x)


def test_arguments():
    x = torch.tensor(1.1)
    assert [quant_dequant_float(x, QType(name)) for name in ("fp16", "bf16", "fp32")] == [x] * 3
    assert quant_dequant_float(x, HIF8).tolist() == 1.125
    under_a_tie = torch.tensor(1.0625 - 2.0**-40, dtype=torch.float64)
    assert [quant_dequant_float(under_a_tie, HIF8, force_fp32=f) for f in (False, True)] == [
        1,
        1.125,
    ]
    with pytest.raises(TypeError, match="int64"):
        quant_dequant_float(x.long(), HIF8)
    assert (repr(HIF8.dim(0)), HIF8.q_dim) == ("QType: hif8   Dim: 0  ExpOffset: 0", -1)
    with pytest.raises(ValueError, match="HIF8"):
        QType("HIF8")


@pytest.mark.parametrize(
    "call", [lambda: utils.register_record_hooks(None), lambda: QLinear(1, 1).compute_err()]
)
def test_what_is_left_out_names_the_nearest_scheme(call):
    with pytest.raises(NotImplementedError, match="hif8"):
        call()


def test_gradients_and_windows(device):
    x = torch.randn(2, 6, 5, device=device, requires_grad=True)
    assert not quant_dequant_float(x, HIF8).requires_grad
    assert (torch.autograd.grad(quant_func(x, HIF8).sum(), x)[0] == 1).all()
    for options, rows, columns in (
        ({"win_size": 2}, 4, 5),
        ({"qdim": 2, "win_size": 2}, 6, 3),
        ({"win_size": (1, 2)}, 5, 3),
        ({}, 0, 0),
    ):
        y, expected = x * 1, x.detach().clone()
        expected[:, :rows, :columns] = rounded(x)[:, :rows, :columns]
        assert_same(quant_slide_window(y, HIF8, **options), expected)
        assert_same(y, expected)
        assert (torch.autograd.grad(y.sum(), x)[0] == 1).all()


def without_smallest(x, count):
    return x.masked_fill(x.abs() <= x.abs().sort().values[..., count - 1 : count], 0)


@pytest.mark.parametrize("quant_grad", [True, False])
@pytest.mark.parametrize(
    ("make", "shape", "operation", "prepare"),
    [
        (lambda: QLinear(8, 4), (3, 5, 8), F.linear, rounded),
        (lambda: QLinear(8, 4), (8,), F.linear, rounded),
        (
            lambda: QSLinear(8, 4, sparse_ratio=0.3),
            (3, 8),
            F.linear,
            lambda x: without_smallest(rounded(x), 2),
        ),
        (
            lambda: QConv2d(4, 6, 3, 1, 1, 1, 2),
            (2, 4, 5, 5),
            lambda *a: F.conv2d(*a, 1, 1, 1, 2),
            rounded,
        ),
    ],
)
def test_layers(make, shape, operation, prepare, quant_grad, device):
    layer = make().to(device, torch.float64)
    x = torch.randn(shape, device=device).double().requires_grad_()
    with pytest.raises(AssertionError, match="assign_qparams"):
        layer(x)
    layer.assign_qparams("hif8")
    layer.set_quant_grad(quant_grad)
    layer = copy.deepcopy(layer)
    operands = [
        t.requires_grad_() for t in (prepare(x), rounded(layer.weight), layer.bias.detach().clone())
    ]
    y, expected = layer(x), operation(*operands)
    assert_same(y, expected)
    incoming = torch.randn_like(y)
    of_bias = torch.autograd.grad(expected, operands[2], incoming, retain_graph=True)
    of_others = torch.autograd.grad(
        expected, operands[:2], rounded(incoming) if quant_grad else incoming
    )
    found = torch.autograd.grad(y.mul_(1), (x, layer.weight, layer.bias), incoming)
    torch.testing.assert_close(found, (*of_others, *of_bias), rtol=1e-13, atol=1e-13)


def test_a_rounded_output_keeps_its_gradient():
    layer, plain, x = QLinear(8, 4), nn.Linear(8, 4).double(), torch.randn(3, 8).double()
    layer.transfer(plain)
    layer.assign_qparams(HIF8)
    layer.set_quant_output(True)
    y = copy.deepcopy(layer)(x.requires_grad_())
    assert_same(y, rounded(F.linear(rounded(x), rounded(plain.weight), plain.bias)))
    assert_same(torch.autograd.grad(y.sum(), x)[0], rounded(plain.weight).sum(0).expand(3, 8))


def test_sparse_layers_leave_their_input():
    layer, x = SLinear(8, 4, sparse_ratio=0.5), torch.randn(3, 8)
    before = x.clone()
    assert_same(layer(x), F.linear(without_smallest(before, 4), layer.weight, layer.bias))
    assert torch.equal(x, before)


def test_a_convolution_casts_to_a_plain_type():
    layer, x = QConv2d(2, 2, 1, 1, 0, 1, 1), torch.randn(1, 2, 3, 3)
    layer.assign_qparams("bf16")
    assert_same(layer(x), F.conv2d(x.bfloat16(), layer.weight.bfloat16(), layer.bias.bfloat16()))


def test_replacing_keeps_padding_ties_and_frozen_weights():
    conv = nn.Conv2d(2, 2, 3, padding=1, padding_mode="reflect", bias=False)
    model = nn.Sequential(conv, nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4)).eval()
    model[2].weight = model[1].weight.requires_grad_(False)
    utils.replace_linear(model, "fp32", exclude_layers=["3"])
    utils.replace_conv2d(model, HIF8, quant_grad=False)
    utils.assign_qparams(model, "hif8", "hif8")
    utils.set_fastforward(model)
    assert [type(layer) for layer in model] == [QConv2d, QLinear, QLinear, nn.Linear]
    assert model[1].weight is model[2].weight
    assert not (model[1].weight.requires_grad or model[1].training)
    assert model[1].qparams.desc == "hif8"
    x = torch.randn(1, 2, 4, 4)
    assert_same(model[0](x), F.conv2d(F.pad(rounded(x), [1] * 4, "reflect"), rounded(conv.weight)))
    with pytest.raises(KeyError, match="'2'"):
        utils.replace_sparse_linear(model, {"1": 0.5})
    assert type(model[1]) is QLinear
    utils.replace_sparse_quant_linear(model, "hif8", calibration_dict={"1": 0.5, "2": 0, "3": 0.25})
    assert [(type(layer), layer.sparse_ratio) for layer in model[1::2]] == [
        (QSLinear, 0.5),
        (QSLinear, 0.25),
    ]
