"""`fewbits cache warm` finds the kernels that real calls run. Most tests compile none of them."""

import contextlib
import copy
import itertools
import json
import os
import subprocess
import sys

import pytest
import torch
import transformers
from torch import nn

import fewbits as fb
from fewbits import _cli, _native
from fewbits._native.gemm_call import Launcher
from fewbits._ops import cache
from fewbits._quant import native, record_kernels
from fewbits.gemm import _ahead, _devices
from fewbits.gemm._gpu import records
from fewbits.gemm._gpu.choice import CHIPS
from fewbits.gemm._nvidia import OnNvidia
from fewbits.nn._checkpoints import entries
from fewbits.nn._conversion import safe_schemes
from fewbits.nn._layers import kinds
from tiny_models import VOCABULARY, tiny

BF16 = torch.bfloat16


class Stream:
    """Keeps the source of each kernel that the native launcher sends to it."""

    def __init__(self, sources):
        self._sources, self._scratch = sources, []

    def launch(self, source, *_):
        self._sources.add(source)

    def encode(self, *_):
        return bytes(128)

    def scratch(self, size):
        self._scratch.append(torch.empty(size + 256, dtype=torch.uint8))
        return -(-self._scratch[-1].data_ptr() // 256) * 256


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """Gives a context in which calls on CPU tensors go the GPU's whole way, up to each launch."""

    @contextlib.contextmanager
    def watching(arch=90):
        sources = set()

        class Watched:
            def __init__(self, program):
                self._native = Launcher(program._replace(cuda_index=-1))

            def for_rows(self, *arguments):
                found = copy.copy(self)
                found._native = self._native.for_rows(*arguments)
                return found

            def run(self, call, d):
                self._native.run_on(call, d, _native.test.EmulatedStream(Stream(sources)))
                d.zero_()

        def on_gpu(product, problem):
            found = OnNvidia(problem, CHIPS[arch], product.constraints, 0)
            found.launcher = Watched
            return found

        with monkeypatch.context() as patch, torch.no_grad():
            patch.setattr(_devices, "on_cpu", on_gpu)
            patch.setattr(cache, "plans", {})
            patch.setattr(torch.Tensor, "is_cpu", False, raising=False)
            patch.setattr(torch.Tensor, "is_cuda", True, raising=False)
            patch.setattr(records, "chip_name", lambda *_: "a card")
            patch.setattr(_ahead, "compile_in_background", lambda new, _: sources.update(new))
            patch.setattr(_ahead, "planned_ahead", type(_ahead.planned_ahead)(dict))
            # Recorded kernels leave their results unwritten, and these steps would judge those.
            patch.setattr(safe_schemes, "_TOLERATED_ERROR", torch.inf)
            patch.setattr(kinds, "_global_scale", lambda *x, f=kinds._global_scale: f(*x).fill_(1))
            with record_kernels() as recorded:
                yield sources
        sources.update(recorded)

    return watching


@pytest.fixture
def warm(monkeypatch, capsys):
    """Runs the command, and returns the sources that it would compile."""
    transformers.logging.disable_progress_bar()

    def run(*words, arch=90):
        sources = set()
        monkeypatch.setattr(_cli.cache, "compile_all", lambda new, _: sources.update(new))
        arguments = [part for word in words for part in _split(word)]
        if _cli.main(["cache", "warm", *arguments, "--arch", str(arch)]):
            raise ValueError(capsys.readouterr().err)
        return sources

    return run


def _split(word):
    return word.split() if isinstance(word, str) else [str(word)]


def assert_covers(warmed, used, spare=0):
    """It may hold `spare` kernels that these calls did not need."""
    assert used and [source[-400:] for source in used - warmed] == []
    assert len(warmed - used) <= spare


def converted(layer, weights, activations):
    """`convert` reads the results of its check of the input's scheme, so that is not recorded."""
    fb.nn.convert(layer, weights)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(native, "recording", None)
        if activations:
            fb.nn.convert(layer, activations=activations)
    return layer


@pytest.mark.slow
@pytest.mark.parametrize(
    ("weights", "input", "k", "arch"),
    [
        ("int4:128", None, 512, 90),
        ("e4m3:row", "e4m3:row", 512, 90),
        ("nvfp4", "nvfp4", 512, 90),
        ("int8:row", "int8:tensor", 75, 80),
        ("hif4", "hif4", 256, 90),
        ("int4:32", "int8:row", 512, 89),
    ],
)
def test_every_count_of_rows_is_covered(weights, input, k, arch, warm, as_on_a_gpu):
    flags = f"{weights} --shape 384x{k} --rows 1-200 --bias" + f" --input {input}" * bool(input)
    warmed = warm(flags, arch=arch)
    layer = nn.Linear(k, 384, dtype=BF16)
    with as_on_a_gpu(arch) as used:
        floats, w = layer.weight.detach(), converted(layer, weights, input).weight
        fb.fake_quantize(floats, weights), w.dequantize()
        w = fb.quantize(floats, weights)
        for m in range(1, 201):
            x = torch.empty(m, k, dtype=BF16)
            layer(x), layer(x.view(2 - m % 2, -1, k))
            if input:
                fb.linear(x, w, layer.bias, in_scheme=input)
                fb.linear(fb.quantize(x, input), w, layer.bias)
    assert_covers(warmed, used)


@pytest.mark.slow
def test_the_default_covers_up_to_8192_rows(warm, as_on_a_gpu):
    warmed = warm("int8:row --input int8:row --shape 256x1024")
    layer = nn.Linear(1024, 256, bias=False, dtype=BF16)
    with as_on_a_gpu() as used:
        converted(layer, "int8:row", "int8:row")
        for m in (*range(1, 40), *range(40, 8192, 61), 8192):
            layer(torch.empty(1, m, 1024, dtype=BF16))
    assert used <= warmed and not used <= warm(
        "int8:row --input int8:row --shape 256x1024 --rows 1"
    )


def test_scales_that_span_rows_are_planned_for_each_count(warm, as_on_a_gpu):
    warmed = warm("e4m3:128x128 --input e4m3:16x128 --shape 256x256 --rows 14-36")
    w = fb.quantize(torch.randn(256, 256, dtype=BF16), "e4m3:128x128")
    with as_on_a_gpu() as used:
        for m in range(14, 37):
            fb.linear(torch.empty(m, 256, dtype=BF16), w, in_scheme="e4m3:16x128")
    assert used and used <= warmed


def test_a_large_layer_has_the_kernels_that_its_first_call_compiles_ahead(warm, as_on_a_gpu):
    w = fb.quantize(torch.randn(1024, 512, dtype=BF16), "e4m3:row")
    with as_on_a_gpu() as used:
        fb.linear(torch.empty(16, 512, dtype=BF16), w, in_scheme="e4m3:row")
    assert len(used) > 5
    assert used <= warm("e4m3:row --input e4m3:row --shape 1024x512 --rows 16")


def test_a_rotated_weight_has_the_kernel_that_rotates_its_input(warm, as_on_a_gpu):
    warmed = warm("int4:32:had32 --shape 64x128 --rows 1-20 --dtype float16")
    w = fb.quantize(torch.randn(64, 128).half(), "int4:32:had32")
    with as_on_a_gpu() as used:
        for m in range(1, 21):
            fb.linear(torch.empty(m, 128).half(), w)
    assert any("fewbits_rotate" in source for source in used) and used <= warmed


def run_language_model(model):
    for batch, length in ((1, 1), (1, 2), (3, 1), (1, 7), (2, 9), (1, 40)):
        model(torch.zeros(batch, length, dtype=torch.int64))
    model(torch.zeros(2, 5, dtype=torch.int64), logits_to_keep=1)
    for experts in (layer for name, layer in model.named_modules() if name.endswith(".experts")):
        # Routers differ in their weights' dtype, and a gradient takes the way of compiled code.
        for tokens, dtype, learns in itertools.product(
            (1, 3, 7, 40), (BF16, torch.float32), (0, 1)
        ):
            x = torch.zeros(
                tokens, model.config.hidden_size, dtype=BF16, requires_grad=bool(learns)
            )
            index = torch.zeros(tokens, 2, dtype=torch.int64)
            with torch.enable_grad() if learns else torch.no_grad():
                experts(x, index, index.to(dtype))


@pytest.mark.parametrize(
    ("name", "weights", "input"),
    [
        ("llama", "nvfp4", "int8:row"),
        ("llama", "hif8", None),
        ("gpt2", "int8:row", "int8:row"),
        ("mixtral", "int4:32", None),
        ("gpt_oss", "mxfp4", None),
        pytest.param("mixtral", "e4m3:row", "e4m3:row", marks=pytest.mark.slow),
    ],
)
def test_a_float_model_is_covered_with_its_conversion(
    name, weights, input, warm, as_on_a_gpu, tmp_path, monkeypatch
):
    (model := tiny(name, BF16)).save_pretrained(tmp_path)
    monkeypatch.setattr(entries.Entries, "__getitem__", lambda _, name: pytest.fail(name))
    warmed = warm(weights, "--model", tmp_path, "--rows 1-80" + f" --input {input}" * bool(input))
    with as_on_a_gpu() as used:
        run_language_model(converted(model, weights, input))
    assert_covers(warmed, used, spare=len(used) // 2)


@pytest.mark.parametrize(("name", "layout"), [("llama", "compressed-tensors"), ("gpt2", "fewbits")])
def test_a_quantized_folder_brings_its_schemes_and_static_scales(
    name, layout, warm, as_on_a_gpu, tmp_path
):
    model = tiny(name, BF16, tie_word_embeddings=False)
    fb.nn.convert(model, {"mlp": "int8:row:bf16"}, "int8:tensor")
    fb.nn.calibrate(model, [torch.arange(VOCABULARY)[None, :20]])
    fb.nn.write_checkpoint(model, tmp_path, layout=layout)
    model = fb.nn.from_pretrained(tmp_path)
    with as_on_a_gpu() as used:
        run_language_model(model)
    assert_covers(warm("--model", tmp_path, "--rows 1-40"), used, spare=2)


def test_experts_that_a_checkpoint_has_apart_are_stacked(warm, as_on_a_gpu, tmp_path):
    tiny("mixtral", BF16).save_pretrained(tmp_path / "floats")
    paths = [str(tmp_path / name) for name in ("floats", "packed")]
    assert _cli.main(["quantize", *paths, "--weights", "experts=nvfp4"]) == 0
    model = fb.nn.from_pretrained(paths[1])
    with as_on_a_gpu() as used:
        run_language_model(model)
    assert_covers(warm("--model", tmp_path / "packed", "--rows 1-80"), used, spare=3)


def test_a_bare_file_gives_its_shapes_and_biases(warm, as_on_a_gpu, tmp_path):
    model = nn.Sequential(nn.Linear(64, 96), nn.Linear(96, 32, bias=False)).half()
    fb.save(model.state_dict(), file := tmp_path / "model.safetensors")
    with as_on_a_gpu() as used:
        converted(model, "int4:32", None)(torch.empty(12, 64).half())
    assert_covers(warm("int4:32 --rows 12 --model", file), used)
    assert warm("int4:32 --rows 12 --skip 1 --model", file) < used


@pytest.mark.parametrize(
    ("weights", "input"),
    [("int8:row", "uint8:zp"), ("int4:32", None), ("int4:row", "int4:row"), ("mxfp4", "mxfp8")],
)
def test_convolutions_are_covered(weights, input, warm, as_on_a_gpu):
    layers = {
        "2x32x9x9:48x3x3:stride=2:padding=1": nn.Conv2d(32, 48, 3, 2, 1),
        "2x64x9x9:32x1x1": nn.Conv2d(64, 32, 1),
        "2x64x9x9:64x3x3:padding=same:groups=2": nn.Conv2d(64, 64, 3, padding="same", groups=2),
    }
    warmed = warm(weights, "--bias --conv", *layers, f"--input {input}" * bool(input))
    with as_on_a_gpu() as used:
        for layer in layers.values():
            x = torch.empty(2, 9, 9, layer.in_channels, dtype=BF16).permute(0, 3, 1, 2)
            converted(layer.to(BF16), weights, input)(x), layer(x.contiguous())
    assert used and used <= warmed


def test_an_image_gives_the_sizes_of_a_models_convolutions(warm, as_on_a_gpu, tmp_path, capsys):
    sizes = {"embedding_size": 16, "hidden_sizes": [32], "depths": [1], "layer_type": "basic"}
    model = transformers.ResNetForImageClassification(transformers.ResNetConfig(**sizes))
    model.eval().to(BF16).save_pretrained(tmp_path)
    with as_on_a_gpu() as used:
        converted(model, "int8:row", None)(torch.empty(2, 3, 32, 32, dtype=BF16))
    assert_covers(warm("int8:row --rows 2 --image 2x3x32x32 --model", tmp_path), used)
    assert not used <= warm("int8:row --rows 2 --model", tmp_path)
    assert "4 convolutions, such as" in capsys.readouterr().err
    with pytest.raises(ValueError, match="--image 2x5x32x32 reaches no convolution"):
        warm("int8:row --image 2x5x32x32 --model", tmp_path)


def test_transposed_convolutions_are_covered(warm, as_on_a_gpu, tmp_path):
    config = transformers.SpeechT5HifiGanConfig(
        **{"model_in_dim": 16, "upsample_initial_channel": 32, "normalize_before": False},
        **{"upsample_rates": [2], "upsample_kernel_sizes": [4]},
        **{"resblock_kernel_sizes": [3], "resblock_dilation_sizes": [[1]]},
    )
    model = transformers.SpeechT5HifiGan(config).eval().to(BF16)
    model.save_pretrained(tmp_path)
    with as_on_a_gpu() as used:
        converted(model, "int8:row", "int8")(torch.empty(2, 20, 16, dtype=BF16))
    assert isinstance(model.upsampler[0].weight, fb.QuantizedTensor)
    assert_covers(warm("int8:row --input int8 --image 2x20x16 --model", tmp_path), used)


def test_a_csv_file_gives_ranges_and_the_choices_of_a_plan(warm, tmp_path):
    (file := tmp_path / "a.csv").write_text(
        "m,n,k,tile,stages\n1-9,64,128\n256,256,256,64x64x128,3"
    )
    plan = fb.gemm.Gemm(BF16, "int4:32", BF16, tile=(64, 64, 128), stages=3)
    warmed = warm("int4:32 --csv", file)
    assert warm("int4:32 --shape 64x128 --rows 1-9") < warmed
    assert plan.kernel((256, 256, 256)).source in warmed


def test_tuned_choices_take_the_place_of_the_cost_models(warm, as_on_a_gpu, tmp_path, capsys):
    problem = {"n": 256, "k": 512, "a": "bf16", "b": "int4:128", "d": "bf16"}
    record = problem | {"chip": "a card", "arch": 90, "m": [33, 64], "layouts": "row column row"}
    found = [record | {"choices": {"family": "decoding mma.sync"}}, {"chip": "a card"}]
    (file := tmp_path / "a.json").write_text(json.dumps({"fewbits_tuning": 1, "records": found}))
    flags = "int4:128 --shape 256x512 --rows 33-64"
    w = fb.quantize(torch.randn(256, 512, dtype=BF16), "int4:128")
    with records.set_aside():
        untuned, tuned = warm(flags), warm(flags, "--tuning", file)
        assert "note: load_tuning: line 1 of 'a.json' lacks" in capsys.readouterr().err
        with as_on_a_gpu() as used:
            fb.linear(torch.empty(40, 512, dtype=BF16), w)
    assert used <= tuned and not used <= untuned


@pytest.mark.parametrize("m", [1, 64])
def test_it_shows_its_rows_and_a_tuned_choice_that_does_not_fit(m, warm, tmp_path, capsys):
    record = {"chip": "a card", "arch": 90, "m": m, "n": 256, "k": 512, "choices": {"stages": 99}}
    record |= {"a": "bf16", "b": "int4:128", "d": "bf16", "layouts": "row column row"}
    (file := tmp_path / "a.json").write_text(json.dumps({"fewbits_tuning": 1, "records": [record]}))
    with records.set_aside():
        warm("int4:128 --shape 256x512 --rows 1,128,33-64 --tuning", file)
    out, errors = capsys.readouterr()
    assert out.startswith("rows: 1, 128, 33-64\n")
    assert errors.count("note: the choice of line 1 of 'a.json' is skipped: ") == 1


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "say what to take"),
        ("int77x", "SCHEME is 'int77x'"),
        ("int8 --skip mlp", "--skip needs --model"),
        ("int8 --rows 4 --conv 1x8x4x4:8x3x3", "--rows applies to nothing"),
        ("int8 --conv 1x8x2x2:8x3x3", "--conv 1x8x2x2:8x3x3: conv2d: the output is empty"),
    ],
)
def test_bad_flags_are_named(flags, message, warm):
    with pytest.raises(ValueError, match=message):
        warm(flags)


_ON_THE_GPU = """
import sys, threading, torch, transformers, fewbits as fb
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1]).cuda()
conv = torch.nn.Conv2d(32, 48, 3, 2, 1, dtype=torch.bfloat16, device="cuda")
for each in (model, conv):
    fb.nn.convert(each, "int8:row", "int8:row")
with torch.no_grad():
    for batch, length in [*((1, m) for m in (*range(1, 70), *range(70, 513, 17))), (4, 1), (3, 50)]:
        model(torch.zeros(batch, length, dtype=torch.int64, device="cuda"))
    x = torch.randn(2, 32, 17, 17, dtype=torch.bfloat16, device="cuda")
    conv(x), conv(x.contiguous(memory_format=torch.channels_last))
for thread in threading.enumerate():
    if thread.name == "fewbits-compile":
        thread.join()
print(*fb.kernel_store_counts())
"""


def test_a_warm_store_leaves_a_model_nothing_to_compile(cuda, tmp_path):
    card = torch.cuda.get_device_properties(0)
    if (card.major, card.minor, card.multi_processor_count) != (9, 0, CHIPS[90].multiprocessors):
        pytest.skip("--arch 90 plans for another card")
    # The MLP's weights are so large that their first call compiles ahead.
    tiny("llama", BF16, hidden_size=512, intermediate_size=1024).save_pretrained(tmp_path / "model")
    environment = os.environ | {"FEWBITS_CACHE_DIR": str(tmp_path / "store")}

    def python(*arguments, **variables):
        command = [sys.executable, *map(str, arguments)]
        done = subprocess.run(command, env=environment | variables, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    flags = (
        "int8:row --input int8:row --rows 1-512 --bias --conv 2x32x17x17:48x3x3:stride=2:padding=1"
    )
    command = ("-m", "fewbits", "cache", "warm", *flags.split(), "--model", tmp_path / "model")
    python(*command, "--arch", 90, CUDA_VISIBLE_DEVICES="")
    hits, _, compiles = map(int, python("-c", _ON_THE_GPU, tmp_path / "model").split()[-3:])
    assert (compiles, hits > 10) == (0, True)
