"""compare, formats, quantize and inspect."""

import itertools
import json
import math
import os
import shutil
import signal
import sys
import weakref

import gfloat.formats
import huggingface_hub
import pytest
import tokenizers
import torch
import transformers
from hypothesis import given, settings, strategies as st

import fewbits as fb
from fewbits import _cli
from fewbits._cli.compare import read_text
from fewbits._runtime import timing
from fewbits.nn._checkpoints import entries
from fewbits.nn._comparison import budget
from tiny_models import VOCABULARY, decoded, logits, schemes_of, tiny

TEXT = "Fünf Bits genügen.\nFour bits may do, if the blocks are short.\n" * 2


@pytest.fixture(autouse=True)
def quick_and_offline(monkeypatch):
    def refuse(*_, **__):
        raise ConnectionError("no network\nat all")

    monkeypatch.setattr(timing, "ROUND_SECONDS", {"cpu": 1e-6, "cuda": 1e-6})
    monkeypatch.setattr(huggingface_hub, "snapshot_download", refuse)
    # The commands do this by a variable that is read at import, which here is past.
    transformers.logging.disable_progress_bar()


@pytest.fixture
def command(capsys):
    def run(*arguments):
        capsys.readouterr()
        status = _cli.main([str(argument) for argument in arguments])
        out, errors = capsys.readouterr()
        if status:
            assert not out and errors.count("\n") == 1
            raise ValueError(errors)
        return json.loads(out, parse_constant=pytest.fail) if "--json" in arguments else out

    return run


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("model")
    tiny("llama").save_pretrained(path, max_shard_size="40KB")
    letters = {chr(32 + code): code for code in range(VOCABULARY)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(letters, [], unk_token="?"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(path)
    (path / "sample.txt").write_text(TEXT, encoding="utf-8")
    return path


def test_compare_on_a_file(command, tmp_path, device):
    torch.manual_seed(0)
    layers = {"even": torch.randn(32, 64), "spiky\x1b[2J": torch.randn(32, 64) ** 5}
    fb.save(layers | {"bias": torch.ones(64)}, file := tmp_path / "a.safetensors")
    found = command("compare", file, "--schemes", "INT4:row", "f32", "--json", "--device", device)
    rounded, exact = found["schemes"]
    values = torch.cat(list(layers.values())).double()
    noise = (fb.fake_quantize(values.float(), "int4:row") - values).square().sum()
    assert rounded["snr_db"] == pytest.approx(10 * math.log10(values.square().sum() / noise))
    assert (rounded["bits"], rounded["bytes"], exact["snr_db"]) == (4.5, 2304 + 256, None)
    assert rounded["speed"] > 0 and len(rounded["worst_layers"]) == 2
    assert rounded["worst_layers"] == sorted(layers, key=rounded["layer_snr_db"].get)
    table = command("compare", file, "--plot", tmp_path / "a.SVG", "--budget", 6)
    assert "\x1b" not in table and "nvfp4" in (tmp_path / "a.SVG").read_text()


def test_compare_on_text_and_its_plan(command, folder, tmp_path):
    options = ("--text", folder / "sample.txt", "--tokens", 96, "--window", 48, "--budget", 5)
    found = command("compare", folder, "--schemes", "int3:32", "int8:row", *options, "--json")
    ids = transformers.AutoTokenizer.from_pretrained(folder)(TEXT)["input_ids"]
    windows = torch.tensor(ids[:96]).view(2, 48)
    (tmp_path / "plan.json").write_text(json.dumps(found), encoding="utf-16")
    command("quantize", folder, tmp_path / "out", "--plan", tmp_path / "plan.json")
    small, large, mixed = found["schemes"]
    with torch.no_grad():
        exact = tiny("llama")(windows, labels=windows)
        planned = decoded(fb.nn.from_pretrained(tmp_path / "out"))(windows, labels=windows)
    assert found["original"]["perplexity"] == pytest.approx(float(exact.loss.exp()), 1e-5)
    assert mixed["perplexity"] == pytest.approx(float(planned.loss.exp()), 1e-5)
    p, q = (torch.distributions.Categorical(logits=o.logits[:, :-1]) for o in (exact, planned))
    divergences = torch.distributions.kl_divergence(p, q)
    assert mixed["kl"] == pytest.approx(float(divergences.mean()), 1e-3)
    assert mixed["kl_error"] == pytest.approx(float(divergences.std() / 94**0.5), 1e-3)
    surprises = -q.log_prob(windows[:, 1:])
    assert mixed["perplexity_error"] == pytest.approx(
        float(planned.loss.exp() * surprises.std() / 94**0.5), 1e-3
    )
    assert small["bits"] < mixed["bits"] <= 5 and large["kl"] < mixed["kl"] < small["kl"]
    assert command("inspect", tmp_path / "out", "--json")["bytes"] == mixed["bytes"]


@settings(max_examples=40)
@given(st.data())
def test_a_budget_is_kept_and_no_single_change_beats_the_choice(data):
    def table(most):
        return st.lists(
            st.lists(st.integers(1, most), min_size=3, max_size=3), min_size=4, max_size=4
        )

    def total(of, plan):
        return sum(row[at] for row, at in zip(of, plan, strict=True))

    sizes, losses = data.draw(table(9)), data.draw(table(99))
    most = sum(map(min, sizes)) + data.draw(st.integers(0, 20))
    plan = budget.choose(sizes, losses, most)
    assert total(sizes, plan) <= most
    for layer, option in itertools.product(range(4), range(3)):
        for other in ([option] * 4, [*plan[:layer], option, *plan[layer + 1 :]]):
            assert total(sizes, other) > most or total(losses, other) >= total(losses, plan)


@settings(max_examples=40)
@given(
    st.text(st.characters(exclude_characters="\0\r\ufeff", codec="utf-8")).map("a\n".__add__),
    st.sampled_from(["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.booleans(),
)
def test_text_in_any_encoding(tmp_path_factory, text, encoding, line_end, is_marked):
    path = tmp_path_factory.getbasetemp() / "text"
    path.write_bytes(("\ufeff" * is_marked + text.replace("\n", line_end)).encode(encoding))
    assert read_text(path, None if is_marked else encoding, 10**6) == text
    assert text.startswith(read_text(path, encoding, 5))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("inspect absent.safetensors", "No such file"),
        ("inspect empty", "has no weights"),
        ("inspect cut.safetensors", "cut short"),
        ("inspect latin.txt", "not a safetensors file"),
        ("inspect some/model", "Hub did not give it: no network$"),
        ("inspect lacking", "model-00002"),
        ("inspect straying", "no file beside it"),
        ("compare MODEL --text absent.txt", "No such file"),
        ("compare MODEL --text latin.txt", "is not utf-8: .*--encoding"),
        ("compare MODEL --text latin.txt --encoding base64", "names no text encoding"),
        ("compare MODEL --text wide.txt --encoding latin-1", "zero bytes"),
        ("compare MODEL --text blank.txt", "no text"),
        ("compare a.safetensors --text latin.txt --encoding cp1252", "no config.json"),
        ("compare a.safetensors", "'w' has NaN"),
        ("compare MODEL --schemes int4:sideways", "sideways"),
        ("compare MODEL --budget 2", "need 4.25"),
        ("compare MODEL --budget nan", "positive number"),
        ("compare MODEL --skip mpl", "'mpl', which matches no layer"),
        ("compare MODEL --plot a.txt", "must end in"),
        ("formats e9m9", "exp is 9"),
        ("quantize MODEL out", "say what to do"),
        ("quantize MODEL out --weights int8 int4", "both for every layer"),
        ("quantize MODEL out --weights nf4 --layout compressed-tensors", "as nf4"),
        ("quantize MODEL out --weights mxfp4 --layout mxfp4", "nothing in"),
        ("quantize MODEL out.safetensors --weights e4m3:8x8 --layout fp8", "needs a folder"),
        ("quantize MODEL MODEL --weights int8", "inside the input"),
        ("quantize MODEL lacking --weights int8", "exists"),
        ("quantize a.safetensors a.safetensors --weights int8", "exists"),
        ("quantize MODEL out --plan straying/model.safetensors.index.json", "has no plan"),
        ("quantize MODEL out --plan /dev/zero", "too large"),
        ("quantize MODEL out --plan twice.json", "'mlp' has two values"),
        ("quantize MODEL out --weights e2m1", "has no scale"),
        ("quantize MODEL latin.txt --weights int8", "exists"),
        ("compare MODEL --plot photo.png", "no plot of ours"),
        ("formats --plot photo.png", "no plot of ours"),
    ],
)
def test_bad_input_gets_one_line(arguments, message, command, folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fb.save({"w": torch.full((4, 4), math.nan)}, "a.safetensors")
    whole = (tmp_path / "a.safetensors").read_bytes()
    (tmp_path / "empty").mkdir()
    for name, content in {
        "cut.safetensors": whole[:-1],
        "latin.txt": TEXT.encode("cp1252"),
        "wide.txt": "\u4e2d\u6587 text".encode("utf-16-le"),
        "twice.json": b'{"mlp": "int4", "mlp": "int8"}',
        "photo.png": b"\x89PNG",
        "blank.txt": b"\xef\xbb\xbf\r\n",
        "lacking/model-00001-of-00002.safetensors": whole,
        "straying/model.safetensors.index.json": b'{"weight_map": {"w": "../a.safetensors"}}',
    }.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content)
    before = sorted(tmp_path.rglob("*"))
    with pytest.raises(ValueError, match=message):
        command(*(folder if word == "MODEL" else word for word in arguments.split()))
    assert sorted(tmp_path.rglob("*")) == before


def test_a_missing_extra_is_named(command, folder, monkeypatch, tmp_path):
    with_transformers = command("quantize", folder, tmp_path / "a", "--weights", "int8", "--json")
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ValueError, match=r"fewbits\[plot\]"):
        command("formats", "--plot")
    with pytest.raises(ValueError, match=r"fewbits\[models\]"):
        command("compare", folder, "--text", folder / "sample.txt")
    assert (
        command("quantize", folder, tmp_path / "b", "--weights", "int8", "--json")
        == with_transformers
    )


def test_a_name_on_the_hub(command, folder, monkeypatch):
    monkeypatch.setattr(
        huggingface_hub, "snapshot_download", lambda name, **_: {"a/b": folder}[name]
    )
    assert command("inspect", "a/b") == command("inspect", folder)


@pytest.mark.parametrize("name", ["llama", "gpt2", "gpt_oss"])
def test_quantize_gives_what_convert_does(name, command, tmp_path):
    model = tiny(name)
    model.save_pretrained(tmp_path / "floats")
    (tmp_path / "floats/tokenizer.json").write_text("{}")
    options = ("--weights", "int4:32:zp", "mlp=nvfp4", "--activations", "int8:row", "--embeddings")
    folders = tmp_path / "floats", tmp_path / "packed"
    told = command("quantize", *folders, *options, "--shard-size", "10 kB", "--json")
    summary = fb.nn.convert(model, {"mlp": "nvfp4", "*": "int4:32:zp"}, "int8:row")
    loaded = transformers.AutoModelForCausalLM.from_pretrained(folders[1])
    assert schemes_of(loaded.state_dict()) == schemes_of(model.state_dict())
    assert torch.equal(logits(loaded), logits(model))
    assert told["activations"] == summary.activations
    assert (folders[1] / "tokenizer.json").exists()


def test_quantize_holds_one_float_weight_at_a_time(command, tmp_path, monkeypatch):
    fb.save({f"{n}.weight": torch.randn(8, 64) for n in range(5)}, tmp_path / "a.safetensors")
    read, seen = entries.Entries.__getitem__, []

    def watched(self, name):
        assert not any(earlier() is not None for earlier in seen)
        seen.append(weakref.ref(tensor := read(self, name)))
        return tensor

    monkeypatch.setattr(entries.Entries, "__getitem__", watched)
    command("quantize", tmp_path / "a.safetensors", tmp_path / "b.safetensors", "--weights", "nf4")
    floats, packed = (fb.load(tmp_path / f"{name}.safetensors") for name in "ab")
    assert len(seen) == 5 and all(packed[k].equal(fb.quantize(v, "nf4")) for k, v in floats.items())


@pytest.mark.parametrize("output", ["out", "out.safetensors"])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_quantize_leaves_nothing(number, output, folder, tmp_path, monkeypatch):
    before = {path: path.read_bytes() for path in folder.iterdir()}
    read = entries.Entries.__getitem__

    def interrupted(self, name):
        if "v_proj" in name:
            os.kill(os.getpid(), number)
        return read(self, name)

    monkeypatch.setattr(entries.Entries, "__getitem__", interrupted)
    options = ["--weights", "int8", "--shard-size", "1kB"]
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(SystemExit) as stop:
        sys.exit(_cli.main(["quantize", str(folder), str(tmp_path / output), *options]))
    signal.signal(signal.SIGINT, usual)
    assert stop.value.code == 128 + number and not list(tmp_path.iterdir())
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def test_quantize_guesses_only_weights_and_takes_what_is_named(command, tmp_path):
    tensors = {name: torch.randn(8, 32) for name in ("a.weight", "mask", "table", "a.experts.x")}
    fb.save(tensors, file := tmp_path / "a.safetensors")
    command("quantize", file, tmp_path / "out", "--weights", "int8:row", "table=nf4")
    found = fb.nn.read_checkpoint(tmp_path / "out")
    assert schemes_of(found) == {"a.weight": "int8:row", "table": "nf4"}
    assert torch.equal(found["mask"], tensors["mask"])
    assert command("compare", file, "--schemes", "int8", "--json")["layers"] == 1


def test_quantize_and_compare_give_siblings_one_global_scale(command, tmp_path):
    torch.manual_seed(0)
    names = ("a.q_proj", "a.k_proj", "a.v_proj", "a.o_proj", "experts.0.w1", "experts.0.w3")
    floats = {f"{k}.weight": torch.randn(16, 32) * 3**n for n, k in enumerate(names)}
    fb.save(floats, file := tmp_path / "a.safetensors")
    command("quantize", file, tmp_path / "out", "--weights", "nvfp4", "--skip", "v_proj")
    packed = fb.nn.read_checkpoint(tmp_path / "out")
    report = command("compare", file, "--schemes", "nvfp4", "--skip", "v_proj", "--json")
    for group in (names[:2], names[3:4], names[4:]):
        weights = [floats[f"{name}.weight"] for name in group]
        together = fb.fake_quantize(torch.cat(weights), "nvfp4").chunk(len(group))
        for name, weight, expected in zip(group, weights, together, strict=True):
            assert torch.equal(packed[f"{name}.weight"].dequantize(), expected)
            ratio = weight.square().sum() / (expected - weight).square().sum()
            found = report["schemes"][0]["layer_snr_db"][name]
            assert found == pytest.approx(10 * math.log10(ratio), 1e-5)


def test_quantize_adds_the_inputs_that_fp8_implies_and_says_so(command, folder, tmp_path):
    told = command("quantize", folder, tmp_path, "--weights", "e4m3:32x32", "--layout", "fp8")
    assert "inputs to e4m3:32" in told and "always quantizes inputs" in told


def test_names_from_files_stay_text(command, tmp_path):
    name = "a\x1b[2J\nb"
    fb.nn.write_checkpoint({f"{name}.weight": torch.ones(2, 32)}, tmp_path / "in")
    (tmp_path / "in" / name).touch()
    for words in (
        ("quantize", tmp_path / "in", tmp_path / "out", "--weights", "int8"),
        ("inspect", tmp_path / "out"),
    ):
        told = command(*words)
        assert "a\\x1b[2J\\nb" in told and "\x1b" not in told


@pytest.mark.parametrize("kind", ["png", "svg", "pdf", "jpg"])
def test_a_plot_replaces_an_earlier_plot(kind, command, tmp_path):
    command("formats", "e2m1", "--plot", path := tmp_path / f"a.{kind}")
    first = path.read_bytes()
    command("formats", "int2", "--plot", path)
    assert path.read_bytes() != first


def test_inspect(command, tmp_path):
    q = fb.quantize(torch.tensor([[-7.0, 1.0] * 16]), "int4:row")
    odd = torch.tensor([3.0, math.inf, math.nan])
    tensors = {"q": q, "same": q, "odd": odd, "none": torch.ones(0), "steps": torch.tensor(4)}
    fb.save(tensors, file := tmp_path / "a.safetensors")
    found = {row.pop("name"): row for row in command("inspect", file, "--json")["tensors"]}
    assert found["q"] == {
        **{"tied": ["same"], "shape": [1, 32], "dtype": "float32", "scheme": "int4:row"},
        **{"bytes": 20, "bits": 5, "min": -7, "max": 1, "rms": 5, "not_finite": 0},
    }
    assert (found["odd"]["max"], found["odd"]["not_finite"]) == (3, 2)
    assert "2 NaN or infinite" in command("inspect", file)
    assert "4 tensors, 40 bytes:" in command("inspect", file, "--no-values")


def test_formats_agree_with_gfloat(command, tmp_path):
    names = {"e4m3": "ocp_e4m3", "e2m1": "ocp_e2m1", "e8m0": "ocp_e8m0", "bf16": "bfloat16"}
    rows = command("formats", *names, "f32", "--json")["formats"]
    for row, name in zip(rows, [*names.values(), "binary32"], strict=True):
        info = getattr(gfloat.formats, f"format_info_{name}")
        found = row["max"], row["smallest"], row["precision"], row["nan"], row["infinity"]
        assert found == (
            info.max,
            info.smallest,
            info.precision,
            info.num_nans > 0,
            info.num_infs > 0,
        )
    odd = ("NVFP4", "hif8", "table[-3,-1]", "fixed32.4", "int8[-9,-2]", "f16")
    shown = command("formats", *odd, "--plot", tmp_path / "a.png")
    assert "0 0.5 1 1.5 2 3 4 6" in shown and (tmp_path / "a.png").read_bytes()[1:4] == b"PNG"
    assert command("formats", "hif8", "--json")["formats"][0]["precision"] == 4
    assert "mxfp4" in command("formats")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"hidden_act": "SILU"}, "cannot build a model .* KeyError: 'SILU'"),
        ({"architectures": ["Mine"]}, "has none of them"),
        ({"architectures": ["LlamaModel"]}, "causal language model"),
        ({"intermediate_size": 32}, r"has the shape \[64, 96\] .* needs \[64, 32\]"),
        ({"num_hidden_layers": 2}, "lacks 9 weights"),
    ],
)
def test_a_config_that_does_not_fit(change, message, command, folder, tmp_path):
    shutil.copytree(folder, changed := tmp_path / "changed")
    config = json.loads((folder / "config.json").read_text()) | change
    (changed / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match=message):
        command("compare", changed, "--text", folder / "sample.txt")
    told = command("quantize", changed, tmp_path / "out", "--weights", "int8", "--json")
    assert len(told["converted"]) == 7
