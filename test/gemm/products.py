"""Operands and float64 references for the GEMM tests."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import fewbits as fb
from fewbits._ops import explain, front_end

ACTIVATIONS = {
    None: lambda y: y,
    "relu": torch.relu,
    "relu6": torch.nn.functional.relu6,
    "gelu": torch.nn.functional.gelu,
    "gelu_tanh": lambda y: torch.nn.functional.gelu(y, approximate="tanh"),
    "silu": torch.nn.functional.silu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
}


def generator(*seeds):
    return torch.Generator().manual_seed(hash(seeds) % 2**31)


def random(kind, shape, device, seed=0):
    """Normal data, as a torch dtype or quantized to a scheme."""
    x = torch.randn(shape, generator=generator(seed, *shape)).to(device)
    return x.to(kind) if isinstance(kind, torch.dtype) else fb.quantize(x, kind)


def exact(kind, shape, device, seed=0):
    """Small whole numbers under scales that are powers of two: every order of a sum is exact."""
    rng = generator(seed, *shape)

    def integers(low, high, size):
        return torch.randint(low, high + 1, tuple(size), generator=rng)

    values = integers(-2, 2, shape).float()
    if isinstance(kind, torch.dtype):
        return (values if kind.is_signed else values + 2).to(kind).to(device)
    scheme = fb.scheme(kind)
    codes = fb.quantize(values + 2 * str(scheme).startswith("u"), scheme.element, scale=1).codes()
    given = {}
    if scheme.block is not None:
        grid = fb.quantize(values, scheme).scale.shape
        given["scale"] = 2.0 ** integers(-1, 1, grid).to(device)
    if scheme.zero_point:
        given["zero_point"] = integers(0, 3, grid).to(device)
    if scheme.global_scale:
        given["global_scale"] = 0.5
    return fb.from_codes(codes.to(device), scheme, **given)


def wide(x):
    return (x.dequantize(torch.float32) if isinstance(x, fb.QuantizedTensor) else x).double()


def as_multiplied(function, *operands, **keywords):
    """Returns the operands as the CPU's kernel for that call takes them, which may be rounded."""
    if "rounded" not in fb.explain(function, *operands, **keywords):
        return operands
    return [wide(each).float().bfloat16() for each in operands]


def assert_exact(result, expected):
    expected = expected.float().to(result.dtype) if result.dtype.itemsize < 4 else expected
    torch.testing.assert_close(result.double(), expected.double(), rtol=0, atol=0, equal_nan=True)


def assert_product(result, a, b, addend=None, activation=None, sum_error=None):
    """Each element against float64. A float32 sum of K terms errs by K / 2^24 of their sizes, and
    the epilogue rounds a few times more. No activation here has a slope above 1.2."""
    a, b = wide(a), wide(b)
    addend = torch.zeros((), device=a.device) if addend is None else wide(addend)
    expected = ACTIVATIONS[activation](a @ b + addend)
    sum_error = (a.shape[-1] + 8) * 2.0**-24 + (sum_error or 0)
    bound = 1.2 * sum_error * (a.abs() @ b.abs() + addend.abs())
    limits = torch.finfo(result.dtype)
    bound = bound + (limits.eps / 2 + 2.0**-21) * (expected.abs() + bound + limits.tiny)
    assert result.shape == expected.shape
    excess = ((result.double() - expected).abs() / bound.clamp_min(1e-300)).nan_to_num(nan=1e9)
    assert not excess.numel() or excess.max() <= 1, f"an error is {excess.max():.3g} of its bound"


def fp8_error(*kinds):
    """Tensor cores keep 14 bits through the four instructions between two promotions."""
    is_fp8 = all(any(name in str(kind) for name in ("e4m3", "e5m2")) for kind in kinds)
    return 4 * 2.0**-13 if is_fp8 else 0


def planned(plan, size=None, **arguments):
    """Returns the GPU kernels that a plan chooses. Tensors on the CPU describe a call too."""
    if size:
        request = plan._request_for_size(size, None, **arguments)
    else:
        (request,) = plan._requests(**arguments)
    return explain.planned(request, has_stand_ins=True)[0].implementation


def assert_opcheck(monkeypatch, function):
    """Checks both of our operators on the arguments that the function gives them."""
    seen = []

    class Recording(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if operator is torch.ops.fewbits._product.default:
                seen.append((operator, args))
            return operator(*args, **kwargs or {})

    with Recording():
        function()
    with monkeypatch.context() as patch:
        patch.setattr(front_end, "records_whole_calls", lambda: True)
        for name in ("_multiply", "_multiply_fused"):
            whole = getattr(front_end, name)
            patch.setattr(front_end, name, lambda *args, op=whole: seen.append((op, args)) or [0])
        function()
    assert len(seen) == 2
    for operator, arguments in seen:
        assert set(torch.library.opcheck(operator, arguments).values()) == {"SUCCESS"}
