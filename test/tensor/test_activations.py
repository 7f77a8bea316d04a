"""What lies between a network's layers takes 8-bit tensors, and has the bits of float32."""

import contextlib
import math

import pytest
import torch
import torch.nn.functional as F

import emulator
import fewbits as fb
from fewbits._quant import record_kernels
from fewbits._runtime import compile_kernel

SCHEMES = ["int8", "uint8:zp", "int8:axis1:zp", "e4m3:axis1", "e5m2", "uint8:axis0"]
TORCH_DTYPES = {
    "int8": torch.int8,
    "uint8": torch.uint8,
    "e4m3": torch.float8_e4m3fn,
    "e5m2": torch.float8_e5m2,
}
ADD_AND_RELU = fb.Expression(lambda a, b: (a + b).relu())


def last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


def activation(scheme, shape, is_last=True, seed=0, signs=True, float_zeros=False):
    """Draws every code alike, but few that are not finite. Half of the scales are negative."""
    generator = torch.Generator().manual_seed(seed)
    codes = torch.randint(256, shape, generator=generator, dtype=torch.uint8)
    dtype = TORCH_DTYPES[scheme.split(":")[0]]
    is_kept = codes.view(dtype).float().isfinite() | (torch.rand(shape, generator=generator) < 0.2)
    codes = (last if is_last else torch.clone)(codes * is_kept).view(dtype)
    if fb.scheme(scheme).block is None:
        return fb.from_codes(codes, scheme)
    count = shape[int(scheme.split("axis")[1][0])] if "axis" in scheme else 1
    scale = torch.rand(count, generator=generator) * 0.1 + 0.01
    zero = torch.randint(120, (count,), generator=generator) if "zp" in scheme else None
    q = fb.from_codes(codes, scheme, scale=scale, zero_point=zero + 0.3 if float_zeros else zero)
    if signs:
        q.scale.view(-1)[1 - seed % 2 :: 2].neg_()
    return q


def values(q):
    """Decodes by torch's own types and arithmetic."""
    q = q.cpu()
    x = q.view(TORCH_DTYPES[str(q.scheme).split(":")[0]]).float()
    x = x if q.zero_point is None else x - q.zero_point.float()
    return x if q.scale is None else x * q.scale


def assert_same(found, expected, is_packed, like=None):
    assert isinstance(found, fb.QuantizedTensor) == is_packed
    if like is not None and found.numel():
        assert (found.stride(1) == 1) == (like.stride(1) == 1) or math.prod(found.shape[2:]) == 1
    found = values(found) if is_packed else found.cpu()
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


def encoded(x, scheme, scale, zero_point=None):
    """Gives the values that quantizing must, by torch's own rounding."""
    dtype = TORCH_DTYPES[scheme.split(":")[0]]
    scale = scale.view(-1, *[1] * (x.dim() - 2)) if torch.is_tensor(scale) else torch.tensor(scale)
    t, zero = x / scale, zero_point or 0
    if dtype.is_floating_point:
        most = torch.finfo(dtype).max
        t = torch.where(x.isinf() & (dtype == torch.float8_e5m2), t, t.clamp(-most, most))
        return t.to(dtype).float() * scale
    ends = torch.iinfo(dtype)
    return ((t.nan_to_num(0) + zero).round().clamp(ends.min, ends.max) - zero) * scale


def adaptive_average(x, sizes):
    """Torch divides once for each axis, so this takes its plain average of each window."""
    y = x.new_empty(*x.shape[:2], *sizes)
    for index in torch.cartesian_prod(*map(torch.arange, sizes)).view(-1, 2).tolist():
        ends = zip(index, x.shape[2:], sizes, strict=True)
        part = x[(..., *[slice(i * n // m, -(-(i + 1) * n // m)) for i, n, m in ends])]
        y[..., index[0], index[1]] = F.avg_pool2d(part, part.shape[2:])[..., 0, 0]
    return y


POOLINGS = {
    "max 3/2": ((2, 80, 7, 32), lambda x: F.max_pool2d(x, 3, 2, 1)),
    "max 3/1": ((2, 3, 4, 144), lambda x: F.max_pool2d(x, 3, 1, 1)),
    "max 2": ((2, 12, 4, 144), torch.nn.MaxPool2d(2)),
    "max dilated": ((2, 20, 9, 37), lambda x: F.max_pool2d(x, (2, 3), (3, 1), 1, 2, True)),
    "max 1d": ((2, 16, 75), lambda x: F.max_pool1d(x, 9, 2, 4, ceil_mode=True)),
    "max 3d": ((2, 8, 5, 4, 8), lambda x: F.max_pool3d(x, 3, 2, 1)),
    "max adaptive": ((2, 16, 7, 10), lambda x: F.adaptive_max_pool2d(x, (3, None))),
    "max 3/2 dilated": ((2, 3, 9, 70), lambda x: F.max_pool2d(x, 3, 2, 1, 2)),
    "max 4/2": ((3, 7, 6, 9), lambda x: F.max_pool2d(x, 4, 2, 2)),
    "avg small planes": ((5, 27, 3, 3), lambda x: F.avg_pool2d(x, 3, 3, 1)),
    "avg 2": ((2, 80, 4, 80), torch.nn.AvgPool2d(2)),
    "avg 3/1": ((2, 5, 4, 72), lambda x: F.avg_pool2d(x, 3, 1, 1, count_include_pad=False)),
    "avg ceil": ((2, 36, 6, 10), lambda x: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True)),
    "avg 1d": ((2, 4, 40), lambda x: F.avg_pool1d(x, 5, 2, 2)),
    "avg 3d": ((2, 16, 4, 5, 6), lambda x: F.avg_pool3d(x, 2, (1, 2, 3), 1, divisor_override=7)),
    "avg global": ((2, 32, 7, 11), torch.nn.AdaptiveAvgPool2d(1)),
    "avg adaptive": ((2, 16, 7, 3), torch.nn.AdaptiveAvgPool2d((3, 5))),
}


def check_pooling(name, scheme, is_last, device, **options):
    shape, function = POOLINGS[name]
    q = activation(scheme, shape, is_last, **options)
    x = values(q).contiguous()
    expected = function(x)
    if isinstance(function, torch.nn.AdaptiveAvgPool2d):
        expected = adaptive_average(x, expected.shape[2:])
    assert_same(function(q.to(device)), expected, name.startswith("max"), q)


@pytest.mark.parametrize("name", POOLINGS)
def test_pooling(backend, name):
    for is_last in (True, False):
        for scheme in SCHEMES:
            check_pooling(name, scheme, is_last, backend)
        check_pooling(name, "uint8:zp", is_last, backend, seed=1, float_zeros=True)


@pytest.mark.parametrize("name", ["max 3/2", "avg 2", "avg global"])
def test_threads_pool_their_own_lines(backend, set_threads, name):
    """A vector that passes a line's end must not overwrite the next task's results."""
    set_threads(2)
    q, function = activation("int8:axis1:zp", (3, 37, 45, 43), False), POOLINGS[name][1]
    x = values(q)
    expected = adaptive_average(x, (1, 1)) if name == "avg global" else function(x)
    assert_same(function(q.to(backend)), expected, name.startswith("max"), q)


def check_recoding(scheme, shape, is_last, device, target, signs=False):
    a, b = (activation(scheme, shape, is_last, seed, signs) for seed in (0, 1))
    scale = torch.linspace(0.02, 0.09, shape[1]) if "axis" in target else 0.05
    zero = 7 if "zp" in target else None
    found = fb.quantize(
        a.to(device),
        target,
        scale=scale.to(device) if "axis" in target else scale,
        zero_point=zero,
        prologue=ADD_AND_RELU,
        inputs=(b.to(device),),
    )
    assert_same(found, encoded((values(a) + values(b)).relu(), target, scale, zero), True, a)


SHAPES = [(2, 48, 9, 8), (2, 5, 7, 7), (1, 600, 1, 3), (1, 2, 30, 37)]


@pytest.mark.parametrize("scheme", SCHEMES)
def test_elementwise_functions(backend, scheme):
    for shape in SHAPES:
        for is_last in (True, False):
            a, b = activation(scheme, shape, is_last), activation("int8", shape, not is_last, 1)
            x, y, a, b = values(a), values(b), a.to(backend), b.to(backend)
            assert_same(F.relu(a), x.relu(), True, a)
            assert_same(F.relu6(a), x.clamp(0, 6), False, a)
            assert_same(a + b, x + y, False, a)
            found = fb.quantize(a, "uint8:zp", scale=0.07, zero_point=100)
            assert_same(found, encoded(x, "uint8", 0.07, 100), True, a)
            assert F.relu(a, inplace=True) is a
            assert_same(a, x.relu(), True)
            for target in ("uint8", "int8:axis1", "e4m3", "e5m2:axis1"):
                check_recoding(scheme, shape, is_last, backend, target, signs=True)


PROLOGUES = {
    "sum": lambda a, b: a + b,
    "twice the second": lambda a, b: b + b,
    "relu6 of a sum": lambda a, b: F.relu6(a + b),
    "floor": lambda a, b: (a + b).clamp(min=-0.7),
    "ceiling": lambda a, b: b.clamp(max=1.3),
    "huge floor": lambda a, b: (a + b).clamp(min=1e30),
    "clamp of a product": lambda a, b: (a * b).clamp(-2, 3),
}


@pytest.mark.parametrize("name", PROLOGUES)
def test_sums_and_clamps_round_as_their_floats_do(backend, name):
    """The smallest scale makes quotients that no int32 holds."""
    function = fb.Expression(PROLOGUES[name])
    for shape, is_last in (((1, 70, 5, 5), True), ((1, 3, 31, 23), False)):
        a = activation("uint8:zp", shape, is_last, signs=False)
        b = activation("int8:axis1", shape, is_last, 1)
        x, a, b = PROLOGUES[name](values(a), values(b)), a.to(backend), b.to(backend)
        for scheme, scale, zero in (
            ("int8", 0.05, None),
            ("uint8", 1e-10, None),
            ("int8[-100,100]", 0.01, None),
            ("uint8:zp", 0.03, 99),
        ):
            given = {"scale": scale, "zero_point": zero}
            found = fb.quantize(a, scheme, prologue=function, inputs=(b,), **given)
            assert torch.equal(found.codes().cpu(), fb.quantize(x, scheme, **given).codes())


def test_a_repeated_call_checks_its_numbers_and_follows_its_tensors():
    q, scale = activation("int8:axis1", (2, 6, 5, 7)), torch.full((6,), 0.1)
    for _ in range(2):
        assert_same(
            fb.quantize(q, "int8:axis1", scale=scale), encoded(values(q), "int8", scale), True
        )
        scale[3] *= 2
        q.scale.mul_(3)
    assert fb.quantize(q.half(), "int8:axis1", scale=scale).dtype == torch.float16
    scale[5] = -1
    with pytest.raises(ValueError, match="scale has an entry outside"):
        fb.quantize(q, "int8:axis1", scale=scale)
    with pytest.raises(TypeError, match="offset"):
        fb.quantize(q, "int8", scale=0.1, offset=[0])


def test_quotients_near_a_tie_round_as_a_division_does(backend):
    """There are enough elements for several tasks, and halving a scale makes many ties."""
    generator = torch.Generator().manual_seed(0)
    codes = torch.arange(-128, 128, dtype=torch.int8).expand(1, 1024, 256).contiguous()
    scale = (torch.rand(1024, generator=generator) * 60 - 30).exp2()
    scale[::8] = (scale[::8].view(torch.int32) | 0x7FFFFF).view(torch.float32)
    q = fb.from_codes(codes, "int8:axis1", scale=scale)
    for target, factor in (("int8:axis1", 2), ("int8:axis1", 6), ("e4m3:axis1", 1)):
        found = fb.quantize(q.to(backend), target, scale=(scale * factor).to(backend))
        assert_same(found, encoded(values(q), target, scale * factor), True)


def on_gpu_kernels(gpu):
    return emulator.emulated_activations() if gpu == "cpu" else contextlib.nullcontext()


def slow(*case):
    return pytest.param(*case, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("name", "scheme", "is_last"),
    [
        ("max 3/2", "e4m3:axis1", True),
        ("max 3/2", "int8:axis1:zp", False),
        ("avg 3/1", "uint8:zp", False),
        ("avg global", "int8:axis1:zp", True),
        *(
            slow(name, SCHEMES[(i + 3 * is_last) % len(SCHEMES)], is_last)
            for i, name in enumerate(POOLINGS)
            for is_last in (True, False)
        ),
    ],
)
def test_the_gpu_kernel_pools(gpu, name, scheme, is_last):
    with on_gpu_kernels(gpu):
        check_pooling(name, scheme, is_last, gpu)


@pytest.mark.parametrize(
    ("scheme", "shape", "is_last", "target"),
    [
        ("int8:axis1:zp", (2, 48, 5, 9), True, "uint8:zp"),
        ("e4m3:axis1", (2, 5, 7, 7), False, "e5m2:axis1"),
        slow("uint8:zp", (2, 5, 8, 8), False, "int8:axis1"),
        slow("e5m2", (2, 32, 9, 9), True, "int8:axis1"),
        slow("int8", (2, 3, 31, 31), True, "e4m3"),
    ],
)
def test_the_gpu_kernel_recodes(gpu, scheme, shape, is_last, target):
    with on_gpu_kernels(gpu):
        for signs in (False, True):
            check_recoding(scheme, shape, is_last, gpu, target, signs)


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["int8:axis1:zp", "e5m2"])
def test_the_gpu_kernel_takes_slices_and_writes_floats(gpu, scheme):
    whole = activation(scheme, (3, 5, 3, 7))
    x, q = values(whole), whole.to(gpu)
    with on_gpu_kernels(gpu):
        assert_same(q[1:].bfloat16() + q[:2].bfloat16(), (x[1:] + x[:2]).bfloat16(), False)
        assert_same(F.max_pool2d(q[1:], 2), F.max_pool2d(x[1:], 2), True)
        q[1].relu_()
    x[1].relu_()
    assert_same(q, x, True)


@pytest.mark.slow
@pytest.mark.parametrize("capability", [80, 90])
def test_the_gpu_kernels_do_not_spill(capability):
    with record_kernels() as sources:
        for scheme in ("uint8:zp", "e4m3:axis1"):
            q = activation(scheme, (2, 64, 16, 16))
            F.max_pool2d(q, 3, 2, 1), F.avg_pool2d(q, 2)
            fb.quantize(q, "uint8", scale=0.1, prologue=ADD_AND_RELU, inputs=(q,))
    assert len(sources) >= 6
    assert not any(compile_kernel(source, f"sm_{capability}").spilled_bytes for source in sources)


def test_values_that_overflow_stay_finite(gpu):
    q = fb.from_codes(torch.tensor([127, -127, 1, 0] * 8).view(1, 16, 2), "int8", scale=3e38)
    x = q.dequantize()
    for context in (contextlib.nullcontext(), on_gpu_kernels(gpu)):
        with context:
            assert_same(F.avg_pool1d(q.to(gpu), 2), F.avg_pool1d(x, 2), False)
            assert_same(F.hardtanh(q.to(gpu), -math.inf, math.inf), x, False)


MOVES = {
    "zeros": lambda x: F.pad(x, (1, 2, 3, 0)),
    "crop": lambda x: F.pad(x, (-1, 2, 1, -2)),
    "reflect": torch.nn.ReflectionPad2d(2),
    "replicate": lambda x: F.pad(x, (1, 0, 2, 1), "replicate"),
    "circular": lambda x: F.pad(x, (1, 1, 1, 1), "circular"),
    "double": torch.nn.Upsample(scale_factor=2),
    "resize": lambda x: F.interpolate(x, (7, 4), mode="nearest-exact"),
}


@pytest.mark.parametrize("name", MOVES)
def test_padding_and_upsampling_stay_packed(device, name):
    for scheme in SCHEMES:
        for is_last in (True, False):
            q = activation(scheme, (2, 6, 5, 7), is_last)
            assert_same(MOVES[name](q.to(device)), MOVES[name](values(q)), True, q)


@pytest.mark.parametrize("name", ["zeros", "double"])
def test_an_axis_of_one_grows_in_its_own_place(name):
    y = MOVES[name](activation("int8", (2, 6, 1, 7)))
    assert y.is_contiguous(memory_format=torch.channels_last)


def test_what_has_no_codes_comes_as_floats(device):
    q = activation("uint8:axis1:zp", (2, 6, 5, 7))
    off_grid = activation("uint8:zp", (2, 6, 5, 7), float_zeros=True)
    for source, function in (
        (q, lambda x: F.pad(x, (1, 1), value=0.123)),
        (q, lambda x: F.pad(x, (0, 0, 0, 0, 1, 1))),
        (q, lambda x: F.max_pool3d(x.contiguous(), 2)),
        (q, lambda x: x + torch.ones(7, device=x.device)),
        (q, lambda x: torch.add(x, x[:1], alpha=2)),
        (off_grid, F.relu),
        (off_grid, MOVES["zeros"]),
    ):
        assert_same(function(source.to(device)), function(values(source)), False)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_floats_are_rounded_once(backend, dtype):
    q = activation("uint8:zp", (2, 40, 6, 6))
    x, q = values(q), q.to(backend, dtype)
    assert_same(q + q, (x + x).to(dtype), False)
    assert_same(F.avg_pool2d(q, 3), F.avg_pool2d(x, 3).to(dtype), False)
    assert F.max_pool2d(q, 2).dtype == fb.quantize(q, "int8", scale=0.1).dtype == dtype


@pytest.mark.parametrize("float_zeros", [False, True])
def test_a_missing_zero_point_joins_as_0(float_zeros, device):
    a = activation("uint8", (2, 6, 5, 7)).to(device)
    b = activation("uint8:zp", (2, 3, 5, 7), seed=2, float_zeros=float_zeros).to(device)
    for parts in ([a, b], [b, a, a], [torch.cat([b, a], 1), a]):
        assert_same(torch.cat(parts, 1), torch.cat([values(q) for q in parts], 1), True, a)


def test_joining_and_flattening_keep_every_value(device):
    a, b = (activation("uint8:zp", (2, 6, 5, 7), seed=seed).to(device) for seed in (0, 2))
    assert torch.cat([a, F.relu(a)], 1).scheme == a.scheme
    joined = torch.cat([torch.cat([a, b], 1), a], 1)
    expected = torch.cat([values(a), values(b), values(a)], 1)
    assert joined.scheme == fb.scheme("uint8:axis1:zp")
    assert_same(joined, expected, True, a)
    assert_same(joined.flatten(1), expected.flatten(1), True)
    assert_same(
        joined.permute(0, 2, 3, 1).flatten(1), expected.permute(0, 2, 3, 1).flatten(1), True
    )


@pytest.mark.parametrize("is_last", [True, False])
def test_an_empty_batch_flattens_under_channel_scales(is_last):
    q = activation("uint8:axis1:zp", (2, 6, 5, 7), is_last)
    flat = q[:0].flatten(1)
    assert_same(flat, torch.empty(0, 210), True)
    assert flat.scheme == q.scheme and flat.scale.shape == (1, 210)


def test_flattening_under_channel_scales_leaves_the_batch_dynamic():
    class Flat(torch.nn.Module):
        def forward(self, x):
            return fb.quantize(x, "int8:axis1", scale=[0.1, 0.2]).flatten(1).dequantize()

    sizes = ({0: torch.export.Dim("batch")},)
    program = torch.export.export(Flat(), (torch.randn(3, 2, 3, 3),), dynamic_shapes=sizes)
    x = torch.randn(11, 2, 3, 3)
    assert torch.equal(program.module()(x), Flat()(x))


def test_odd_tensors(device):
    q = activation("int8", (2, 6, 5, 7))
    for part in (lambda x: x[:0], lambda x: x[1], lambda x: x[:, 1:4, ::2], lambda x: x.mT):
        x, own = part(values(q)), part(q.to(device))
        assert_same(F.relu(own), x.relu(), True)
        assert_same(F.max_pool2d(own, 2), F.max_pool2d(x, 2), True)
        assert_same(F.avg_pool2d(own, 2), F.avg_pool2d(x, 2), False)
        assert_same(fb.quantize(own, "int8", scale=0.2), encoded(x, "int8", 0.2), True)
    assert F.relu(fb.quantize(torch.tensor(-1.0, device=device), "int8")).dequantize() == 0


def test_any_scheme_can_be_quantized_again(device):
    x = last(torch.randn(2, 32, 3, 4, device=device))
    for source, target in (("mxfp4:along1", "int8"), ("int8", "int4:axis1"), ("e4m3", "uint8:zp")):
        q = fb.quantize(x, source)
        expected = fb.quantize(q.dequantize(), target)
        assert torch.equal(fb.quantize(q, target), expected)
        assert torch.equal(fb.fake_quantize(q, target), expected)
        found = fb.quantize(q, target, prologue=ADD_AND_RELU, inputs=(x,))
        assert torch.equal(found, fb.quantize((q.dequantize() + x).relu(), target))
        assert found.stride(1) == 1
    q = fb.quantize(x, "int8")
    expected = encoded(values(q), "int8", 0.2)
    assert fb.quantize(q, "int8", scale=0.2, out=q) is q
    assert_same(q, expected, True)


def test_a_result_has_its_own_scales():
    q = activation("uint8:zp", (2, 6, 5, 7))
    y, expected = F.relu(q), values(q).relu()
    fb.quantize(torch.randn(q.shape), "uint8:zp", out=q)
    assert_same(y, expected, True)


def test_gradients_pass_through():
    def network(x):
        return (
            F.avg_pool2d(F.pad(F.max_pool2d(F.relu(x), 2), (1, 1)), 2) + F.avg_pool2d(x, 4)[..., :1]
        )

    x = torch.randn(2, 3, 8, 8, requires_grad=True)
    found, expected = (
        torch.autograd.grad(network(rounded(x, "int8", prologue=torch.tanh)).square().sum(), x)[0]
        for rounded in (fb.quantize, fb.fake_quantize)
    )
    assert expected.any() and torch.equal(found, expected)


def test_refusals():
    q, narrow = activation("int8", (2, 4, 1, 32)), fb.quantize(torch.randn(2, 4, 4, 32), "mxfp4")
    for function in (
        F.relu,
        torch.nn.MaxPool2d(2),
        MOVES["zeros"],
        MOVES["double"],
        lambda x: x + x,
    ):
        with pytest.raises(NotImplementedError, match=r"takes 8-bit.*mxfp4.*dequantize"):
            function(narrow)
        weight = torch.nn.Parameter(narrow, requires_grad=False)
        assert torch.equal(function(weight), function(narrow.dequantize()))
    with pytest.raises(NotImplementedError, match="inplace=False"):
        F.relu6(q, inplace=True)
    with pytest.raises(ValueError, match="no code for zero"):
        activation("uint8:zp", (2, 4), float_zeros=True).relu_()
    with pytest.raises(ValueError, match="copy of a part"):
        q[..., ::2].relu_()
    with pytest.raises(ValueError, match="only padding"):
        F.max_pool2d(q, 2, 1, 1, 2)
    with pytest.raises(RuntimeError, match="too small"):
        F.avg_pool2d(q, 3)
    with pytest.raises(NotImplementedError, match="dequantize"):
        F.max_pool2d(q, 1, return_indices=True)


def network(a, b):
    x = F.max_pool2d(F.relu(a), 3, 2, 1)
    x = F.pad(F.interpolate(x, scale_factor=2), (0, 1, 1, 0))[:, :, 1:, :-1]
    x = fb.quantize(x, "int8", scale=0.1, prologue=ADD_AND_RELU, inputs=(b,))
    y = F.relu(fb.quantize(a, "int8", scale=0.07), inplace=True)
    x = fb.quantize(torch.cat([x, y], 1), "uint8:zp", scale=0.1, zero_point=3)
    return F.adaptive_avg_pool2d(x, 1).flatten(1), F.relu6(x), a + b, x


def assert_all_equal(found, expected):
    for x, y in zip(found, expected, strict=True):
        assert type(x) is type(y) and x.stride() == y.stride() and torch.equal(x, y)


@pytest.mark.parametrize(
    ("compiler", "is_dynamic"),
    [("aot_eager", False), slow("aot_eager", True), slow("inductor", False)],
)
def test_compiled(device, compiler, is_dynamic):
    torch._dynamo.reset()
    compiled = torch.compile(network, fullgraph=True, backend=compiler, dynamic=is_dynamic)
    for side in (8, 12)[: 1 + is_dynamic]:
        shape = (2, 16, side, side)
        pair = [activation(scheme, shape).to(device) for scheme in ("uint8:zp", "int8:axis1")]
        assert_all_equal(compiled(*pair), network(*pair))


def test_in_a_cuda_graph(cuda):
    def pair(seed):
        return [
            activation(s, (2, 16, 8, 8), seed=seed).to(cuda) for s in ("uint8:zp", "int8:axis1")
        ]

    held, graph = pair(0), torch.cuda.CUDAGraph()
    network(*held)
    with torch.cuda.graph(graph):
        found = network(*held)
    for old, new in zip(held, pair(2), strict=True):
        old.copy_(new)
    graph.replay()
    assert_all_equal(found, network(*held))


@pytest.mark.filterwarnings("ignore:.*quantize_per_tensor")
def test_from_torchs_quantized_tensors():
    x, scales = last(torch.randn(2, 3, 4, 5)), torch.tensor([0.01, 0.02, 0.03])
    for own, scheme in (
        (torch.quantize_per_tensor(x, 0.02, 120, torch.quint8), "uint8:zp"),
        (torch.quantize_per_tensor(x, 0.02, 0, torch.qint8), "int8"),
        (
            torch.quantize_per_channel(x, scales, torch.tensor([1, -2, 3]), 1, torch.qint8),
            "int8:axis1:zp",
        ),
    ):
        for q in (fb.from_codes(own), fb.from_codes(own, scheme)):
            assert q.scheme == fb.scheme(scheme) and q.stride() == own.stride()
            assert torch.equal(q.dequantize(), own.dequantize())
    with pytest.raises(
        ValueError, match=r"scheme is int4.*axis 1.*int8:axis1:zp: leave scheme out"
    ):
        fb.from_codes(own, "int4")
    with pytest.raises(ValueError, match="its own scales"):
        fb.from_codes(own, scale=1.0)
    with pytest.raises(TypeError, match="qint32"):
        fb.from_codes(torch.quantize_per_tensor(x, 0.02, 0, torch.qint32))
    with pytest.raises(TypeError, match="scheme is missing"):
        fb.from_codes(own.int_repr())


def test_numbers_and_plain_tensors_add(device):
    q = fb.quantize(torch.randn(2, 8, 5, 5, device=device), "uint8:zp")
    values = q.dequantize()
    assert torch.equal(q + 1.5, values + 1.5)
    assert torch.equal(sum([q, q]), values + values)
    assert torch.equal(torch.ones_like(values).add_(q), values + 1)
    with pytest.raises(NotImplementedError, match=r"write a = a \+ b"):
        q += q
