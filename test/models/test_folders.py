"""Checkpoints lose, overwrite and leak nothing, and those of version 1 still open."""

import json
import os
import resource
import shutil
import signal
import zipfile
from pathlib import Path
from unittest import mock

import pytest
import safetensors.torch
import torch
import transformers
from torch import nn

import fewbits as fb
from fewbits import _cli
from processes import in_child
from tiny_models import assert_close, logits, schemes_of, tiny

DATA = Path(__file__).parents[1] / "data"


def layers(scheme=None):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(32, 16), nn.Linear(16, 8))
    if scheme:
        fb.nn.convert(model, scheme)
    return model


def fill(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def files_in(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def quantize(capsys):
    def run(source, target):
        capsys.readouterr()
        assert not _cli.main(["quantize", str(source), str(target), "--weights", "int8", "--json"])
        return json.loads(capsys.readouterr().out)

    return run


def test_only_the_models_files_are_carried(quantize, tmp_path):
    fb.nn.write_checkpoint(layers(), source := tmp_path / "in")
    own = {
        "config.json": '{"auto_map": {"AutoModel": "mine.Model"}}',
        "mine.py": "from .parts import Part",
        "parts.py": "",
        "tokenizer.json": "{}",
        "LICENSE": "",
        "modules.json": '[{"path": ""}, {"path": "1_Pooling"}, {"path": "../outside"}]',
        "1_Pooling/config.json": "{}",
        "1_Pooling/model.safetensors": "its own",
        "additional_chat_templates/tools.jinja": "",
    }
    private = [".env", "1_Pooling/notes.txt", "secrets.json", "train.py", "train.txt"]
    fill(source, own | dict.fromkeys([*private, "checkpoint-5/config.json"], "private"))
    fill(tmp_path, {"outside/vocab.json": "private"})
    (source / "vocab.json").symlink_to(tmp_path / "outside/vocab.json")
    (source / "vocab.txt").symlink_to("train.txt")
    (source / "tokenizer").symlink_to(tmp_path / "outside")
    told = quantize(source, tmp_path / "out")
    fb.nn.write_checkpoint(fb.nn.read_checkpoint(source), tmp_path / "again")
    for name in ("out", "again"):
        assert files_in(tmp_path / name) == {*own, "model.safetensors"}
    assert (tmp_path / "out/1_Pooling/model.safetensors").read_text() == "its own"
    left = {*private, "checkpoint-5/", "vocab.json", "vocab.txt", "tokenizer/"}
    assert set(told["left_files"]) == left


def test_the_links_of_the_hubs_cache_are_followed(quantize, tmp_path):
    snapshot = tmp_path / "models--a--b/snapshots/abc"
    fb.nn.write_checkpoint(layers(), snapshot)
    fill(snapshot, {"config.json": "{}"})
    fill(
        snapshot,
        {"tokenizer.json": "1", "modules.json": '[{"path": "1_A"}]', "1_A/config.json": "2"},
    )
    (blobs := tmp_path / "models--a--b/blobs").mkdir()
    for number, name in enumerate(names := files_in(snapshot)):
        blob = (snapshot / name).rename(blobs / f"{number:040x}")
        (snapshot / name).symlink_to(os.path.relpath(blob, (snapshot / name).parent))
    assert not quantize(snapshot, tmp_path / "out")["left_files"]
    assert files_in(tmp_path / "out") == names
    assert not any(path.is_symlink() for path in (tmp_path / "out").rglob("*"))


def test_what_was_private_stays_private(quantize, tmp_path):
    fb.nn.write_checkpoint(layers(), source := tmp_path / "in")
    fill(source, {"config.json": '{"a": 1}', "merges.txt": "", "tokenizer/vocab.json": ""})
    modes = {"model.safetensors": 0o600, "config.json": 0o400, "merges.txt": 0o664}
    modes |= {"tokenizer": 0o700, ".": 0o700}
    for name, mode in modes.items():
        (source / name).chmod(mode)
    quantize(source, tmp_path / "out")
    assert {name: (tmp_path / "out" / name).stat().st_mode & 0o777 for name in modes} == modes


@pytest.mark.parametrize("save", [fb.save, fb.nn.write_checkpoint, safetensors.torch.save_file])
def test_a_file_is_replaced_only_by_a_later_save_of_the_same(save, tmp_path):
    save(layers().state_dict(), floats := tmp_path / "model.safetensors")
    before, packed = floats.read_bytes(), layers("int4:16")
    with pytest.raises(FileExistsError, match=r"model\.safetensors"):
        fb.nn.write_checkpoint(packed, floats)
    assert (floats.read_bytes(), files_in(tmp_path)) == (before, {floats.name})
    for step in range(2):
        packed[0].bias.data.fill_(step)
        fb.nn.write_checkpoint(packed, tmp_path / "last.safetensors")
    assert fb.load(tmp_path / "last.safetensors")["0.bias"].eq(1).all()


@pytest.mark.parametrize("has_read", [False, True])
@pytest.mark.parametrize("overwrite", [os.replace, shutil.copyfile])
def test_an_open_checkpoint_never_reads_another_file(overwrite, has_read, tmp_path):
    for value, name in enumerate("ab"):
        fb.save({"w": torch.full((64,), value)}, tmp_path / name)
    os.utime(tmp_path / "a", (1, 1))
    checkpoint = fb.nn.read_checkpoint(tmp_path / "a")
    assert not has_read or not checkpoint["w"].any()
    overwrite(tmp_path / "b", tmp_path / "a")
    with pytest.raises(ValueError, match="has changed"):
        checkpoint["w"]


def test_a_checkpoint_keeps_at_most_one_shard_open(tmp_path):
    tensors = {str(n): torch.ones(1) for n in range(20)}
    fb.nn.write_checkpoint(tensors, tmp_path, shard_bytes=1)
    before, checkpoint = len(os.listdir("/dev/fd")), fb.nn.read_checkpoint(tmp_path)
    assert sum(checkpoint.values()) == 20 and len(os.listdir("/dev/fd")) <= before + 1


def test_what_a_kill_leaves_is_named(tmp_path):
    def killed(path):
        with mock.patch("os.fsync", lambda _: os.kill(os.getpid(), signal.SIGKILL)):
            fb.nn.write_checkpoint({"w": torch.ones(1)}, path)

    (tmp_path / "empty").mkdir()
    for name in ("empty", "new"):
        assert in_child(killed, tmp_path / name) == signal.SIGKILL
    (inside,), (beside,) = (tmp_path / "empty").iterdir(), tmp_path.glob(".*")
    with pytest.raises(FileExistsError, match=inside.name):
        fb.nn.write_checkpoint(layers(), tmp_path / "empty")
    with pytest.warns(match=beside.name):
        fb.nn.write_checkpoint(layers(), tmp_path / "new")


def test_a_folder_that_is_too_large_is_named(tmp_path):
    def write():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        with pytest.raises(OSError, match=r"File too large: .*/out'"):
            fb.nn.write_checkpoint({"w": torch.ones(1000)}, tmp_path / "out")

    in_child(write)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("layout", ["fewbits", "compressed-tensors"])
def test_wrappers_leave_no_trace(layout, tmp_path):
    model = tiny("llama")
    fb.nn.convert(model, "int8:row", "int8:row", skip="lm_head")
    fb.nn.write_checkpoint(model, tmp_path / "plain", layout)
    model.model.layers[0] = torch.compile(model.model.layers[0], backend="eager")
    wrapped = torch.compile(nn.DataParallel(model), backend="eager")
    fb.nn.write_checkpoint(wrapped, tmp_path / "wrapped", layout)
    for name in files_in(tmp_path / "plain"):
        assert (tmp_path / "wrapped" / name).read_bytes() == (
            tmp_path / "plain" / name
        ).read_bytes()


def test_models_of_version_1_still_open(tmp_path):
    zipfile.ZipFile(DATA / "version1_models.zip").extractall(tmp_path)
    expected = fb.load(tmp_path / "logits.safetensors")
    loaders = {"sharded": fb.nn, "pretrained": transformers.AutoModelForCausalLM}
    for name, loader in (*loaders.items(), ("compressed", fb.nn)):
        model = loader.from_pretrained(tmp_path / name)
        assert len(schemes_of(model.state_dict())) == (7 if name == "compressed" else 9)
        assert model.lm_head.weight is model.model.embed_tokens.weight
        assert_close(logits(model), expected[name])


def test_simulated_schemes_travel_with_the_floats(capsys, tmp_path):
    model, packed = tiny("llama"), tiny("llama")
    fb.nn.convert(model, {"mlp": "nvfp4", "*": "int4:32"}, simulate=True)
    fb.nn.write_checkpoint(model, tmp_path / "a", shard_bytes=20_000)
    fb.nn.write_checkpoint(fb.nn.read_checkpoint(tmp_path / "a"), tmp_path / "b")
    folders = [str(tmp_path / name) for name in "bc"]
    assert not _cli.main(["quantize", *folders, "--weights", "o_proj=int8:row"])
    checkpoint, floats = fb.nn.read_checkpoint(folders[1]), packed.state_dict()
    assert checkpoint.simulated == {
        name: "nvfp4" if "mlp" in name else "int4:32"
        for name in floats
        if floats[name].dim() == 2 and "o_proj" not in name
    }
    assert all(torch.equal(checkpoint[name], floats[name]) for name in checkpoint.simulated)
    assert checkpoint["lm_head.weight"] is checkpoint["model.embed_tokens.weight"]
    assert (
        not _cli.main(["inspect", folders[1]]) and "simulated as nvfp4" in capsys.readouterr().out
    )
    with pytest.raises(ValueError, match="of the kind embedding"):
        fb.nn.write_checkpoint(checkpoint, tmp_path / "d", "compressed-tensors")
    with mock.patch.dict(transformers.quantizers.auto.AUTO_QUANTIZATION_CONFIG_MAPPING) as known:
        del known["fewbits"]
        alone = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "b")
    assert torch.equal(logits(alone), logits(packed))


def test_other_layouts_get_simulated_weights_packed(tmp_path):
    model = tiny("llama")
    fb.nn.convert(model, "nvfp4", skip="lm_head", simulate=True)
    fb.nn.write_checkpoint(model, tmp_path / "floats")
    fb.nn.write_checkpoint(model, tmp_path / "a", "compressed-tensors")
    words = ["quantize", str(tmp_path / "floats"), str(tmp_path / "b")]
    assert not _cli.main([*words, "--layout", "compressed-tensors"])
    for name in "ab":
        loaded = fb.nn.from_pretrained(tmp_path / name)
        assert list(schemes_of(loaded.state_dict()).values()) == ["nvfp4"] * 7
        assert_close(logits(loaded), logits(model))
