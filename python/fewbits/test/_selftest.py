"""`fewbits selftest` runs quantization and a range of GEMM plans on the user's own hardware.

Nearly every test costs a GPU a compilation or two, so there are few, and each takes another path.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch

from .. import _native
from .._formats import scheme as parse
from .._native import OpClass, complex_transform, dtype, layout
from .._quant import Given, eager, recipe_of
from .._tensor import fake_quantize
from .._tensor.quantize import quantize
from ..gemm import Gemm, Mode
from ._tensors import assert_within, random_values
from .gemm._calls import GemmCases
from .gemm._cases import Case
from .gemm._subject import Subject

_Test = Callable[[torch.device], None]

_THREADS = 4
_SMALL, _LARGE = Case(5, 144, 1040, "scaled"), Case(131, 272, 656)

# Each entry has a name, a function that makes the plan, and the problem to run.
_PLANS: list[tuple[str, Callable[[], Gemm], Case]] = [
    ("int8, exact", lambda: Gemm(dtype.s8, dtype.s8), _SMALL._replace(epilogue=None)),
    ("int8, zero points", lambda: Gemm("uint8:row:zp", "int8:row", activation="relu"), _SMALL),
    (
        "int8 to int8, warp-level",
        lambda: Gemm("int8", "int8:row", "int8", op_class=OpClass.WmmaTensorOp),
        Case(67, 80, 272, "scaled"),
    ),
    ("fp8, row scales", lambda: Gemm("e4m3:row", "e4m3:row", dtype.bf16), _LARGE),
    ("fp8, block scales", lambda: Gemm("e4m3:128", "e4m3:128x128"), _LARGE),
    (
        "bfloat16, grouped",
        lambda: Gemm(dtype.bf16, dtype.bf16),
        Case(24, 144, 272, None, "grouped"),
    ),
    (
        "float16, split K",
        lambda: Gemm(
            dtype.f16, dtype.f16, split_k=3, mode=Mode.GemmSplitKParallel, activation="gelu"
        ),
        _SMALL,
    ),
    ("bfloat16 by mxfp4", lambda: Gemm(dtype.bf16, "mxfp4"), _SMALL),
    ("bfloat16 by q4_k", lambda: Gemm(dtype.bf16, "q4_k", dtype.bf16), Case(5, 144, 1024)),
    ("float16 by rotated hif4", lambda: Gemm(dtype.f16, "hif4:had64"), Case(5, 144, 1024)),
    (
        "complex int4, interleaved",
        lambda: Gemm(
            dtype.cs4,
            dtype.cs4,
            layout_a=layout.ColumnMajorInterleaved32,
            transform_b=complex_transform.conj,
        ),
        Case(33, 17, 67, "whole"),
    ),
]


def run(devices: Sequence[str]) -> bool:
    """Prints a row for each test on each device, and returns whether all of them passed."""
    failures = total = 0
    for name in devices:
        device = torch.device(name)
        is_gpu = device.type == "cuda"
        hardware = torch.cuda.get_device_name(device) if is_gpu else _native.runtime.active_isa()
        print(f"{device} ({hardware})")
        tests = dict(_tests())
        # A GPU's time goes on compiling, which releases the GIL, so the tests run in threads.
        with ThreadPoolExecutor(_THREADS) as pool:
            faults = pool.map(functools.partial(_fault_of, device=device), tests.values())
            for title, fault in zip(tests, faults, strict=True):
                print(f"  {title:<34}{f'FAILED: {fault}' if fault else 'ok'}", flush=True)
                failures, total = failures + bool(fault), total + 1
    print(f"{failures} of {total} tests FAILED" if failures else f"all {total} tests passed")
    return not failures


def _fault_of(test: _Test, device: torch.device) -> str | None:
    try:
        test(device)
    except Exception as error:  # One broken path must not hide the others.
        return f"{type(error).__name__}: {error}"
    return None


def _tests() -> Iterator[tuple[str, _Test]]:
    yield "casts, against torch", _casts
    yield "scales, against torch", _scales
    yield "packing, zero points, stochastic", _packing
    yield "levels, rotation", _levels
    for title, make_plan, case in _PLANS:
        yield f"gemm: {title}", functools.partial(_gemm, make_plan, case)


def _sample() -> torch.Tensor:
    """Returns bfloat16 values over many binades. They often lie on a narrower format's ties."""
    digits, exponents = (random_values(dtype.f64, (37, 384), seed) for seed in (0, 1))
    return (digits * (8 * exponents).exp2()).bfloat16().float()


def _casts(device: torch.device) -> None:
    x = _sample()
    x = torch.cat([x, x * 1.0009765625, x * 1.00390625])
    for kind in (torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.float8_e5m2):
        assert_within(fake_quantize(x.to(device), kind), x.to(kind).float())


def _scales(device: torch.device) -> None:
    x = _sample()
    scale = x.abs().amax(-1, keepdim=True) / torch.tensor(127.0)
    q = quantize(x.to(device), "int8:row")
    assert q.scale is not None, "int8:row has no scales"
    assert_within(q.scale, scale)
    assert_within(q.codes(), (x / scale).round())

    blocks = x.view(-1, 32)
    # frexp's exponent is floor(log2) + 1, and e4m3's top binade is 2^8.
    scale = (blocks.abs().amax(-1, keepdim=True).frexp().exponent - 9.0).exp2()
    expected = (blocks / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale
    assert_within(fake_quantize(x.to(device), "mxfp8"), expected.view_as(x))


def _packing(device: torch.device) -> None:
    """Checks the device's codes against the CPU's fake quantization, as torch has none of these."""
    x = _sample()
    for scheme, rounding in (("nvfp4", None), ("int3:128:zp", None), ("hif8", "stochastic")):
        q = quantize(x.to(device), scheme, rounding=rounding, seed=7)
        assert_within(q.dequantize(), fake_quantize(x, scheme, rounding=rounding, seed=7))


def _levels(device: torch.device) -> None:
    """Checks the device's kernels against the same procedure in torch's operators on the CPU."""
    x = _sample()
    for name in ("hif4", "q4_k", "int4:32:had32"):
        recipe = recipe_of(parse(name), is_portable=True)
        expected, _ = eager.fake_quantize(x, recipe, Given(), x.dtype)
        assert_within(quantize(x.to(device), name).dequantize(), expected)


def _gemm(make_plan: Callable[[], Gemm], case: Case, device: torch.device) -> None:
    trial = GemmCases().run(Subject(make_plan()), case, device, seed=0)
    if trial.refusal:
        raise AssertionError(f"the plan refuses {case}: {trial.refusal}")
    if trial.fault:
        raise AssertionError(f"the {trial.kernel} is wrong for {case}: {trial.fault}")
