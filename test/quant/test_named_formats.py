"""P3109's formats, posits and logarithmic formats, every format's values, and scale targets."""

import copy
import itertools
import math
import pickle
from fractions import Fraction

import gfloat
import numpy as np
import pytest
import torch
from gfloat.formats import format_info_p3109
from hypothesis import given

import fewbits as fb
import reference
import strategies
from reference import assert_same


def element_of(name):
    return fb.scheme(name).element


@pytest.mark.parametrize("kind", ["se", "sf", "ue", "uf"])
def test_p3109_equals_gfloat(kind, backend):
    signedness = gfloat.Signedness.Signed if kind[0] == "s" else gfloat.Signedness.Unsigned
    domain = gfloat.Domain.Extended if kind[1] == "e" else gfloat.Domain.Finite
    for bits, precision in ((8, 2), (8, 4), (8, 7), (4, 1), (6, 3), (11, 5)):
        info = format_info_p3109(bits, precision, signedness, domain)
        name, codes = f"binary{bits}p{precision}{kind}", torch.arange(2**bits)
        assert fb.scheme(name) == fb.scheme(info.name) == fb.scheme(str(fb.scheme(name)))
        values = gfloat.decode_ndarray(info, codes.numpy())
        assert_same(element_of(name).values, values)
        assert_same(fb.from_codes(codes.to(backend), name).dequantize(), values)
        finite = np.unique(values[np.isfinite(values)])
        x = np.r_[finite, (finite[1:] + finite[:-1]) / 2, finite[-1] * np.linspace(1, 2, 257)]
        x = np.r_[x, x * (1 + 2**-20), np.inf].astype(np.float32)
        for overflow in ("saturate", "special"):
            expected = gfloat.round_ndarray(info, x.astype(np.float64), sat=overflow == "saturate")
            q = fb.quantize(torch.from_numpy(x).to(backend), name, overflow=overflow)
            assert_same(q.dequantize(), expected, x)


def test_p3109_names():
    assert str(fb.scheme("binary8p3")) == "binary8p3se"
    assert fb.scheme("binary8p3sf") == fb.scheme("e5m2fnuz")
    assert element_of("binary8p4ue") == fb.Float(5, 3, "p3109", signed=False)
    with pytest.raises(
        ValueError, match="binary8p8se: the precision is 8, but must be from 1 to 7"
    ):
        fb.scheme("binary8p8se")


def posits(bits, es):
    """Lists the positive values by the standard's rule for inserting one between each two."""
    seed = Fraction(2) ** 2**es
    values = [Fraction(1)]
    for _ in range(bits - 2):
        between = [
            (low + high) / 2 if high <= 2 * low else Fraction(math.sqrt(low * high))
            for low, high in itertools.pairwise(values)
        ]
        values = sorted([values[0] / seed, *values, *between, values[-1] * seed])
    return [float(value) for value in values]


@pytest.mark.parametrize("es", range(5))
def test_posits(es):
    for bits in range(2, 9):
        sizes = posits(bits, es)
        expected = [0, *sizes, math.nan, *(-size for size in reversed(sizes))]
        assert_same(element_of(f"posit{bits}es{es}").values, expected)


def test_a_logarithmic_format():
    assert_same(
        element_of("lns3.1").values,
        [0, *np.float32([2**-0.5, 1, 2**0.5]), np.nan, *np.float32([-(2**-0.5), -1, -(2**0.5)])],
    )
    steps = np.diff(np.log2(element_of("lns8").values[1:128]))
    assert np.allclose(steps, 1 / 8) and element_of("lns8").values[64] == 1


@pytest.mark.parametrize(
    ("spelling", "name"),
    [("POSIT8es2", "posit8"), ("posit6_1", "posit6es1"), ("lns8.3", "lns8"), ("lns4.1", "lns4.1")],
)
def test_a_named_table_keeps_its_name(spelling, name, tmp_path, device):
    scheme, x = fb.scheme(f"{spelling}:row"), torch.randn(4, 64).to(device)
    assert str(scheme) == f"{name}:row"
    for twin in (pickle.loads(pickle.dumps(scheme.element)), copy.deepcopy(scheme.element)):
        assert twin == scheme.element != fb.Table(twin.values)
    q = fb.quantize(x, scheme)
    fb.save({"q": q}, tmp_path / "q.safetensors")
    assert fb.load(tmp_path / "q.safetensors")["q"].scheme == scheme
    torch.testing.assert_close(fb.linear(x, q), x @ q.dequantize().t())
    torch.compiler.reset()
    rounded = torch.compile(fb.fake_quantize, fullgraph=True, backend="aot_eager")
    assert torch.equal(rounded(x, scheme.element), fb.fake_quantize(x, name))


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("posit16", "posit16: the width is 16, but must be from 2 to 8"),
        ("posit8es5", "count of exponent bits is 5"),
        ("lns4.4", "count of fraction bits is 4"),
        ("e2m1:32:target7", "target is 7.0, but must be from 2.-126 to 6, the largest magnitude"),
        ("e2m1:32:target0", "target is 0.0"),
        ("uint8:row:zp:target9", "target is for scales with no zero point"),
        ("nvfp4:target4:target3", "gives target twice"),
    ],
)
def test_refusals(name, cause):
    with pytest.raises(ValueError, match=cause):
        fb.scheme(name)


@given(strategies.formats())
@strategies.examples(150)
def test_values_are_what_the_kernels_decode(device, element):
    if element.bits > 20:
        with pytest.raises(ValueError, match="values lists formats of up to 20"):
            _ = element.values
        return
    values = torch.tensor(element.values, dtype=torch.float64)
    codes = torch.arange(len(values))
    if isinstance(element, fb.Int | fb.Fixed):
        is_signed = getattr(element, "signed", True)
        codes = (codes - is_signed * len(codes) * (2 * codes >= len(codes)))[values.isfinite()]
        values = values[values.isfinite()]
    assert (values[values.isfinite()].min(), values[values.isfinite()].max()) == (
        element.min,
        element.max,
    )
    q = fb.from_codes(codes.to(device), fb.Scheme(element))
    assert_same(q.dequantize(torch.float64), values)


def test_hif8_values():
    assert_same(fb.HiFloat8().values, reference.hif8_values())


def test_snr():
    # Uniform noise in steps of 1/16 has a variance of 1 / (12 * 256).
    assert fb.snr("fixed8.4") == pytest.approx(10 * math.log10(12 * 256), abs=0.05)
    x = torch.tensor([3.0, 4.25])
    assert fb.snr(torch.int8, x) == pytest.approx(10 * math.log10((9 + 4.25**2) * 16))
    assert fb.snr("f16", x) == math.inf
    with pytest.raises(ValueError, match=r"snr: x .* no elements"):
        fb.snr("e4m3", x[:0])


def test_a_target_rescues_a_tapered_table(device):
    table = fb.Table(element_of("posit8").values)
    assert fb.snr(fb.Scheme(table, "row")) < 5 < 30 < fb.snr("posit8:row")
    assert fb.snr("posit8:32:e8m0") > 30
    x = torch.randn(8, 64).to(device)
    q = fb.quantize(x, fb.Scheme(table, "row", target=15))
    assert torch.equal(q.scale[:, 0].cpu(), x.cpu().abs().amax(1) / 15)
    assert torch.equal(q.codes(), fb.quantize(x, "posit8:row").codes())


def test_the_text_of_a_target():
    scheme = fb.Scheme("e2m1", 16, scale_format="e4m3", global_scale=True, target=4)
    assert str(scheme) == "nvfp4:target4" and fb.scheme("nvfp4:target4") == scheme
    assert fb.scheme("nvfp4:target6") == fb.scheme("nvfp4")
    assert str(fb.Scheme("e4m3", target=1e-7)) == "e4m3:tensor:target1e-07"
    with pytest.raises(TypeError, match="target must be a number"):
        fb.Scheme("e4m3", "row", target="4")


def test_gptq_keeps_a_targets_headroom():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(64, 32))
    expected = fb.quantize(model[0].weight, "int8:row:target63").scale
    fb.nn.convert(model, weights="int8:row:target63", simulate=True)
    fb.nn.calibrate(model, [torch.randn(256, 64)], method="gptq")
    assert torch.equal(model[0].weight.scale, expected)


@pytest.mark.parametrize(("name", "dtype"), [("lns8", torch.bfloat16), ("posit8", torch.float16)])
def test_a_model_narrows_values_that_its_dtype_lacks(name, dtype, device):
    def rounded(x):
        return fb.fake_quantize(x.detach(), name, out_dtype=torch.float32).to(dtype)

    x, rows = torch.randn(4, 64).to(device, dtype), torch.tensor([3, 1], device=device)
    floats = torch.nn.Sequential(torch.nn.Linear(64, 8, bias=False)).to(device, dtype)
    model = copy.deepcopy(floats)
    fb.nn.convert(model, weights=name, activations=name, simulate=True)
    expected = torch.nn.functional.linear(rounded(x), rounded(floats[0].weight))
    torch.compiler.reset()
    for run in (model, torch.compile(model, fullgraph=True, backend="aot_eager")):
        assert torch.equal(run(x), expected)
    lookup = torch.nn.functional.embedding(rows, fb.quantize(x, name))
    assert torch.equal(lookup, rounded(x)[rows])


def test_another_librarys_checkpoint_takes_a_target_only_for_weights(tmp_path):
    def written(name, **schemes):
        model = torch.nn.Sequential(torch.nn.Linear(64, 8))
        fb.nn.convert(model, **schemes)
        fb.nn.write_checkpoint(model, tmp_path / name, "compressed-tensors")
        return model

    model, loaded = (
        written("weights", weights="e4m3:row:target240"),
        torch.nn.Sequential(torch.nn.Linear(64, 8)),
    )
    fb.nn.load_checkpoint(loaded, tmp_path / "weights")
    assert torch.equal(loaded[0].weight.dequantize(), model[0].weight.dequantize())
    with pytest.raises(ValueError, match="e4m3:row:target240"):
        written("inputs", weights="e4m3:row", activations="e4m3:row:target240")
