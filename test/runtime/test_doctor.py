"""`fewbits doctor`."""

import json
import sys

import torch

from fewbits import _cli
from fewbits._cli import doctor
from fewbits._runtime import nvrtc
from fewbits.webgpu import _devices


def examined(capsys):
    status = _cli.main(["doctor", "--json"])
    findings = json.loads(capsys.readouterr().out)["findings"]
    return status, {row["part"]: f"{row['state']}: {row['detail']}" for row in findings}


def test_what_works(device, capsys):
    status, found = examined(capsys)
    assert status == 0
    for part in ("cpu" if device == "cpu" else "cuda:0", "nvrtc", "store"):
        assert found[part].startswith("works")


def test_each_missing_part_comes_with_its_cure(monkeypatch, capsys):
    monkeypatch.setenv("FEWBITS_NVRTC", "/no/such/libnvrtc.so")
    monkeypatch.setenv("FEWBITS_CACHE_DIR", __file__)
    monkeypatch.setitem(sys.modules, "wgpu", None)
    monkeypatch.setattr(doctor, "nvrtc", nvrtc.nvrtc.__wrapped__)
    monkeypatch.setattr(_devices, "_found", _devices._found.__wrapped__)
    monkeypatch.setattr(torch.version, "cuda", None)
    status, found = examined(capsys)
    cures = {
        "cuda": "install a CUDA build",
        "nvrtc": "pip install nvidia-cuda-nvrtc",
        "webgpu": "fewbits[webgpu]",
        "store": "is not a folder",
    }
    assert status == 0
    for part, cure in cures.items():
        assert found[part].startswith("absent") and cure in found[part]


def test_a_wrong_result_is_a_failure(monkeypatch, capsys):
    monkeypatch.setattr(doctor, "fake_quantize", lambda x, _: x.round())
    monkeypatch.setattr(doctor, "_webgpu", list)
    assert _cli.main(["doctor"]) == 1
    assert "broken  1.1 and -1e6 became [1.0, -1000000.0]" in capsys.readouterr().out
