"""The path of devices that have no kernels, forced on the CPU and on CUDA."""

import ctypes

import pytest
import torch

import fewbits as fb
from conv.convolutions import TORCHS, Sizes, random_sizes, reference, reference_gradients
from fewbits import _native
from fewbits._ops.call import Call
from fewbits.conv import Conv, Operator
from fewbits.gemm import Gemm, _portable
from fewbits.gemm._nvidia import OnNvidia
from gemm.products import ACTIVATIONS, assert_exact, assert_product, exact, random, wide

BF16, F32 = torch.bfloat16, torch.float32
CONVOLUTIONS = {1: fb.conv1d, 2: fb.conv2d, 3: fb.conv3d}


@pytest.fixture
def anywhere(device, monkeypatch):
    """A device without kernels. On CUDA, torch passes for a ROCm build."""
    monkeypatch.setattr("fewbits._ops.cache.plans", {})
    monkeypatch.setattr(OnNvidia, "launcher", None)
    if device == "cuda":
        monkeypatch.setattr(torch.version, "hip", "7.0")
    else:
        monkeypatch.setattr(_portable, "has_kernels", lambda _: False)
    return device


@pytest.fixture
def portable(anywhere, monkeypatch):
    """The same, where a call may not go to the CPU's kernels either."""
    monkeypatch.setattr("fewbits.gemm._devices.ByWayOfCopies", None)
    return anywhere


def test_rocm_and_other_devices_have_no_kernels(monkeypatch):
    names = ("cpu", "cuda", "xpu")
    assert [_portable.has_kernels(torch.device(name)) for name in names] == [True, True, False]
    monkeypatch.setattr(torch.version, "hip", "7.0")
    assert [_portable.has_kernels(torch.device(name)) for name in names] == [True, False, False]


def test_a_plan_is_kept_only_for_tensors_that_dlpack_describes():
    class OnRocm:
        def __init__(self, *shape):
            self.tensor = torch.ones(shape)

        def __dlpack__(self):
            capsule, get_pointer = self.tensor.__dlpack__(), ctypes.pythonapi.PyCapsule_GetPointer
            get_pointer.restype = ctypes.c_void_p
            address = get_pointer(ctypes.py_object(capsule), b"dltensor")
            ctypes.c_int32.from_address(address + 8).value = 10
            return capsule

    calls = [Call(x, x) for x in (torch.ones(2, 3), torch.ones(2, 3), torch.ones(3, 2))]
    first, *others = (_native.gemm_call.signature(None, call) for call in calls)
    assert first == others[0] != others[1]
    for x in (OnRocm(2, 3), "no DLPack", torch.ones(2, 3, device="meta")):
        assert _native.gemm_call.signature(None, Call(x, x)) is None
    with pytest.raises(ValueError, match="CPU and CUDA tensors"):
        _native.runtime.prefer_huge_pages(OnRocm(2, 3))


@pytest.mark.parametrize(
    "kinds",
    [
        (BF16, "int4:32:zp"),
        (F32, "nvfp4"),
        ("uint8:row:zp", "int8:row"),
        ("e4m3:32", "e4m3:32x32"),
        (torch.float8_e5m2, torch.float64),
    ],
    ids=str,
)
@pytest.mark.parametrize("activation", [None, "relu", "gelu_tanh"])
def test_linear(kinds, activation, portable):
    w, bias = random(kinds[1], (19, 96), portable, 1), random(F32, (19,), portable)
    # The second call of a kind reuses what the first worked out, and the third is of another.
    for seed, shape in enumerate([(2, 5, 96), (2, 5, 96), (3, 96)]):
        x, r = random(kinds[0], shape, portable, seed), random("int8", (shape[-2], 19), portable)
        keywords = {"activation": activation, "residual": r, "out_dtype": F32}
        with torch.autocast(portable, BF16):
            y = fb.linear(x, w, bias, **keywords)
        assert_product(y, x, w.t(), wide(bias) + wide(r), activation)
    assert fb.explain(fb.linear, x, w).startswith("portable kernel in torch's operators")


@pytest.mark.parametrize(
    ("a", "b", "bias"),
    [
        ((8,), (8, 5), (5,)),
        ((3, 8), (8,), (1,)),
        ((8,), (2, 8, 5), (2, 5)),
        ((2, 1, 3, 8), (4, 8, 5), (4, 5)),
    ],
    ids=str,
)
def test_vectors_and_batches_as_the_kernels_take_them(a, b, bias, portable):
    a, b, bias = exact(F32, a, portable), exact(F32, b, portable, 1), exact(F32, bias, portable)
    row = bias[:, None] if a.dim() > 2 else bias
    out = torch.ones_like(a @ b)
    assert Gemm(F32, F32)(a, b, out, bias=bias, alpha=-2, beta=3, out=out) is out
    assert_exact(out, -2 * wide(a) @ wide(b) + 3 + row)


def test_long_sums_of_integers_stay_exact(portable):
    codes = torch.full((1, 2**16 + 1), 127, dtype=torch.int8, device=portable)
    other = codes.clone()
    other[:, 2**15 + 1 :] = -127
    x, w = (fb.from_codes(each, "int8", scale=1.0) for each in (codes, other))
    assert fb.linear(x, w).item() == 127**2


@pytest.mark.parametrize(
    ("scheme", "given"),
    [("e4m3", {}), ("uint4", {"scale": 3.0, "zero_point": 7}), ("int8:row", {})],
    ids=str,
)
def test_a_quantized_result(scheme, given, portable):
    x, w = exact(F32, (5, 32), portable), exact("int4:16", (7, 32), portable, 1)
    y = fb.linear(x, w, out_scheme=scheme, **{f"out_{name}": given[name] for name in given})
    assert_exact(wide(y), wide(fb.quantize((wide(x) @ wide(w).t()).float(), scheme, **given)))


def test_groups(portable):
    a, b = exact(BF16, (12, 32), portable), exact("mxfp4", (3, 8, 32), portable, 1).mT
    bias, c = exact(F32, (3, 8), portable), exact(F32, (8,), portable)
    plan, ends = Gemm(BF16, "mxfp4", F32), torch.tensor([4, 4, 9], device=portable).int()
    groups = [wide(a[:4]) @ wide(b)[0] + bias[0], wide(a[4:9]) @ wide(b)[2] + bias[2]]
    expected = torch.cat([torch.cat(groups) + c, torch.zeros(3, 8, device=portable)])
    assert_exact(plan(a, b, c, bias=bias, offsets=ends), expected)
    with pytest.raises(ValueError, match="must rise"):
        plan(a, b, offsets=ends.flip(0))


def test_a_converted_model_runs_and_passes_gradients(portable):
    model = torch.nn.Sequential(torch.nn.Linear(64, 16), torch.nn.ReLU()).to(portable)
    fb.nn.convert(model, weights="int4:32")
    x = random(F32, (3, 64), portable).requires_grad_()
    y = model(x)
    expected = ACTIVATIONS["relu"](x @ model[0].weight.dequantize().t() + model[0].bias)
    torch.testing.assert_close(y, expected)
    torch.testing.assert_close(*(torch.autograd.grad(each.sum(), x) for each in (y, expected)))


@pytest.mark.parametrize("seed", range(12))
def test_convolutions_and_their_gradients(seed, portable):
    sizes = random_sizes(seed)
    kinds = [(F32, "int4:row"), ("uint8:zp", "int8:row"), (F32, F32)][seed % 3]
    x, w = exact(kinds[0], sizes.input, portable), exact(kinds[1], sizes.weight, portable, 1)
    bias, convolve = exact(F32, sizes.weight[:1], portable), CONVOLUTIONS[sizes.rank]
    for _ in range(2):
        assert_exact(convolve(x, w, bias, **sizes.keywords).cpu(), reference(sizes, x, w, bias))
    if kinds == (F32, F32):
        y = convolve(x.requires_grad_(), w.requires_grad_(), **sizes.keywords)
        gradient = exact(F32, y.shape, portable, 2)
        expected = reference_gradients(sizes, x, w, gradient)
        for found, wanted in zip(torch.autograd.grad(y, (x, w), gradient), expected, strict=True):
            assert_exact(found.cpu(), wanted)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_uneven_padding_and_a_mirrored_filter(portable):
    x, w = exact(F32, (2, 3, 6, 7), portable), exact(F32, (4, 3, 2, 3), portable, 1)
    y = TORCHS[2](x.requires_grad_(), w.requires_grad_().flip(2, 3), padding="same")
    gradient = exact(F32, y.shape, portable, 2)
    expected = (y, *torch.autograd.grad(y, (x, w), gradient))
    operands = {
        Operator.fprop: (x, w),
        Operator.dgrad: (gradient, w),
        Operator.wgrad: (gradient, x),
    }
    for (operator, pair), wanted in zip(operands.items(), expected, strict=True):
        plan = Conv(F32, F32, operator=operator)
        found = plan(*pair, padding="same", mode=fb.conv.Mode.convolution, shape=wanted.shape)
        assert_exact(found, wanted.detach().round())


@pytest.mark.parametrize("batch_invariant", [False, True])
def test_a_convolution_with_a_given_scale(batch_invariant, anywhere):
    sizes = Sizes((2, 8, 5, 5), (4, 8, 3, 3), padding=1)
    x, w = exact("int8", sizes.input, anywhere), exact("int8:row", sizes.weight, anywhere, 1)
    expected = fb.quantize(reference(sizes, x, w).float(), "uint8", scale=0.7, zero_point=99)
    keywords = {"out_scheme": "uint8", "out_scale": 0.7, "out_zero_point": 99}
    for _ in range(2):
        y = fb.conv2d(x, w, padding=1, batch_invariant=batch_invariant, **keywords)
        assert_exact(wide(y).cpu(), wide(expected))


def test_what_torch_cannot_express_is_done_on_the_cpu(anywhere):
    ones = torch.ones(1, 300, device=anywhere)
    # bfloat16 has 8 digits, so 256 + 1 is 256 again.
    assert fb.linear(ones, ones, accumulator=fb.Accumulator("bf16")).item() == 256
    assert fb.conv1d(ones[None], ones[None], accumulator=fb.Accumulator("bf16")).item() == 256
    big = torch.full((1, 3), 2**30 + 1, dtype=torch.int32, device=anywhere)
    assert Gemm(torch.int32, torch.int32)(big, big.t()).item() == 3 * (2**30 + 1) ** 2
    z = torch.full((1, 2), 1 + 2j, device=anywhere)
    assert Gemm(z.dtype, z.dtype)(z, z.t()).item() == 2 * (1 + 2j) ** 2
