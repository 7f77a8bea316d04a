"""The fused step of fewbits.optim.Quantized, against float64, the general path and the GPU."""

import contextlib
import copy
import functools
import math
import warnings

import pytest
import torch
from torch import nn

import emulator
import fewbits as fb
from fewbits._bench import optimizers as bench
from fewbits._bench.models.llama import Shape
from fewbits._quant import record_kernels
from fewbits._runtime import compile_kernel
from fewbits.optim import Quantized
from reference import assert_same

F32, BF16, F16 = torch.float32, torch.bfloat16, torch.float16
ADAMW = functools.partial(torch.optim.AdamW, lr=0.01, weight_decay=0.1)
AMSGRAD = functools.partial(
    torch.optim.Adam, lr=0.01, betas=(0.5, 0.6), weight_decay=0.1, amsgrad=True, maximize=True
)
MOMENTUM = functools.partial(torch.optim.SGD, lr=0.1, momentum=0.9, dampening=0.3, maximize=True)
NESTEROV = functools.partial(torch.optim.SGD, lr=0.1, momentum=0.8, nesterov=True, weight_decay=0.1)
SGD = functools.partial(torch.optim.SGD, lr=0.1)
# These have whole runs, a short last run, short rows, odd rows, and rows of several tasks.
SHAPES = [(33, 256), (5, 144), (7, 32), (3, 5, 3), (6, 131), (1,), (2, 8200)]
WHOLE_SPANS = [(33, 256), (5, 144), (7, 32), (16,)]


def slow(*case):
    return pytest.param(*case, marks=pytest.mark.slow)


def start(make, shapes, dtype=F32, device="cpu", is_wild=False, **options):
    """Returns an optimizer that has taken the first step, which is never fused if it has state."""
    generator = torch.Generator().manual_seed(0)
    parameters = [torch.randn(shape, generator=generator).to(device, dtype) for shape in shapes]
    optimizer = Quantized(make([nn.Parameter(p) for p in parameters]), **options)
    set_gradients(optimizer, 0, is_wild)
    optimizer.step()
    return optimizer


def parameters_of(optimizer):
    return [p for group in optimizer.param_groups for p in group["params"]]


def set_gradients(optimizer, seed, is_wild=False):
    """Wild ones give the first parameter some rows that leave the kernel's fast paths."""
    generator = torch.Generator().manual_seed(seed + 1)
    for index, p in enumerate(parameters_of(optimizer)):
        x, size = torch.randn(2, *p.shape, generator=generator)
        x = x * size.mul(2).exp() / 100
        if is_wild and index == 0:
            x[0, seed], x[1, 200 - seed], x[2], x[3, ::2] = math.nan, math.inf, 0, -0.0
            x[4:11] *= torch.tensor([1e-42, 1e-30, 1e-20, 1e-12, 1e4, 1e17, 1e36])[:, None]
        p.grad = x.to(p.dtype).to(p.device)


def tensors_of(optimizer):
    """Lists the values of each parameter and of its state."""
    return [
        x.dequantize() if isinstance(x, fb.QuantizedTensor) else x.detach()
        for p in parameters_of(optimizer)
        for x in (p, *optimizer.state.get(p, {}).values())
    ]


def assert_same_run(first, second):
    for pair in zip(tensors_of(first), tensors_of(second), strict=True):
        assert_same(*pair)


def count_general(optimizer):
    """Takes a step, and counts the parameters that the wrapped optimizer had to step itself."""
    counts, inner = [], optimizer.optimizer
    with pytest.MonkeyPatch.context() as patch:
        step = inner.step
        patch.setattr(inner, "step", lambda: (counts.append(len(parameters_of(inner))), step())[1])
        optimizer.step()
    return sum(counts)


def general_twin(optimizer):
    twin = copy.deepcopy(optimizer)
    twin.optimizer.register_step_pre_hook(lambda *_: None)
    return twin


def exact_step(make, optimizer):
    """Returns what `tensors_of` would after the next step, by torch's own step in float64."""
    values = iter([x.double() for x in tensors_of(optimizer)])
    exact = make([p.detach().double() for p in parameters_of(optimizer)])
    for p, twin in zip(parameters_of(optimizer), parameters_of(exact), strict=True):
        twin.grad, _ = p.grad.double(), next(values)
        exact.state[twin] = {name: next(values) for name in optimizer.state.get(p, {})}
    exact.step()
    return tensors_of(exact)


@pytest.mark.parametrize("make", [ADAMW, AMSGRAD, MOMENTUM, NESTEROV])
def test_a_step_is_torchs_in_float64(make, backend):
    # Stochastic rounding to 23 bits leaves only the errors of the arithmetic.
    optimizer = start(make, SHAPES, device=backend, state="e7m22:128")
    for step in range(1, 4):
        set_gradients(optimizer, step)
        expected = exact_step(make, optimizer)
        assert count_general(optimizer) == 0
        for found, wanted in zip(tensors_of(optimizer), expected, strict=True):
            assert ((found - wanted).abs() <= 2e-6 * wanted.abs() + 2e-7 * wanted.abs().max()).all()


CASES = [
    (ADAMW, F32, {"state": "e4m3:128"}),
    (ADAMW, BF16, {"state": "int8:32"}),
    (ADAMW, BF16, {}),
    (AMSGRAD, F16, {"state": {"exp_avg_sq": "int4:16", "max_exp_avg_sq": "mxfp8"}}),
    (AMSGRAD, F32, {"state": "bf16", "weights": "e3m2:64:bf16", "random_bits": 5}),
    (MOMENTUM, BF16, {"state": "e5m2", "weights": "bf16"}),
    (NESTEROV, F32, {"state": "nf4:512", "weights": "fixed12.8"}),
    (ADAMW, F32, {"state": "hif8:256"}),
    (SGD, F16, {}),
]


@pytest.mark.parametrize(("make", "dtype", "options"), CASES)
def test_it_rounds_as_the_general_path_does(make, dtype, options, device):
    """The paths clamp the first moment at different times, but these cases never need that."""
    fused = start(make, SHAPES, dtype, device, **options)
    general = general_twin(fused)
    set_gradients(fused, 1), set_gradients(general, 1)
    assert (count_general(fused), count_general(general)) == (0, len(SHAPES))
    pairs = zip(tensors_of(fused), tensors_of(general), strict=True)
    apart = [~torch.isclose(x, y, rtol=2e-6, atol=2e-7 * y.abs().max().item()) for x, y in pairs]
    # Both have the same random bits, so only a last bit of float32 can send a value the other way.
    assert sum(x.sum().item() for x in apart) <= 1e-3 * sum(x.numel() for x in apart)
    kinds = [
        [(type(x), x.dtype, getattr(x, "scheme", None)) for x in state.values()]
        for each in (fused, general)
        for state in each.state.values()
    ]
    assert kinds[: len(kinds) // 2] == kinds[len(kinds) // 2 :]


def test_a_coarse_first_moment_gives_no_step_beyond_adams_bound(device):
    make = functools.partial(torch.optim.Adam, lr=1, eps=1e-20)
    optimizer = start(make, [(64, 128)], device=device, state={"exp_avg": "int2:128"})
    (p,) = parameters_of(optimizer)
    before, p.grad = p.detach().clone(), torch.zeros_like(p)
    assert count_general(optimizer) == 0
    ratio = 0.1 / math.sqrt(0.001 * (1 - 0.81 / 0.999))
    bound = ratio * math.sqrt(1 - 0.999**2) / (1 - 0.9**2)
    assert (p - before).abs().max().item() == pytest.approx(bound, rel=1e-5)


def on_gpu(optimizer, gpu, **options):
    """Returns a twin for the GPU, and the context in which it runs the GPU's kernel."""
    if gpu == "cpu":
        return copy.deepcopy(optimizer), emulator.emulated_updates
    moved = [nn.Parameter(p.detach().cuda()) for p in parameters_of(optimizer)]
    twin = Quantized(type(optimizer.optimizer)(moved, lr=1), **options)
    twin.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    return twin, contextlib.nullcontext


@pytest.mark.parametrize(
    ("make", "dtype", "options", "shapes"),
    [
        (ADAMW, BF16, {"state": "e4m3:128"}, WHOLE_SPANS + [(16,)] * 20),
        (MOMENTUM, F32, {"state": "int4:32"}, [(11, 203), *SHAPES[3:6]]),
        slow(*CASES[1], [(257, 256), *WHOLE_SPANS]),
        slow(*CASES[3], [(11, 203), *SHAPES[3:6]]),
        *(slow(*CASES[index], WHOLE_SPANS) for index in (0, 2, 4, 5, 6)),
    ],
)
def test_the_gpu_has_the_cpus_bits(make, dtype, options, shapes, gpu):
    # Only millions of elements have some that lie within a rounding error of their threshold.
    shapes = [*shapes, (1024, 4096)] if gpu == "cuda" else shapes
    optimizer = start(make, shapes, dtype, is_wild=True, **options)
    twin, running = on_gpu(optimizer, gpu, **options)
    for step in (1, 2):
        set_gradients(optimizer, step, True), set_gradients(twin, step, True)
        optimizer.step()
        with running():
            assert count_general(twin) == 0
        assert_same_run(twin, optimizer)


def test_a_schedule_compiles_nothing_and_few_launches_step_all():
    optimizer = start(ADAMW, [(4, 128), (128,), (64,)], BF16, state="e4m3:128")
    optimizer.add_param_group({"params": [nn.Parameter(torch.ones(256, dtype=BF16))]})
    optimizer.param_groups[1]["weight_decay"] = 0
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer.optimizer, 0.1, total_steps=9)
    set_gradients(optimizer, 1)
    optimizer.step()
    with record_kernels() as sources:
        for _ in range(3):
            schedule.step()
            optimizer.step()
    assert len(sources) == 1 and "fewbits_update" in sources[0]


@pytest.mark.slow
@pytest.mark.parametrize("target", ["sm_80", "sm_90a"])
def test_the_spans_stay_in_registers(target):
    optimizer = start(ADAMW, [(4, 128)], BF16, state="e4m3:128")
    with record_kernels() as sources:
        optimizer.step()
    kernel = compile_kernel(sources[0], target)
    assert kernel.spilled_bytes == kernel.stack_bytes == 0


def test_a_scheduler_of_the_wrapped_optimizer_sees_the_step():
    optimizer = start(ADAMW, [(128,)], state="e4m3:128")
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer.optimizer, 0.5)
    optimizer.step()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        schedule.step()


def test_a_scaler_and_a_compiler_take_the_same_step():
    plain, scaled, compiled = (start(ADAMW, [(4, 128)], state="e4m3:128") for _ in range(3))
    scaler, (p,) = torch.amp.GradScaler("cpu"), parameters_of(scaled)
    gradient = p.grad
    for factor in (math.inf, 1):
        scaled.zero_grad()
        scaler.scale((p * gradient).sum() * factor).backward()
        scaler.step(scaled), scaler.update()
    plain.step()
    torch.compile(compiled.step, backend="eager")()
    assert_same_run(scaled, plain), assert_same_run(compiled, plain)


@pytest.mark.parametrize("make", [ADAMW, NESTEROV])
def test_a_tensor_is_as_good_a_rate_as_a_number(make, device):
    plain, other = (start(make, SHAPES[:2], BF16, device, state="e4m3:128") for _ in range(2))
    other.param_groups[0]["lr"] = rate = torch.zeros((), dtype=torch.float64, device=device)
    for value in (0.3, 0.01):
        plain.param_groups[0]["lr"] = value
        rate.fill_(value)
        assert count_general(plain) == count_general(other) == 0
    assert_same_run(plain, other)


@pytest.mark.parametrize(("make", "dtype", "options"), CASES[:7])
def test_a_run_resumes_exactly(make, dtype, options, device, tmp_path):
    first, second = (start(make, SHAPES[:5], dtype, device, **options) for _ in range(2))
    first.step()
    torch.save(first.state_dict(), tmp_path / "state.pt")
    second.load_state_dict(torch.load(tmp_path / "state.pt", "cpu", weights_only=True))
    for p, saved in zip(parameters_of(second), parameters_of(first), strict=True):
        p.data.copy_(saved.data)
    assert count_general(first) == count_general(second) == 0
    assert_same_run(first, second)


def test_state_that_was_loaded_as_floats_is_packed_by_the_same_step(device):
    first, second = (start(ADAMW, SHAPES, BF16, device, state="e4m3:128") for _ in range(2))
    for state in second.state.values():
        state["exp_avg"] = state["exp_avg"].dequantize()
    assert count_general(first) == count_general(second) == 0
    assert_same_run(first, second)
    assert all(str(state["exp_avg"].scheme) == "e4m3:128" for state in second.state.values())


def test_threads_and_neighbours_change_no_bit(set_threads):
    first, second = (start(ADAMW, SHAPES, BF16, state="int8:128") for _ in range(2))
    gradients = [p.grad for p in parameters_of(second)]
    set_threads(3)
    first.step()
    set_threads(1)
    seed = second.param_groups[0]["rounding_seed"].clone()
    for p, gradient in zip(parameters_of(second), gradients, strict=True):
        second.zero_grad()
        # This one is strided.
        p.grad = torch.stack([gradient, gradient], -1)[..., 0]
        second.param_groups[0]["rounding_seed"].copy_(seed)
        assert count_general(second) == 0
    assert_same_run(first, second)


class Subclass(torch.optim.AdamW):
    pass


@pytest.mark.parametrize(
    ("make", "dtype", "options"),
    [
        *((ADAMW, F32, {"state": x}) for x in ("int8:row", "nvfp4", "uint8:32", "e4m3", "int8:48")),
        (ADAMW, F32, {"state": "e4m3:128", "state_rounding": {"exp_avg": "nearest_even"}}),
        (ADAMW, BF16, {"weights": "e4m3:128"}),
        (ADAMW, torch.float64, {"state": "e4m3:128"}),
        (Subclass, F32, {"state": "e4m3:128"}),
        (functools.partial(ADAMW, betas=tuple(torch.tensor([0.9, 0.99]))), BF16, {}),
    ],
)
def test_other_cases_take_the_general_path(make, dtype, options):
    assert count_general(start(make, [(4, 96)], dtype, **options)) == 1


def test_each_parameter_takes_the_path_that_suits_it():
    optimizer = start(ADAMW, [(4, 128), (), (0, 128), (4, 128), (2, 32)], state="e4m3:128")
    transposed = parameters_of(optimizer)[3]
    transposed.data = transposed.data.t().contiguous().t()
    optimizer.state[parameters_of(optimizer)[4]].clear()
    assert count_general(optimizer) == 4
    optimizer.param_groups[0]["state"] = "int8:32"
    assert (count_general(optimizer), count_general(optimizer)) == (5, 3)
    assert [state["step"].item() for state in optimizer.state.values()].count(4) == 4


def test_a_converted_weight_is_fused_and_autograd_sees_the_write():
    layer = nn.Sequential(nn.Linear(64, 8))
    fb.nn.convert(layer, "e4m3:row", "e4m3:row", gradients="e5m2:row")
    simulated = nn.Sequential(nn.Linear(64, 8))
    fb.nn.convert(simulated, "int4:32", simulate=True)
    optimizer = Quantized(ADAMW([*layer.parameters(), *simulated.parameters()]), state="int8:32")
    set_gradients(optimizer, 0)
    optimizer.step()
    loss = layer[0].bias.square().sum()
    assert count_general(optimizer) == 0
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_cuda_graph_replays_the_step(cuda):
    make = functools.partial(ADAMW, capturable=True)
    eager, graphed = (start(make, SHAPES, BF16, cuda, state="e4m3:128") for _ in range(2))
    for each in (eager, graphed):
        each.param_groups[0]["lr"] = torch.tensor(0.01, device=cuda)
        each.step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        graphed.step()
    for rate in (0.1, 0.02):
        eager.param_groups[0]["lr"].fill_(rate), graphed.param_groups[0]["lr"].fill_(rate)
        eager.step(), graph.replay()
    assert_same_run(eager, graphed)


def test_the_benchmark_checks_its_rows(monkeypatch):
    monkeypatch.setattr("fewbits._bench.harness.time_sides", lambda *_: [1.0, 2.0])
    tiny = Shape(vocabulary=8, width=32, inner=48, blocks=1, heads=2, key_heads=1)
    with torch.no_grad():
        assert [row.ratio for row in bench.run("cpu", tiny, 3)] == [2.0] * 7
        monkeypatch.setattr("fewbits._quant.updates.Update.run", lambda *_: None)
        with pytest.raises(RuntimeError, match="wrong result"):
            next(bench.run("cpu", tiny, 3))
