"""The examples and the command line, as a user runs them."""

import importlib.util
import json
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import fewbits as fb
from fewbits import _bench, _cli
from fewbits._bench import harness
from fewbits.gemm._gpu import records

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


@pytest.mark.slow
def test_a_resnet_stays_in_8_bits(device, tmp_path):
    pytest.importorskip("sklearn")
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = transformers.ResNetConfig(hidden_sizes=[64, 128], depths=[2, 1], num_labels=100)
    model = transformers.ResNetForImageClassification(config)
    # A step in training mode gives the batch norms statistics that are worth folding.
    model(torch.randn(4, 3, 40, 40) * 3 + 1)
    model.save_pretrained(tmp_path)
    sizes = ("--batch", "2", "--side", "40", "--device", device)
    output = run("resnet_int8.py", "--model", tmp_path, *sizes)
    assert 0.999 < float(re.findall(r"Correlation of the logits: ([\d.]+)", output)[0]) < 1.0001


def test_hif8_verify(device):
    assert "Largest difference: 0\n" in run("hif8_verify.py", device)


def test_a_qtorch_script_learns():
    first, *_, last = re.findall(r"accuracy ([\d.]+)%", run("qtorch_training.py"))
    assert float(first) < 80 < 95 < float(last)


def test_gemm_plan(capsys):
    runpy.run_path(str(ROOT / "examples" / "gemm_plan.py"), run_name="__main__")
    assert re.search(
        r"stages=\d works.*awkward problems are right", capsys.readouterr().out, re.DOTALL
    )


@pytest.mark.slow
def test_fused_mlp(device):
    output = run("fused_mlp.py")
    assert 0 < float(re.findall(r"Relative difference: ([\d.]+)", output)[0]) < 0.01
    assert output.count(" us  fewbits_") == 3 * torch.cuda.is_available()


@pytest.fixture
def tiny_language_model(tmp_path, monkeypatch):
    """Leaves a model and a text in the working directory."""
    import tokenizers
    import transformers

    from tiny_models import VOCABULARY, tiny

    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({str(n): n for n in range(VOCABULARY)}, "0")
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    monkeypatch.chdir(tmp_path)
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained("model")
    tiny("llama").save_pretrained("model")
    Path("text").write_text(" ".join(str(n * n % VOCABULARY) for n in range(600)))


def test_three_levels(tiny_language_model, device, monkeypatch, capsys):
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.setattr(sys, "argv", ["", "text", "--model", "model", "--device", device])
    runpy.run_path(str(ROOT / "examples" / "three_levels.py"), run_name="__main__")
    rows = re.findall(r"^(\w[\w ]*?) +([\d.]+) +([\d.]+) dB", capsys.readouterr().out, re.MULTILINE)
    snr = {name: float(decibels) for name, _, decibels in rows}
    assert 20 < snr["nvfp4"] < snr["three levels"] < 25


def test_gptq(tiny_language_model, monkeypatch, capsys):
    from tiny_models import VOCABULARY

    monkeypatch.setattr(sys, "argv", ["", "text", "text", "--model", "model", "--save", "packed"])
    runpy.run_path(str(ROOT / "examples" / "gptq.py"), run_name="__main__")
    assert 10 < float(capsys.readouterr().out.split("perplexity")[1]) < 10 * VOCABULARY
    saved = fb.load("packed/model.safetensors").values()
    assert sum(isinstance(tensor, fb.QuantizedTensor) for tensor in saved) == 7


def test_lora(tiny_language_model, monkeypatch, capsys):
    text = " ".join(str(n * n % 96) for n in range(4000))
    monkeypatch.setattr("pydoc_data.topics.topics", {"squares": text})
    monkeypatch.setattr(sys, "argv", ["", "--model", "model", "--steps", "10"])
    with pytest.warns(UserWarning, match="merging rounds the weights again"):
        runpy.run_path(str(ROOT / "examples" / "lora.py"), run_name="__main__")
    lines = capsys.readouterr().out.splitlines()
    before, adapted, floats, packed, again = (float(line.split()[-1]) for line in lines)
    assert floats == pytest.approx(adapted, rel=1e-3)
    assert max(adapted, packed) < min(before, again)


def code_of(page):
    return "\n".join(
        re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)
    )


# training.md needs a process group, and has its test beside its subject's.
PAGES = [
    "README.md",
    *("compat.md", "convolution.md", "descriptors.md", "files.md", "formats.md", "gemm.md"),
    *("epilogues.md", "prologues.md", "activations.md", "tuning.md", "export.md", "onnx.md"),
    *("schemes.md", "levels.md", "tensors.md", "webgpu.md", "models.md", "checkpoints.md"),
    "adapters.md",
]


@pytest.mark.parametrize("name", PAGES)
def test_the_code_in_the_manual_runs(name, tmp_path, monkeypatch):
    code = code_of(ROOT / name if name == "README.md" else ROOT / "docs" / name)
    assert code
    if name == "webgpu.md" and not (os.environ.get("FEWBITS_REQUIRE_WEBGPU") or has_adapter()):
        pytest.skip("no WebGPU adapter")
    monkeypatch.chdir(tmp_path)
    # The first must need no other import, and the second changes what imports find.
    if name in ("README.md", "compat.md"):
        subprocess.run([sys.executable, "-c", code], check=True)
    else:
        exec(compile(code, name, "exec"), {"__name__": "__main__"})


def follow(name, tmp_path, monkeypatch, capsys):
    """Runs a page's code. Returns its variables, and each output beside what the page shows."""
    page = next((ROOT / "docs").rglob(name)).read_text(encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    names, outputs = {"__name__": "__main__"}, []
    for code, shown in re.findall(
        r"```python\n(.*?)```(?:\n\n```text\n(.*?)```)?", page, re.DOTALL
    ):
        exec(compile(code, name, "exec"), names)
        printed = capsys.readouterr().out
        if shown:
            outputs.append((printed, shown))
    assert len(outputs) == page.count("```text") > 0
    return names, outputs


@pytest.mark.slow
def test_the_reports_in_the_page_on_compiling(tmp_path, monkeypatch, capsys):
    _, outputs = follow("compiling.md", tmp_path, monkeypatch, capsys)
    for printed, shown in outputs:
        assert printed == shown


def assert_reads_the_same(printed, shown, *, rel):
    """The words must be equal, and each decimal number must be within `rel` of the page's."""
    found, expected = (re.split(r"(\d+\.\d+)", text) for text in (printed, shown))
    assert found[::2] == expected[::2]
    assert [*map(float, found[1::2])] == pytest.approx([*map(float, expected[1::2])], rel=rel)


def test_the_format_tutorial(tmp_path, monkeypatch, capsys):
    names, outputs = follow("design-a-format.md", tmp_path, monkeypatch, capsys)
    for printed, shown in outputs:
        assert_reads_the_same(printed, shown, rel=0.03)
    errors = names["errors"]
    assert errors["e2m2none:32:f16"] < errors["int5:32:f16"]
    assert errors["fitted"] < min(errors[f"{name}:32:f16"] for name in ("int4", "e2m1", "nf4"))


@pytest.mark.slow
def test_the_model_tutorial(tmp_path, monkeypatch, capsys):
    names, outputs = follow("quantize-a-model.md", tmp_path, monkeypatch, capsys)
    for printed, shown in outputs:
        # The training text is Python's help, which changes with Python's version.
        assert_reads_the_same(printed, shown, rel=0.15)
    scores, after_gptq = names["scores"], names["perplexity"](names["loaded"])
    assert scores["int8:row"] < scores["mxfp4"] < scores["int3:32:zp"]
    assert after_gptq < scores["int3:32:zp"]


def test_the_kernel_tutorial(device, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: device == "cuda")
    with records.set_aside():
        _, outputs = follow("tune-a-kernel.md", tmp_path, monkeypatch, capsys)
    for printed, shown in outputs:
        assert printed == shown
    if device == "cuda":
        page = (ROOT / "docs/tutorials/tune-a-kernel.md").read_text(encoding="utf-8")
        (tmp_path / "examples").symlink_to(ROOT / "examples")
        commands = re.search(r"```sh\n(.*?)```\s+It prints `(.*?)`", page, re.DOTALL)
        output = subprocess.check_output(["bash", "-ec", commands[1]], cwd=tmp_path, text=True)
        assert output.splitlines()[-1] == commands[2]


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_the_links_in_the_manual_lead_somewhere():
    broken = []
    for page in [*ROOT.glob("*.md"), *(ROOT / "docs").rglob("*.md")]:
        for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", page.read_text(encoding="utf-8")):
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors_of(target)):
                broken.append(f"{page.name}: {link}")
    assert broken == []


def has_adapter():
    return importlib.util.find_spec("wgpu") and fb.webgpu.adapters()


def test_every_example_and_page_with_code_has_a_test():
    tests = "".join(path.read_text(encoding="utf-8") for path in (ROOT / "test").rglob("test_*.py"))
    programs = [*(ROOT / "examples").glob("*.py"), *filter(code_of, (ROOT / "docs").rglob("*.md"))]
    assert [path.name for path in programs if f'{path.name}"' not in tests] == []


def test_importing_is_light():
    script = """
import gc, sys, torch
before, passes = set(sys.modules), []
gc.callbacks.append(lambda _, details: passes.append(details["generation"]))
import fewbits
print(gc.isenabled(), len(passes) > 4, *(set(sys.modules) - before))"""
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    )
    is_enabled, kept_collecting, *loaded = done.stdout.split()
    assert (is_enabled, kept_collecting) == ("True", "True")
    packages = {name.partition(".")[0] for name in loaded} - sys.stdlib_module_names
    assert packages == {"fewbits", "wrapt"}
    assert not {"fewbits.nn", "fewbits.webgpu", "fewbits.test", "fewbits._cli"} & set(loaded)


def test_bench_compares_with_the_fastest_peer_after_a_check(monkeypatch):
    sides = [
        harness.Side(name, print, amount) for name, amount in (("ours", 1), ("a", 1), ("b", 4))
    ]
    monkeypatch.setattr(harness, "time_sides", lambda *_: [1.0, 2.0, 6.0])
    result = harness.compare("work", sides[0], sides[1:], device="cpu", check=lambda: True)
    assert (result.peer, result.ratio) == ("b", 1.5)
    with pytest.raises(harness.WrongResult, match="work"):
        harness.compare("work", sides[0], sides[1:], device="cpu", check=lambda: False)


@pytest.mark.slow
def test_bench_prints_json_and_tables(monkeypatch, capsys):
    assert _cli.main(["bench", "CASTS", "--json", "--device", "cpu"]) == 0
    rows = json.loads(capsys.readouterr().out)["results"]
    assert [row["ratio"] for row in rows] == pytest.approx(
        [r["peer_seconds"] / r["seconds"] for r in rows]
    )
    assert len(rows) == 8
    monkeypatch.setattr(
        _bench,
        "_results",
        lambda *_: [("s", "cpu", harness.Result("slow", 0.5, "rival", 2e-3, 1e-3))],
    )
    assert _cli.main(["bench"]) == 0
    assert re.search(r"slow +2.00 ms +1.00 ms +0.50 +rival\n", capsys.readouterr().out)
    assert _cli.main(["bench", "nothing"]) == 1
    assert "no suite 'nothing'" in capsys.readouterr().err
