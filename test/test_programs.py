"""The examples and the command line, as a user runs them."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import fewbits as fb
from fewbits import _bench, _cli
from fewbits._bench import harness

ROOT = Path(__file__).parents[1]


def run(example, *arguments):
    command = [sys.executable, ROOT / "examples" / example, *arguments]
    environment = os.environ | {"HF_HUB_OFFLINE": "1"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("has_model", [False, True])
def test_quickstart(has_model, device, tmp_path):
    model = tmp_path / "model.safetensors"
    fb.save({"layers.0.weight": torch.randn(64, 128)}, model)
    name = str(model) if has_model else "no/such-model"
    output = run("quickstart.py", "--model", name, "--tokens", "32", "--device", device)
    assert ("stand-in" in output) != has_model
    errors = dict(re.findall(r"^\S+ +(\S+) +[\d.]+ +([\d.]+)%", output, re.MULTILINE))
    assert (
        0.5
        < float(errors["int8:row"])
        < 1.5
        < float(errors["e4m3:row"])
        < float(errors["nvfp4"])
        < 11
    )


def test_a_fitted_table_beats_the_named_formats():
    errors = dict(re.findall(r"^(\S+) .* error ([\d.]+)%", run("new_format.py"), re.MULTILINE))
    assert float(errors["fitted"]) < float(errors["nf4"]) < float(errors["int4:64"]) < 12


def test_hif8_verify(device):
    assert "Largest difference: 0\n" in run("hif8_verify.py", device)


def test_a_qtorch_script_learns():
    first, *_, last = re.findall(r"accuracy ([\d.]+)%", run("qtorch_training.py"))
    assert float(first) < 80 < 95 < float(last)


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        "docs/models.md",
        "docs/checkpoints.md",
        *(
            f"docs/{name}.md"
            for name in ("formats", "schemes", "tensors", "files", "compat", "convolution")
        ),
    ],
)
def test_the_code_in_the_manual_runs(page, tmp_path):
    blocks = re.findall(
        r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL
    )
    assert blocks
    subprocess.run([sys.executable, "-c", "\n".join(blocks)], cwd=tmp_path, check=True)


def test_bench_compares_with_the_fastest_peer_after_a_check(monkeypatch):
    sides = [
        harness.Side(name, print, amount) for name, amount in (("ours", 1), ("a", 1), ("b", 4))
    ]
    monkeypatch.setattr(harness, "time_sides", lambda *_: [1.0, 2.0, 6.0])
    result = harness.compare("work", sides[0], sides[1:], device="cpu", check=lambda: True)
    assert (result.peer, result.ratio) == ("b", 1.5)
    with pytest.raises(harness.WrongResult, match="work"):
        harness.compare("work", sides[0], sides[1:], device="cpu", check=lambda: False)


def test_bench_prints_json_and_tables(monkeypatch, capsys):
    assert _cli.main(["bench", "CASTS", "--json", "--device", "cpu"]) == 0
    rows = json.loads(capsys.readouterr().out)["results"]
    assert [row["ratio"] for row in rows] == pytest.approx(
        [r["peer_seconds"] / r["seconds"] for r in rows]
    )
    assert len(rows) == 8
    monkeypatch.setattr(
        _bench, "_results", lambda *_: [("s", "cpu", harness.Result("slow", 0.5, 0.9))]
    )
    assert _cli.main(["bench"]) == 0
    assert re.search(r"slow +0.50 +0.90 +MISSED", capsys.readouterr().out)
    assert _cli.main(["bench", "nothing"]) == 1
    assert "no suite 'nothing'" in capsys.readouterr().err
