import json
import subprocess
import sys

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file
from torch import nn

import fewbits as fb
from fewbits.nn._conversion import inputs
from tiny_models import TOKENS, logits, schemes_of, tiny


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.norm = nn.Embedding(96, 64), nn.BatchNorm1d(12)
        self.hidden, self.head = nn.Linear(64, 64), nn.Linear(64, 96, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, tokens):
        return self.head(self.hidden(self.norm(self.embedding(tokens))))


@pytest.fixture
def calibrated():
    model = Tied().eval()
    fb.nn.convert(model, "nvfp4", "uint8:zp")
    fb.nn.calibrate(model, [TOKENS[:1]])
    return model.requires_grad_(False)


def test_a_state_dict_carries_schemes_and_static_scales(calibrated, tmp_path):
    fb.save(calibrated.state_dict(), tmp_path / "a.safetensors")
    torch.save(calibrated.state_dict(), tmp_path / "a.pt")
    for state in (fb.load(tmp_path / "a.safetensors"), torch.load(tmp_path / "a.pt")):
        for place in ("cpu", "meta"):
            with torch.device(place):
                fresh = Tied().eval().requires_grad_(False)
                fb.nn.convert(fresh, "nvfp4", "uint8:zp")
            fresh.load_state_dict(state, assign=place == "meta")
            assert torch.equal(fresh(TOKENS), calibrated(TOKENS))


@pytest.mark.parametrize("name", ["one.safetensors", "folder"])
def test_an_empty_model_loads_with_its_ties(calibrated, name, tmp_path, device):
    fb.nn.write_checkpoint(calibrated, tmp_path / name, shard_bytes=3000)
    assert name != "folder" or len(list((tmp_path / name).iterdir())) > 2
    with torch.device("meta"):
        fresh = Tied().eval()
    fb.nn.load_checkpoint(fresh, tmp_path / name, device)
    assert fresh.head.weight is fresh.embedding.weight
    assert [p.requires_grad for p in fresh.hidden.parameters()] == [False, True]
    with torch.no_grad():
        assert torch.equal(fresh(TOKENS.to(device)), calibrated.to(device)(TOKENS.to(device)))


def test_a_checkpoint_that_does_not_fit_changes_nothing(calibrated):
    state, fresh = calibrated.state_dict(), Tied()
    for wrong, message in (
        ({k: v for k, v in state.items() if k != "hidden.bias"}, "checkpoint lacks 'hidden.bias'"),
        (state | {"extra": torch.ones(1)}, "model lacks 'extra'"),
        (state | {"hidden.bias": torch.ones(1)}, r"'hidden.bias' has the shape \[1\]"),
        (state | {"head.input_quantizer._extra_state": torch.ones(2).byte()}, "not JSON"),
    ):
        with pytest.raises(ValueError, match=message):
            fb.nn.load_checkpoint(fresh, wrong)
    assert not schemes_of(fresh.state_dict()) and not fresh.hidden._forward_pre_hooks


@settings(max_examples=40)
@given(
    st.dictionaries(
        st.sampled_from(["version", "scheme", "scale", "zero_point"]),
        st.sampled_from([1, 2, -1, 0.1, "int8", "x", None, [], float("nan"), 10**400]),
    )
)
def test_an_input_state_is_refused_or_kept(fields):
    fields = {"version": 1, "scheme": "int8"} | fields
    try:
        parsed = inputs.parse_state(torch.tensor(list(json.dumps(fields).encode())).byte())
    except ValueError:
        assert fields != {"version": 1, "scheme": "int8", "scale": 0.1}
    else:
        assert json.loads(bytes(inputs.state_of(*parsed).tolist())) == fields


@pytest.mark.parametrize(
    ("name", "shard"), [("llama", "1GB"), ("gpt2", "10KB"), ("mixtral", "1GB"), ("gpt_oss", "20KB")]
)
def test_save_pretrained_and_back(name, shard, tmp_path):
    model = tiny(name, torch.bfloat16)
    summary = fb.nn.convert(model, "nvfp4", "int8")
    fb.nn.calibrate(model, [TOKENS])
    model.save_pretrained(tmp_path / "first", max_shard_size=shard)
    files = list((tmp_path / "first").glob("*.safetensors"))
    stored = sum(t.nbytes for file in files for t in load_file(file).values())
    assert stored < 1.1 * summary.bytes_after + 1000
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "first")
    theirs.save_pretrained(tmp_path / "second")
    for loaded in (theirs, fb.nn.from_pretrained(tmp_path / "second")):
        assert schemes_of(loaded.state_dict()) == schemes_of(model.state_dict())
        assert fb.nn.convert(loaded, {"*": None}).bytes_after == summary.bytes_after
        assert torch.equal(logits(loaded), logits(model))
    assert logits(theirs.float()).dtype == torch.float32


def test_transformers_stops_without_fewbits_and_needs_only_its_import(tmp_path, monkeypatch):
    model = tiny("llama")
    fb.nn.convert(model, "int8:row")
    model.save_pretrained(tmp_path)
    monkeypatch.delitem(transformers.quantizers.auto.AUTO_QUANTIZATION_CONFIG_MAPPING, "fewbits")
    with pytest.raises(RuntimeError, match="mismatch"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    program = (
        "import sys, fewbits; fewbits.nn; assert 'transformers' not in sys.modules\n"
        "import transformers.quantizers\n"
        "model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])\n"
        "print(model.lm_head.weight.scheme)"
    )
    done = subprocess.run([sys.executable, "-c", program, tmp_path], capture_output=True, text=True)
    assert (done.stdout, "Warning" in done.stderr) == ("int8:row\n", False), done.stderr
