"""The example and the manual's page, in this process, which saves starting torch again."""

import re
import runpy
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.slow
def test_stochastic_rounding_learns_the_digits_where_nearest_stalls(tmp_path, monkeypatch, capsys):
    plot = tmp_path / "curves.svg"
    monkeypatch.setattr(sys, "argv", ["train_digits.py", "--epochs", "6", "--plot", str(plot)])
    runpy.run_path(str(ROOT / "examples" / "train_digits.py"), run_name="__main__")
    rows = re.findall(r"^(.+?) +[\d.]+ +([\d.]+)%", capsys.readouterr().out, re.MULTILINE)
    accuracies = {name: float(accuracy) for name, accuracy in rows}
    assert len(accuracies) == 6 and "MXFP4" in plot.read_text(encoding="utf-8")
    assert accuracies.pop("fixed 8, nearest") < 30 and min(accuracies.values()) > 75


def test_the_code_in_the_manual_runs():
    page = (ROOT / "docs" / "training.md").read_text(encoding="utf-8")
    blocks = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    names = {}
    exec("\n".join(block for block in blocks if "fb.distributed" not in block), names)
    assert (names["stalled"].item(), names["chunked"].item()) == (2048, 4096)


def test_a_language_model_learns_in_each_recipe(device, tmp_path, monkeypatch, capsys):
    plot = tmp_path / "losses.svg"
    sizes = ["--steps=30", "--batch=4", "--context=16", "--width=32", "--layers=1"]
    monkeypatch.setattr(sys, "argv", ["", *sizes, "--device", device, "--plot", str(plot)])
    runpy.run_path(str(ROOT / "examples" / "train_language_model.py"), run_name="__main__")
    rows = re.findall(r"^(\S+) +([\d.]+) +\S+%", capsys.readouterr().out, re.MULTILINE)
    losses = {name: float(loss) for name, loss in rows}
    assert len(set(losses.values())) >= 6 and "nvfp4" in plot.read_text(encoding="utf-8")
    # Guessing among 256 bytes would give 5.5.
    assert len(losses) == 7 and max(losses.values()) < min(4.5, 1.03 * losses["bfloat16"])
