"""Quantization under torch's tracers, and on tensors that have no memory."""

import pickle
import threading
import warnings

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import fewbits as fb
from fewbits._bench.quantize_launch import fake_quantize_host_time
from fewbits.compat.qtorch.quant import float_quantize
from quant.checks import without_kernels
from reference import assert_same


class EveryOperator(torch.nn.Module):
    def forward(self, x):
        low, high = fb.min_max(x)
        codes = (x > 0).to(torch.int8)
        return (
            fb.fake_quantize(x, fb.Float(3, 2), out_dtype=torch.float64),
            fb.fake_quantize(x, "int4", scale=high / 4, rounding="stochastic", seed=5, offset=3),
            fb.quantize(x, "nvfp4").dequantize(),
            fb.quantize(x.t(), "int4:8:zp").dequantize(torch.float16),
            fb.quantize(x, "int4:row").codes(),
            fb.quantize(low, "e4m3").dequantize(),
            fb.from_codes(codes, "int4:row", scale=0.5, zero_point=1).dequantize(),
        )


def by_aot_inductor(module, x):
    package = torch._inductor.aoti_compile_and_package(torch.export.export(module, (x,)))
    return torch._inductor.aoti_load_package(package)


TRACERS = {
    "make_fx": lambda module, x: make_fx(module)(x),
    "pre_dispatch": lambda module, x: make_fx(module, pre_dispatch=True)(x),
    "symbolic make_fx": lambda module, x: make_fx(module, tracing_mode="symbolic")(x),
    "jit": lambda module, x: torch.jit.trace(module, x),
    "symbolic_trace": lambda module, x: torch.fx.symbolic_trace(module),
    "export": lambda module, x: torch.export.export(module, (x,), strict=False).module(),
    "strict export": lambda module, x: torch.export.export(module, (x,), strict=True).module(),
    "functionalize": lambda module, x: torch.func.functionalize(module),
    "aot_inductor": by_aot_inductor,
}


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "tracer", [pytest.param(x, marks=pytest.mark.slow if "inductor" in x else ()) for x in TRACERS]
)
def test_a_trace_computes_on_new_inputs(tracer):
    module, (x, other) = EveryOperator(), torch.randn(2, 16, 32)
    traced = TRACERS[tracer](module, x.clone())
    for found, expected in zip(traced(other), module(other), strict=True):
        assert_same(found, expected)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("tracer", ["make_fx", "pre_dispatch", "jit", "symbolic_trace", "export"])
def test_a_trace_draws_new_random_bits(tracer):
    class Stochastic(torch.nn.Module):
        def forward(self, x):
            return fb.fake_quantize(x, "e5m2", rounding="stochastic")

    x = torch.full((100,), 1.125)
    traced = TRACERS[tracer](Stochastic(), x)
    assert not torch.equal(traced(x), traced(x))


def test_a_trace_refuses_codes_of_another_shape():
    traced = make_fx(lambda x: fb.quantize(x, "int8:row").dequantize())(torch.randn(4, 8))
    with pytest.raises(ValueError, match="trace it again"):
        traced(torch.randn(8, 4))


def test_vmap_quantizes_each_sample_alone(capfd):
    module, xs = EveryOperator(), torch.randn(16, 3, 32)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        found = torch.vmap(module, 1)(xs)
    for index in range(3):
        for each, expected in zip(found, module(xs[:, index]), strict=True):
            assert_same(each[index], expected)
    assert not capfd.readouterr().err


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("layout", [torch.strided, torch.jagged])
def test_nested_tensors_are_refused(layout):
    x = torch.nested.nested_tensor([torch.ones(2, 4), torch.ones(3, 4)], layout=layout)
    for name, call in [
        ("x", lambda: fb.quantize(x, "int8")),
        ("x", lambda: fb.fake_quantize(x, "int8")),
        ("x", lambda: fb.min_max(x)),
        ("codes", lambda: fb.from_codes(x.to(torch.int8), "int8")),
        ("scale", lambda: fb.quantize(torch.ones(5, 4), "int8:row", scale=x)),
        ("out", lambda: fb.fake_quantize(torch.ones(5, 4), "int8", out=x)),
    ]:
        with pytest.raises(TypeError, match=f"{name} is sparse or nested"):
            call()


def test_the_zero_tensor_is_zeros(device):
    def results(zeros):
        x, ones = zeros((5, 32), torch.float32)[1:], torch.ones(4, 32, device=device)
        seed = zeros((2,), torch.int64)[1]
        return (
            fb.fake_quantize(x, "e4m3"),
            fb.quantize(x, "int4:row").dequantize(),
            *fb.min_max(x),
            *fb.min_max(x.double()),
            fb.fake_quantize(ones, "int4:row", scale=0.3, zero_point=x[:, 0]),
            fb.fake_quantize(ones, "int4", scale=0.3, rounding="stochastic", seed=seed),
            fb.from_codes(
                zeros((5, 32), torch.int8)[1:], "int8", scale=2, zero_point=1
            ).dequantize(),
        )

    found = results(
        lambda size, dtype: torch._efficientzerotensor(size, dtype=dtype, device=device)
    )
    expected = results(lambda size, dtype: torch.zeros(size, dtype=dtype, device=device))
    for pair in zip(found, expected, strict=True):
        assert_same(*pair)


def on_meta(x):
    return x.to("meta")


def fake(x):
    return FakeTensorMode(allow_non_fake_inputs=True).from_tensor(x)


@pytest.mark.parametrize("emptied", [on_meta, fake])
def test_an_argument_with_no_memory_is_refused_by_name(emptied):
    x, one = torch.ones(4, 8), emptied(torch.ones(()))
    given = {"scale": one, "zero_point": one, "global_scale": one}
    for name, value in {**given, "seed": emptied(torch.tensor(1))}.items():
        for function in (fb.quantize, fb.fake_quantize):
            with pytest.raises(ValueError, match=f"quantize: {name} is"):
                function(x, "int4", rounding="stochastic", **{name: value})
    q = fb.quantize(x, "int8")
    for call in (
        lambda: fb.fake_quantize(x, "int8", out=emptied(x)),
        lambda: fb.quantize(x, "int8", out=emptied(q)),
        lambda: q.dequantize(out=emptied(x)),
    ):
        with pytest.raises(ValueError, match="quantize: out "):
            call()
    with pytest.raises(ValueError, match="from_codes: scale is"):
        fb.from_codes(x.long(), "int8", scale=one)


def freed(*shape, dtype=torch.float32):
    x = torch.ones(shape, dtype=dtype)
    view = x[1:, ::2] if len(shape) == 2 else x
    x.untyped_storage().resize_(0)
    return view


def test_freed_storage_is_refused():
    x = torch.ones(4, 8)
    for call in (
        lambda: fb.fake_quantize(freed(5, 16), "int8"),
        lambda: fb.quantize(freed(5, 16), "int8"),
        lambda: fb.min_max(freed(5, 16)),
        lambda: fb.min_max(freed(8, dtype=torch.float64)),
        lambda: fb.quantize(x, "int8:row", scale=freed(4)),
        lambda: fb.fake_quantize(x, "int8:row", scale=freed(4).requires_grad_()),
        lambda: fb.quantize(x, "int8", rounding="stochastic", seed=freed(1, dtype=torch.int32)),
        lambda: fb.fake_quantize(x, "int8", out=freed(5, 16)),
        lambda: fb.quantize(x, "int8").dequantize(out=freed(5, 16)),
        lambda: fb.from_codes(freed(8, dtype=torch.int64), "int8"),
    ):
        with pytest.raises(ValueError, match="freed"):
            call()


def test_the_portable_path_refuses_freed_storage():
    q = fb.quantize(torch.ones(4, 8), "int8:row")
    q._scales.untyped_storage().resize_(0)
    with without_kernels():
        for call in (lambda: fb.fake_quantize(freed(8), "int8"), q.dequantize):
            with pytest.raises(ValueError, match="freed"):
                call()


@pytest.mark.parametrize("how", [lambda f: f, make_fx], ids=["eager", "traced"])
def test_out_refuses_overlap_and_gradients(how):
    x = torch.ones(4, 4)
    q = fb.quantize(x, "int8")
    for call in (
        lambda out: fb.fake_quantize(x, "int8", out=out),
        lambda out: q.dequantize(out=out),
    ):
        for out, message in (
            (torch.ones(4).expand(4, 4), "overlap"),
            (torch.ones(7).unfold(0, 4, 1), "overlap"),
            (torch.ones(4, 4, requires_grad=True) * 1, "out requires one"),
        ):
            with pytest.raises(ValueError, match=message):
                how(call)(out)
    with pytest.raises(ValueError, match="scale requires one"):
        fb.fake_quantize(x, "int8", scale=torch.ones((), requires_grad=True), out=x)


def test_a_drawn_seed_is_the_next_of_torchs_generator(device):
    x = torch.rand(100, device=device)

    def rounded(seed=None):
        return fb.fake_quantize(x, "e5m2none", rounding="stochastic", seed=seed)

    torch.manual_seed(3)
    expected = [rounded(torch.randint(2**62, (), device=device)) for _ in range(6)]
    torch.manual_seed(3)
    found = [rounded(), float_quantize(x, 5, 2)]
    found.append(fb.quantize(x, "e5m2none", rounding="stochastic").dequantize())

    def in_a_new_thread():
        with torch.inference_mode():
            found.append(rounded())
        found.append(rounded())

    thread = threading.Thread(target=in_a_new_thread)
    thread.start()
    thread.join()
    x.requires_grad_()
    assert_same(torch.stack([*found, rounded().detach()]), torch.stack(expected))


def test_an_option_that_cannot_be_cached_gets_its_own_error():
    with pytest.raises(TypeError, match="rounding is"):
        fb.fake_quantize(torch.ones(2), "int8", rounding=["up"])
    with pytest.raises(TypeError, match="scheme must be"):
        fb.quantize(torch.ones(2), ["int8"])


def test_the_host_time_is_measured():
    assert [result.seconds > 0 for result in fake_quantize_host_time()] == [True] * 3


@pytest.mark.parametrize(
    ("scalar", "text"),
    [(fb.int8, "int8:none"), (fb.bfloat16, "bf16"), (fb.float16, "f16"), (fb.tfloat32, "tf32")],
)
def test_a_scalar_class_is_a_scheme(scalar, text):
    def function(x):
        return fb.fake_quantize(x, scalar), fb.quantize(x, fb.Scheme(scalar, "tensor")).dequantize()

    torch.compiler.reset()
    x = torch.randn(32)
    assert fb.scheme(scalar) == fb.scheme(scalar.dtype) == fb.scheme(text)
    expected = fb.fake_quantize(x, text), fb.fake_quantize(x, text.split(":")[0] + ":tensor")
    for each in (function, torch.compile(function, fullgraph=True, backend="aot_eager")):
        assert_same(torch.stack(each(x)), torch.stack(expected))


@pytest.mark.parametrize("dtype", [fb.bfloat16, fb.dtype.bf16], ids=["class", "enum"])
def test_a_descriptor_is_a_float_dtype(dtype):
    def function(x):
        return (
            fb.fake_quantize(x, "int8", out_dtype=dtype),
            fb.fake_quantize(x, "int8", out_dtype=dtype, out=x.bfloat16()),
            fb.quantize(x, "int8").dequantize(dtype),
        )

    torch.compiler.reset()
    x = torch.randn(32)
    for each in (function, torch.compile(function, fullgraph=True, backend="aot_eager")):
        for y in each(x):
            assert_same(y, fb.fake_quantize(x, "int8").bfloat16())
    with pytest.raises(TypeError, match="out_dtype is"):
        fb.fake_quantize(x, "int8", out_dtype=fb.int8)


def test_a_pickle_finds_the_class_of_a_quantized_dtensor():
    stored = b"cfewbits._sharded.tensor\nQuantizedDTensor\np0\n."
    assert pickle.dumps(pickle.loads(stored), protocol=0) == stored


def test_formats_and_schemes_are_pickled_as_text():
    for value in (fb.Float(3, 2), fb.Int(4, narrow=True), fb.Table([1, 2]), fb.scheme("nvfp4")):
        stored = pickle.dumps(value)
        assert str(value).encode() in stored
        assert pickle.loads(stored) == value
