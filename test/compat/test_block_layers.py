"""The drop-in's layers with block types, and `replace_linear_mixfp`."""

import pickle
import warnings
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fewbits.compat.quant_cy import QLinear, QType, quant_dequant_float, utils
from fewbits.compat.quant_cy.layers.QConv import QConv2d
from fewbits.compat.quant_cy.layers.QSLinear import QSLinear
from reference import assert_same

RANKING = [("2", 0.1), ["0", torch.tensor(0.2), "more"], ("3", 0.3), ("1.0", 0.4)]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def rounded(x, desc, dim):
    return quant_dequant_float(x, QType(desc).dim(dim))


def grouped(x, weight, bias):
    return F.conv2d(x, weight, bias, groups=2)


def sparse(x, weight, bias):
    is_small = x.abs() <= x.abs().sort().values[..., 34:35]
    return F.linear(x - (x * is_small).detach(), weight, bias)


def with_types(layer, device):
    layer.assign_qparams("mxfp4")
    layer.assign_input_qparams(QType("hifx4"))
    return layer.to(device, torch.float64)


def with_gradients(y, incoming, *operands):
    return y, *torch.autograd.grad(y, operands, incoming, retain_graph=True)


@pytest.mark.parametrize("quant_grad", [True, False])
@pytest.mark.parametrize(
    ("make", "shape", "operation", "channels"),
    [
        (lambda: QLinear(70, 6), (2, 3, 70), F.linear, 2),
        (lambda: QLinear(70, 6), (70,), F.linear, 0),
        (lambda: QLinear(70, 6), (0, 70), F.linear, 1),
        (lambda: QSLinear(70, 6, sparse_ratio=0.5), (3, 70), sparse, 1),
        (lambda: QConv2d(70, 6, 2, groups=2), (2, 70, 4, 3), grouped, 1),
        (lambda: QConv2d(70, 6, 2, groups=2), (70, 4, 3), grouped, 0),
    ],
)
def test_blocks_lie_along_the_channels(make, shape, operation, channels, quant_grad, device):
    layer = with_types(make(), device)
    layer.set_quant_grad(quant_grad)
    layer = pickle.loads(pickle.dumps(layer))
    x = torch.randn(shape, device=device).double().requires_grad_()
    operands = [
        rounded(x, "hifx4", channels).requires_grad_(),
        rounded(layer.weight, "mxfp4", 1).requires_grad_(),
    ]
    # Sums of these few bits are exact in float64, so their order cannot matter.
    expected = operation(*operands, layer.bias)
    incoming = torch.randn_like(expected).bfloat16().double()
    passed_on = rounded(incoming, "hifx4", channels) if quant_grad else incoming
    references = (
        *with_gradients(expected, passed_on, *operands),
        *torch.autograd.grad(expected, layer.bias, incoming),
    )
    found = with_gradients(layer(x), incoming, x, layer.weight, layer.bias)
    for actual, reference in zip(found, references, strict=True):
        assert_same(actual, reference)


def test_layers_compile(device):
    torch.compiler.reset()
    model = nn.Sequential(QConv2d(5, 6, 2), nn.Flatten(), QLinear(24, 3)).to(device, torch.float64)
    utils.assign_qparams(model, "e0m3k8b4", "hifx4")
    x = torch.randn(2, 5, 3, 3, device=device).double().requires_grad_()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    incoming, operands = torch.randn_like(model(x)).bfloat16().double(), (x, *model.parameters())
    found, expected = (with_gradients(f(x), incoming, *operands) for f in (compiled, model))
    for actual, reference in zip(found, expected, strict=True):
        assert_same(actual, reference)


def test_a_model_runs_on_meta_tensors():
    model = nn.Sequential(nn.Conv2d(3, 4, 2), nn.Flatten(), nn.Linear(16, 2)).to("meta")
    utils.replace_conv2d(model, "hifx4")
    utils.replace_linear(model, "e0m4K7k1B8b2", "mxfp8e4m3")
    model(torch.empty(5, 3, 3, 3, device="meta")).sum().backward()
    assert model[0].weight.grad.shape == (4, 3, 2, 2)


def test_a_rounded_output(device):
    layer, x = with_types(QLinear(8, 70), device), torch.randn(3, 8, device=device).double()
    expected = rounded(layer(x), "hifx4", -1)
    layer.set_quant_output(True)
    assert_same(layer(x), expected)


def test_a_layer_warns_of_an_axis_that_it_does_not_use():
    Q, linear, conv = QType("hifx4").dim(0), QLinear(4, 4), QConv2d(2, 2, 1)
    for assign in (linear.assign_qparams, conv.assign_input_qparams):
        with pytest.warns(UserWarning, match="dim 0 of 'hifx4' has no effect"):
            assign(Q)
    assert (Q.q_dim, linear.qparams.q_dim, conv.in_qparams.q_dim) == (0, -1, 1)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        conv.assign_qparams(Q.dim(1))
        linear.assign_qparams(QType("hif8").dim(0))


@pytest.fixture
def ranking(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mix_fp").mkdir()
    return tmp_path / "mix_fp" / "mixfp_err_hifx4.pt"


@pytest.fixture
def model():
    inner = nn.Sequential(nn.Linear(4, 4, bias=False))
    return nn.Sequential(nn.Linear(4, 4), inner, nn.Linear(4, 4), nn.Linear(4, 4))


@pytest.mark.parametrize(
    ("ratio", "high"),
    [(0, []), (0.2, []), (0.25, ["1.0"]), (0.7, ["1.0", "3"]), (1, ["0", "1.0", "2", "3"])],
)
def test_mixfp_gives_the_last_layers_the_high_type(ratio, high, model, ranking):
    if ratio:
        torch.save(RANKING, ranking)
    parameters = list(model.parameters())
    utils.replace_linear_mixfp(model, QType("hifx4"), "mxfp8e4m3", ratio, quant_grad=False)
    for name in ("0", "1.0", "2", "3"):
        layer = model.get_submodule(name)
        assert (type(layer), layer._quant_grad) == (QLinear, False)
        assert layer.qparams.desc == ("mxfp8e4m3" if name in high else "hifx4")
    assert list(map(id, model.parameters())) == list(map(id, parameters))


def test_mixfp_finds_a_shared_layer_by_either_name(model, ranking):
    model[3] = model[0]
    torch.save([("3",)], ranking)
    utils.replace_linear_mixfp(model, "hifx4", "hif8", 1.0)
    assert model[3] is model[0]
    assert (model[0].qparams.desc, model[2].qparams.desc) == ("hif8", "hifx4")


def assert_refused(model, error, message, *arguments):
    before = list(model.modules())
    with pytest.raises(error, match=message):
        utils.replace_linear_mixfp(model, *arguments)
    assert list(model.modules()) == before


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "damaged"),
        (b"layer,error\n", "damaged"),
        # Only a load without weights_only would accept this one.
        ([("0", Path("a"))], "more than tensors and plain Python values"),
        ({"0": 0.5}, "holds a dict"),
        (["0"], "entry 0 is '0'"),
        ([("0", 1), ()], r"entry 1 is \(\)"),
        ([(0.5, "0")], "entry 0"),
        ([("0", 1), ("head", 2)], "'head', which is not an nn.Linear"),
        ([("1", 1)], "'1', which is not an nn.Linear"),
    ],
)
def test_mixfp_refuses_a_malformed_file(content, message, model, ranking):
    if isinstance(content, bytes):
        ranking.write_bytes(content)
    else:
        torch.save(content, ranking)
    assert_refused(model, ValueError, f"mixfp_err_hifx4.pt.*{message}", "hifx4", "hif8", 1.0)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (("hifx4", "hif8", 0.5), FileNotFoundError, "needs the file .*mixfp_err_hifx4.pt"),
        (("hifx4", "hifx9"), ValueError, "hifx9"),
        (("hifx4", None), TypeError, "a QType or a string"),
        (("hifx4", "hif8", -0.1), ValueError, "ratio is -0.1"),
        (("hifx4", "hif8", 1.5), ValueError, "ratio is 1.5"),
        (("hifx4", "hif8", float("nan")), ValueError, "ratio is nan"),
        (("hifx4", "hif8", "0.5"), TypeError, "ratio must be a number"),
    ],
)
def test_mixfp_refuses_bad_arguments(arguments, error, message, model, ranking):
    assert_refused(model, error, message, *arguments)
