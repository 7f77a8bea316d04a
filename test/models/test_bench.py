import json
import types

import gguf
import pytest
import torch
import transformers

import fewbits as fb
from fewbits import _bench
from fewbits._bench import cpu_dynamic, cpu_floor, cpu_gguf, harness
from fewbits._bench.models import compiled, eager, llama, llama_cpp, resnet, steps
from fewbits._runtime import timing

SHAPE = llama.Shape(vocabulary=64, width=128, inner=128, blocks=2, heads=2, key_heads=1)


@pytest.fixture(autouse=True)
def short_runs(monkeypatch):
    monkeypatch.setattr(timing, "ROUNDS", 1)
    monkeypatch.setattr(eager, "NEW_TOKENS", 2)
    monkeypatch.setattr(eager, "CPU_SCHEMES", ["mxfp4"])
    monkeypatch.setattr(steps, "SCHEMES", ["nvfp4"])


@pytest.fixture
def spend(monkeypatch):
    """Gives the timers a clock that moves only by the seconds that a test spends."""
    spent = []
    monkeypatch.setattr(timing, "time", types.SimpleNamespace(perf_counter=lambda: sum(spent)))
    return spent.append


@pytest.fixture
def step_costs(spend):
    """The seconds of one step of a model, by its weights' scheme or dtype."""
    costs = {}

    def charge(module, *_):
        if isinstance(module, llama.Model) or type(module).__name__ == "LlamaForCausalLM":
            weight = [x for x in module.modules() if isinstance(x, torch.nn.Linear)][0].weight  # noqa: RUF015
            spend(costs[str(getattr(weight, "scheme", weight.dtype))])

    with torch.nn.modules.module.register_module_forward_pre_hook(charge):
        yield costs


@pytest.mark.parametrize(("ours", "ratio"), [(0.001, 4), (0.008, 0.5)])
def test_a_faster_side_gets_a_ratio_over_one(ours, ratio, spend):
    def side(name, seconds):
        return timing.Side(name, lambda _: spend(seconds))

    peers = [side("slow", 0.016), side("quick", 0.004)]
    row = harness.compare("", side("", ours), peers, device="cpu", check=lambda: True, copies=3)
    assert row.peer == "quick"
    assert (row.ratio, row.seconds, row.peer_seconds) == pytest.approx((ratio, ours, 0.004))


def test_generation_is_timed_by_the_token_against_the_right_peer(device, step_costs):
    step_costs |= {
        "torch.float32": 3,
        "torch.bfloat16": 4,
        "mxfp4": 2,
        "int4:128": 1,
        "e4m3:row": 8,
    }
    rows = [*eager.cpu_rows(SHAPE), *eager.host_rows(device, SHAPE)]
    assert rows == [
        harness.Result("a token, mxfp4", 1.5, "float32", 2, 3),
        harness.Result("a token of generate, int4:128", 4, "bfloat16", 1, 4),
        harness.Result("a token of generate, fp8 by fp8", 0.5, "bfloat16", 8, 4),
    ]


def test_the_compiled_rows_run_on_a_small_model(device, step_costs):
    step_costs |= {"torch.bfloat16": 4, "nvfp4": 1}
    converting, memory, token = steps.rows(SHAPE, device, "eager")
    assert (converting.ratio, converting.seconds > 0, 2 < memory.ratio < 16 / 4.5) == (
        None,
        True,
        True,
    )
    # A GPU is timed by its own events, which the clock here does not move.
    assert device == "cuda" or token == harness.Result("a token, nvfp4", 4, "bfloat16", 1, 4)


@pytest.fixture
def small_compiled_runs(monkeypatch):
    """Every back end runs the graph that it gets, since Inductor would take minutes."""
    compile, backends = torch.compile, []

    def noting(function, backend="inductor", options=None, mode=None, **rest):
        backends.append(backend)
        return compile(function, backend="eager", **rest)

    monkeypatch.setattr(torch, "compile", noting)
    monkeypatch.setattr(transformers.CompileConfig, "_compile_all_devices", True)
    for module in (compiled, llama_cpp):
        monkeypatch.setattr(module, "NEW_TOKENS", 3)
        monkeypatch.setattr(module, "PROMPT_TOKENS", 5)
    monkeypatch.setattr(compiled, "DECODING", [compiled.Setting("nvfp4")])
    monkeypatch.setattr(compiled, "PREFILL", [compiled.Setting("int8:row", "int8:row")])
    torch.compiler.reset()
    torch.manual_seed(0)
    with torch.no_grad():
        yield backends


@pytest.mark.slow
def test_the_compiled_models_are_timed_against_compiled_peers(device, small_compiled_runs):
    experts = dict.fromkeys(compiled.QWEN3_30B_BLOCKS, 64)
    experts |= {name: 2 for name in experts if name.startswith("num_")}
    network = {"depths": [1], "hidden_sizes": [32], "embedding_size": 8, "num_labels": 16}
    rows = [
        *compiled.decoding_rows(SHAPE, device),
        *compiled.prefill_rows(SHAPE, device),
        *compiled.expert_rows(experts, device),
        *resnet.rows(network, device),
    ]
    assert len(rows) == 6 and all(row.ratio == row.peer_seconds / row.seconds for row in rows)
    assert sorted(small_compiled_runs) == ["fewbits"] * 5 + ["inductor"] * 4


@pytest.mark.slow
def test_llama_cpp_gets_our_weights_and_is_timed_by_the_token(small_compiled_runs, monkeypatch):
    def llama_bench(command, **_):
        flags = dict(zip(command[1::2], command[2::2], strict=True))
        kinds = {x.name: x.tensor_type.name for x in gguf.GGUFReader(flags["-m"]).tensors}
        assert (len(kinds), kinds["token_embd.weight"], kinds["blk.1.ffn_up.weight"]) == (
            20,
            *["Q4_0"] * 2,
        )
        nanoseconds = 1e9 * (int(flags["-p"]) + 2 * int(flags["-n"]))
        return types.SimpleNamespace(stdout=json.dumps([{"samples_ns": [nanoseconds]}]))

    monkeypatch.setattr(llama_cpp, "shutil", types.SimpleNamespace(which=bool))
    monkeypatch.setattr(llama_cpp, "subprocess", types.SimpleNamespace(run=llama_bench, PIPE=0))
    monkeypatch.setattr(llama_cpp, "SCHEMES", [("q4_0", "int8:32")])
    assert [row.peer_seconds for row in llama_cpp.rows(SHAPE)] == [2, 5]


@pytest.mark.slow
@pytest.mark.parametrize("rows", [compiled.decoding_rows, compiled.prefill_rows])
def test_a_model_that_compiling_spoils_is_not_timed(rows, small_compiled_runs):
    def spoil(layer, _, y):
        return -y if isinstance(layer, torch.nn.Linear) and torch.compiler.is_compiling() else y

    with (
        torch.nn.modules.module.register_module_forward_hook(spoil),
        pytest.raises(harness.WrongResult),
    ):
        next(rows(SHAPE, "cpu"))


@pytest.mark.parametrize(
    "rows",
    [
        lambda: eager.cpu_rows(SHAPE),
        lambda: eager.host_rows("cpu", SHAPE),
        lambda: steps.rows(SHAPE, "cpu", "eager"),
    ],
)
def test_a_wrong_result_is_not_timed(rows, monkeypatch):
    def spoil(layer, _, y):
        is_packed = isinstance(getattr(layer, "weight", None), fb.QuantizedTensor)
        return 1.1 * y if is_packed else y

    for module in (eager, steps, compiled):
        monkeypatch.setattr(module, "time_sides", lambda *_: pytest.fail("it was timed"))
    with (
        torch.nn.modules.module.register_module_forward_hook(spoil),
        pytest.raises(harness.WrongResult),
    ):
        next(rows())


def test_inputs_that_stay_floats_are_a_wrong_result(monkeypatch):
    monkeypatch.setattr(eager, "convert", lambda model, weights, _: fb.nn.convert(model, weights))
    with pytest.raises(harness.WrongResult, match="fp8 by fp8"):
        next(eager.host_rows("cpu", SHAPE))


def test_a_row_without_a_peer_shows_only_its_time(monkeypatch, capsys):
    row = harness.Result("compiling", seconds=0.25)
    monkeypatch.setattr(_bench, "_results", lambda *_: [("suite", "cpu", row)])
    _bench.run(["suite"], ["cpu"], as_json=False)
    assert capsys.readouterr().out.splitlines()[-1].split() == ["compiling", "250.00", "ms"]


def test_the_cpus_suites_check_every_row(monkeypatch):
    monkeypatch.setattr(harness, "COLD_BYTES", 1)
    monkeypatch.setitem(timing.ROUND_SECONDS, "cpu", 1e-9)
    monkeypatch.setattr(cpu_floor, "SIDE", 256)
    monkeypatch.setattr(cpu_floor, "EVERY_M", (3,))
    monkeypatch.setattr(cpu_gguf, "SHAPES", [(64, 256)])
    monkeypatch.setattr(cpu_dynamic, "EVERY_LENGTH", (5,))
    config = transformers.DistilBertConfig(
        vocab_size=9, dim=32, hidden_dim=32, n_heads=2, n_layers=1
    )
    tiny = transformers.DistilBertModel(config)
    rows = [*cpu_floor.run("cpu"), *cpu_gguf.run("cpu"), *cpu_dynamic.rows("tiny", tiny)]
    assert len(rows) == 2 * len(cpu_floor.PAIRS) + 4 + 1
    assert all(row.ratio > 0 for row in rows)
