"""`fewbits selftest --exhaustive`: its reference is right, and it notices one wrong element."""

import re

import numpy as np
import pytest

import fewbits as fb
from fewbits import _cli
from fewbits.test import _exhaustive
from reference import assert_same, round_element

ONE, LAST_NUMBER = 0x3F800000, 0x7F800000


@pytest.mark.parametrize("name", sorted(set(_exhaustive.FORMATS) - {"f32", "tf32", "e8m0"}))
def test_the_reference_agrees_with_gfloat_and_the_vectors(name):
    element = fb.scheme(name).element
    # Patterns that fall on the format's ties, and between them.
    step = {"bf16": 33 << 14, "f16": 257 << 11}.get(name, 1 << 18)
    x = np.arange(0, 2**32, step).astype(np.uint32).view(np.float32)
    x = x[~np.isnan(x)]
    for mode in _exhaustive.MODES:
        expected = round_element(element, x.astype(np.float64), mode)
        assert_same(_exhaustive.Reference(element, mode).rounded(x), expected, x)


@pytest.mark.parametrize("name", ["e8m0", "f32", "hif8"])
def test_the_slices_at_the_ends(name, device):
    starts = [-(2**31), LAST_NUMBER, 2**31 - 2**20]
    assert not list(_exhaustive.faults(fb.scheme(name).element, "up", device, starts))


@pytest.mark.parametrize(
    ("name", "start", "index", "message"),
    [
        ("e4m3", ONE, 2**19, "1.0625 became 1.125, not 1.0"),
        ("e4m3", ONE, 12345, "no step"),
        ("e4m3", LAST_NUMBER, 12345, "NaN was lost"),
        ("f32", ONE, 12345, "a value changed"),
    ],
)
def test_one_wrong_element_is_found(name, start, index, message, monkeypatch):
    def spoilt(x, scheme, **options):
        fb.fake_quantize(x, scheme, **options)[index] = 1.125

    monkeypatch.setattr(_exhaustive, "fake_quantize", spoilt)
    found = list(_exhaustive.faults(fb.scheme(name).element, "nearest_even", "cpu", [start]))
    assert message in found[-1]
    assert "quantize differs" in found[0] or start == LAST_NUMBER


def test_the_command(capsys, monkeypatch):
    assert _cli.main(["selftest", "--exhaustive", "float8_e5m2", "--part", "1017/4096"]) == 0
    assert re.match(r"1,048,576 of .*\n +e5m2 +cpu +ok\n", capsys.readouterr().out)
    assert _cli.main(["selftest", "--exhaustive", "e6m6"]) == 1
    monkeypatch.setattr(_exhaustive, "faults", lambda *_: ["wrong"])
    assert _cli.main(["selftest", "--exhaustive", "e5m2"]) == 1
