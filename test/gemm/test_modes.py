"""Functions, plans and layers under each mode of torch, and the derivatives of all three."""

import copy
import io
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

import fewbits as fb
from fewbits.conv import Conv, Conv2dProblemSize, Operator
from fewbits.gemm import Gemm
from gemm.products import exact, random

BF16, F32, F64, ROW = torch.bfloat16, torch.float32, torch.float64, "int8:row"


class Calling(nn.Module):
    def __init__(self, function, weight):
        super().__init__()
        self.function, self.weight = function, nn.Parameter(weight, requires_grad=False)

    def forward(self, x):
        return self.function(x, self.weight)


def converted(layer, **options):
    model = nn.Sequential(layer)
    fb.nn.convert(model, **options)
    return model


def cases(device="cpu"):
    """Each is a module that is linear in its input, with an input and the module's own weight."""
    torch.manual_seed(0)
    rows, image = torch.randn(5, 32), torch.randn(2, 16, 6, 5)
    matrix, filters = random(ROW, (8, 32), "cpu"), random("int8:axis0", (8, 16, 3, 3), "cpu")
    gemm, conv = Gemm(F32, ROW), Conv(F32, "int8:axis0")
    found = {
        "linear": (Calling(lambda x, w: fb.linear(x, w), matrix), rows),
        "F.linear": (Calling(F.linear, matrix), rows),
        "a slice": (Calling(lambda x, w: x @ w[:4].T, matrix), rows),
        "conv2d": (Calling(lambda x, w: fb.conv2d(x, w, stride=2, padding=1), filters), image),
        "Gemm": (Calling(lambda x, w: gemm(x, w.t(), alpha=2), matrix), rows),
        "Conv": (Calling(lambda x, w: conv(x, w, padding=1, alpha=-1), filters), image),
        "Linear": (converted(nn.Linear(32, 8, bias=False), weights="int4:16"), rows),
        "Conv2d": (converted(nn.Conv2d(16, 8, 3, bias=False), weights=ROW), image),
    }
    return {name: (model.to(device), x.to(device)) for name, (model, x) in found.items()}


def quantizing_cases():
    torch.manual_seed(0)
    rows, image, matrix = torch.randn(5, 32), torch.randn(2, 16, 6, 5), random(ROW, (8, 32), "cpu")
    calibrated = converted(nn.Conv2d(16, 8, 3), weights=ROW, activations="uint8:zp")
    fb.nn.calibrate(calibrated, [image])

    def chain(x, w):
        hidden = fb.linear(
            fb.quantize(x, ROW), w, out_scheme="uint8:zp", out_scale=2.0, out_zero_point=99
        )
        return fb.matmul(hidden, w, out_scheme="e4m3:row").dequantize()

    return {
        "inputs": (converted(nn.Linear(32, 8), weights=ROW, activations=ROW), rows),
        "calibrated": (calibrated, image),
        "results": (Calling(chain, matrix), rows),
    }


every_case = pytest.mark.parametrize("name", list(cases()))

TRACERS = {
    "compile": lambda m, x: torch.compile(m, fullgraph=True, backend="aot_eager"),
    "dynamic": lambda m, x: torch.compile(m, fullgraph=True, dynamic=True, backend="aot_eager"),
    "make_fx": lambda m, x: make_fx(m)(x),
    "pre_dispatch": lambda m, x: make_fx(m, pre_dispatch=True)(x),
    "export": lambda m, x: torch.export.export(m, (x,)).module(),
    "decomposed": lambda m, x: torch.export.export(m, (x,)).run_decompositions().module(),
    "strict": lambda m, x: torch.export.export(m, (x,), strict=True).module(),
    "functionalize": lambda m, x: torch.func.functionalize(m),
    "jit": lambda m, x: saved_and_loaded(torch.jit.trace(lambda x: m(x), x, check_trace=False)),
}


def saved_and_loaded(traced):
    file = io.BytesIO()
    torch.jit.save(traced, file)
    return torch.jit.load(io.BytesIO(file.getvalue()))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("tracer", TRACERS)
@pytest.mark.parametrize("name", [*cases(), *quantizing_cases()])
def test_a_traced_graph_computes_the_product(name, tracer):
    model, x = (cases() | quantizing_cases())[name]
    torch.compiler.reset()
    with torch.no_grad():
        traced = TRACERS[tracer](model.requires_grad_(False), x)
        for each in (x, x.flip(0) * 0.5):
            assert torch.equal(traced(each), model(each))


@pytest.mark.filterwarnings("ignore")
def test_jit_refuses_a_quantized_input_or_weight():
    """It would give old values for a new input, and saving such a module would crash."""
    q = random(ROW, (8, 32), "cpu")
    lookup = converted(nn.Embedding(8, 32), weights=ROW), torch.tensor([1])
    functions = (lambda q: fb.linear(q, torch.ones(2, 32)), lambda q: q.t().dequantize())
    functions += (lambda q: q.scale + 1, lambda q: q.codes() + 1)
    for traced, x in (*cases().values(), lookup, *((each, q) for each in functions)):
        with pytest.raises(NotImplementedError, match=r"jit.trace cannot take .* torch.export"):
            torch.jit.trace(traced, x)


@pytest.mark.parametrize("tracer", ["make_fx", "pre_dispatch", "export", "functionalize"])
@pytest.mark.parametrize("simulate", [False, True])
def test_layers_that_learn_are_traced(tracer, simulate):
    for layer, x in (
        (nn.Linear(32, 8), torch.randn(5, 32)),
        (nn.Conv1d(32, 8, 1), torch.randn(2, 32, 3)),
    ):
        model = converted(layer, weights="int4:16", simulate=simulate)
        traced = TRACERS[tracer](model, x)
        assert torch.equal(traced(-x), model(-x))
        found, expected = (
            torch.autograd.grad(f(x.requires_grad_()).square().sum(), x) for f in (traced, model)
        )
        torch.testing.assert_close(found, expected)


def test_a_simulated_layer_takes_fake_inputs():
    model = converted(nn.Linear(32, 8), weights="int4:16", simulate=True)
    with FakeTensorMode(allow_non_fake_inputs=True):
        assert model(torch.empty(5, 32)).shape == (5, 8)


@pytest.mark.parametrize("tracer", ["make_fx", "pre_dispatch", "export", "decomposed"])
def test_a_graph_may_read_the_parts_of_a_tensor_that_it_made(tracer):
    def scales(x, w):
        y = fb.linear(x, w, out_scheme="nvfp4")
        return y.t().dequantize() + y.global_scale + fb.quantize(x, ROW).t().scale

    model, x = Calling(scales, random(ROW, (8, 32), "cpu")), random(F32, (5, 32), "cpu")
    assert torch.equal(TRACERS[tracer](model, x)(-3 * x), model(-3 * x))


@pytest.mark.parametrize("name", ["linear", "conv2d", "Gemm", "Conv", "Linear"])
def test_symbolic_tracing(name):
    model, x = cases()[name]
    assert torch.equal(torch.fx.symbolic_trace(model)(x), model(x))


@pytest.mark.parametrize("tracer", ["make_fx", "decomposed", "export"])
def test_a_graph_that_was_traced_without_gradients_gives_them(tracer):
    model, x = cases()["Linear"]
    with torch.no_grad():
        traced = TRACERS[tracer](model, x)
    found, expected = (
        torch.autograd.grad(f(x.requires_grad_()).square().sum(), x) for f in (traced, model)
    )
    torch.testing.assert_close(found, expected)


def test_a_saved_export_takes_any_batch(tmp_path):
    model, x = quantizing_cases()["inputs"]
    program = torch.export.export(model, (x,), dynamic_shapes=({0: torch.export.Dim("rows")},))
    torch.export.save(program, tmp_path / "model.pt2")
    x = torch.randn(9, 32)
    assert torch.equal(torch.export.load(tmp_path / "model.pt2").module()(x), model(x))


@pytest.mark.slow
def test_an_aot_inductor_package_runs(tmp_path):
    class Both(nn.Module):
        def __init__(self):
            super().__init__()
            self.parts = nn.ModuleList(model for model, _ in found)

        def forward(self, *inputs):
            return [part(x) for part, x in zip(self.parts, inputs, strict=True)]

    found = [*quantizing_cases().values(), cases()["Gemm"], cases()["Linear"]]
    model, inputs = Both(), tuple(x.clone() for _, x in found)
    with torch.no_grad():
        path = torch._inductor.aoti_compile_and_package(
            torch.export.export(model, inputs), package_path=str(tmp_path / "model.pt2")
        )
        inputs = [0.5 * x for x in inputs]
        torch.testing.assert_close(
            torch._inductor.aoti_load_package(path)(*inputs), model(*inputs), rtol=0, atol=0
        )


@every_case
def test_a_forward_derivative_is_the_product_of_the_tangent(name, device):
    model, x = cases(device)[name]
    direction = torch.randn_like(x)
    with forward_ad.dual_level():
        dual = forward_ad.unpack_dual(model(forward_ad.make_dual(x, direction)))
    for value, tangent in (dual, torch.func.jvp(model, (x,), (direction,))):
        assert torch.equal(value, model(x))
        torch.testing.assert_close(tangent, model(direction))


def test_a_weight_that_is_no_parameter_allows_forward_derivatives():
    x, w = random(F32, (5, 32), "cpu"), random(ROW, (8, 32), "cpu")
    jacobian = torch.func.jacfwd(lambda row: fb.linear(row, w))(x[0])
    torch.testing.assert_close(jacobian, w.dequantize())
    with forward_ad.dual_level():
        dual = forward_ad.unpack_dual(F.linear(forward_ad.make_dual(x, -x), w))
    torch.testing.assert_close(dual.tangent, -dual.primal)


@pytest.mark.parametrize(
    ("scheme", "given"),
    [
        ("int8", {"scale": 0.01}),
        ("uint4:row:zp", {"scale": [0.3, 0.2, 0.4], "zero_point": [7.0, 8.0, 6.0]}),
        ("nvfp4", {"global_scale": 0.001}),
    ],
)
def test_every_mode_gives_the_derivatives_of_an_inputs_scales(scheme, given, device):
    x, w = random(F32, (3, 32), device), random(F32, (8, 32), device, 1)
    given = {name: torch.tensor(value, device=device) for name, value in given.items()}
    directions = {name: torch.full_like(value, 0.5) for name, value in given.items()}

    def ours(given):
        scales = {f"in_{name}": value for name, value in given.items()}
        return fb.linear(x, w, in_scheme=scheme, **scales).sin().sum()

    def torchs(given):
        return F.linear(fb.fake_quantize(x, scheme, **given), w).sin().sum()

    def by_backward(function):
        leaves = {name: value.clone().requires_grad_() for name, value in given.items()}
        return torch.autograd.grad(function(leaves), list(leaves.values()))

    def by_duals(function):
        with forward_ad.dual_level():
            duals = {name: forward_ad.make_dual(given[name], directions[name]) for name in given}
            return forward_ad.unpack_dual(function(duals)).tangent

    for mode in (
        by_backward,
        by_duals,
        lambda function: torch.func.grad(function)(given),
        lambda function: torch.func.jvp(function, (given,), (directions,))[1],
    ):
        torch.testing.assert_close(mode(ours), mode(torchs), rtol=1e-3, atol=1e-3)
    assert by_duals(ours).abs() > 0.1


def test_torch_func_refuses_a_derivative_through_a_quantized_tensor():
    x, scale = random(F32, (4, 32), "cpu"), torch.tensor(0.5)
    for function, argument in (
        (lambda x: fb.linear(x, x, out_scheme="int8"), x),
        (lambda scale: fb.linear(x, x, out_scheme="int8", out_scale=scale), scale),
        (lambda scale: fb.quantize(x, "int8", scale=scale), scale),
        (lambda scale: fb.from_codes(x.to(torch.int8), "int8", scale=scale), scale),
    ):
        with pytest.raises(NotImplementedError, match=r"torch.func cannot .*fake_quantize"):
            torch.func.grad(lambda each: function(each).dequantize().sum())(argument)  # noqa: B023


@pytest.mark.parametrize("name", ["vmap", "functionalize", "make_fx"])
def test_a_gradient_is_never_lost_in_a_quantized_result(name):
    def requantized(x):
        return fb.linear(x, w, out_scheme=ROW).dequantize() + x[..., :8]

    x, w = random(F32, (2, 4, 32), "cpu"), random(ROW, (8, 32), "cpu")
    run = torch.vmap(requantized) if name == "vmap" else TRACERS[name](requantized, x)
    assert torch.equal(run(x), requantized(x))
    with pytest.raises(NotImplementedError, match=r"linear: .* cannot pass a gradient"):
        run(x.requires_grad_())
    with torch.no_grad():
        assert torch.equal(run(x), requantized(x))


@every_case
def test_transforms(name):
    model, x = cases()[name]
    batch = torch.stack([x, -2 * x, x.flip(0)])
    torch.testing.assert_close(
        torch.vmap(model)(batch), torch.stack([model(each) for each in batch])
    )

    def loss(x):
        return model(x).square().sum()

    expected = [torch.autograd.grad(loss(each), each)[0] for each in map(nn.Parameter, batch)]
    torch.testing.assert_close(torch.vmap(torch.func.grad(loss))(batch), torch.stack(expected))


@pytest.mark.parametrize("activation", [None, "silu"])
def test_all_derivatives_agree_with_differences(activation):
    gemm = Gemm(F64, F64, activation=activation)
    dgrad = Conv(F64, F64, operator=Operator.dgrad, activation=activation)
    for function, shapes in (
        (
            lambda a, b, c, bias: gemm(a, b, c, bias=bias, alpha=-2, beta=0.5),
            [(2, 3, 4), (4, 5), (3, 1), (2, 5)],
        ),
        (
            lambda a, b, c, bias: dgrad(a, b, c, bias=bias, stride=2, alpha=3, beta=-1),
            [(1, 2, 3), (2, 3, 2), (6,), (3,)],
        ),
        (
            lambda a, b, c, bias: fb.conv1d(a, b, bias, 2, residual=c, activation=activation),
            [(2, 7), (3, 2, 3), (3, 3), (3,)],
        ),
    ):
        inputs = [
            random(F64, shape, "cpu", seed).requires_grad_() for seed, shape in enumerate(shapes)
        ]
        assert torch.autograd.gradcheck(function, inputs, check_forward_ad=True, fast_mode=True)


def test_a_grouped_plan_gives_its_rows_a_gradient_and_refuses_the_rest():
    a, b = exact(F32, (6, 4), "cpu").requires_grad_(), exact(F32, (2, 4, 3), "cpu")
    plan, offsets = Gemm(F32, F32), torch.tensor([2, 5], dtype=torch.int32)
    plan(a, b, offsets=offsets).sum().backward()
    assert torch.equal(a.grad, torch.cat([b.sum(2)[[0, 0, 1, 1, 1]], torch.zeros(1, 4)]))
    with pytest.raises(NotImplementedError, match="with c or a bias has no derivative"):
        plan(a, b, bias=torch.ones(3), offsets=offsets).sum().backward()


@pytest.mark.parametrize("name", ["linear", "F.linear", "conv2d", "Linear", "Conv2d"])
@pytest.mark.parametrize("is_compiled", [False, True])
def test_autocast(name, is_compiled, device):
    model, x = cases(device)[name]
    torch.compiler.reset()
    run = torch.compile(model, fullgraph=True, backend="aot_eager") if is_compiled else model
    expected = model(x.bfloat16())
    for _ in range(2):
        with torch.autocast(device, BF16):
            y = run(x.requires_grad_())
            assert y.dtype == BF16 and torch.equal(y, expected)
            with torch.no_grad():
                assert torch.equal(run(x), expected)
        assert run(x).dtype == torch.autograd.grad(y.sum(), x)[0].dtype == F32


def test_what_autocast_leaves_alone():
    x, w = random(F32, (4, 32), "cpu"), random(ROW, (8, 32), "cpu")
    calls = [
        lambda: fb.linear(x, w, out_dtype=F32),
        lambda: fb.linear(x.double(), w),
        lambda: Gemm(F32, ROW)(x, w.t()),
    ]
    with torch.autocast("cpu", BF16):
        found = [call() for call in calls]
        once = fb.linear(x, w, in_scheme=ROW)
    assert all(torch.equal(y, call()) for y, call in zip(found, calls, strict=True))
    assert torch.equal(once, fb.linear(x, w, in_scheme=ROW, out_dtype=BF16))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
@pytest.mark.parametrize("layout", [torch.strided, torch.jagged], ids=str)
def test_nested_rows(layout):
    parts = [exact(F32, (rows, 32), "cpu", rows) for rows in (3, 1, 4)]
    nested = torch.nested.nested_tensor(parts, layout=layout)
    for model, _ in (cases()["linear"], cases()["F.linear"], quantizing_cases()["inputs"]):
        for found, part in zip(model(nested).unbind(), parts, strict=True):
            torch.testing.assert_close(found, model(part))
    with pytest.raises(TypeError, match="Gemm: a is nested"):
        Gemm(F32, F32)(nested, torch.ones(32, 2))


@pytest.mark.parametrize(("given", "error"), [((F32, BF16), TypeError), ("e4m3:rwo", ValueError)])
def test_a_plan_names_the_operand_whose_type_is_wrong(given, error):
    with pytest.raises(error, match="Gemm: d: "):
        Gemm(F32, F32, d=given)


def test_the_holes_of_a_nested_tensor_are_not_read():
    padded, w = random(F32, (2, 6, 32), "cpu"), random(ROW, (8, 32), "cpu")
    padded[0, 3:] = torch.nan
    nested = torch.nested.narrow(
        padded, 1, torch.tensor([0, 0]), torch.tensor([3, 6]), layout=torch.jagged
    )
    found = torch.cat(fb.linear(nested, w, in_scheme="int8").unbind())
    assert torch.equal(found, fb.linear(torch.cat(nested.unbind()), w, in_scheme="int8"))


def test_an_input_with_no_columns_is_quantized(device):
    x, w, bias = (torch.ones(shape, device=device) for shape in ((3, 0), (4, 0), (4,)))
    for scheme in (ROW, "int8", "nvfp4"):
        assert torch.equal(fb.linear(x, w, bias, in_scheme=scheme), bias.expand(3, 4))
        assert "quantizes input" in fb.explain(fb.linear, x, w, in_scheme=scheme)


def test_explain_lists_casts_and_every_entry_of_a_list():
    x = torch.ones(4, 8)
    with torch.autocast("cpu", BF16):
        assert "1. autocast casts input\n2. autocast casts weight" in fb.explain(fb.linear, x, x)
        assert "autocast" not in fb.explain(fb.linear, x.bfloat16(), x.bfloat16())
    assert len(Gemm(F32, F32).kernel([x] * 3, [x.t()] * 3).launches) == 3


@every_case
def test_torchs_zero_tensor_is_read_as_zeros(name, device):
    model, x = cases(device)[name]
    y = model(x)
    zeros = torch._efficientzerotensor((len(x) + 4, *x.shape[1:]), device=device)
    for each in (zeros[:-4], zeros[4:]):
        assert torch.equal(model(each), torch.zeros_like(y))


@every_case
def test_a_tensor_without_memory_is_refused(name, device):
    model, x = cases(device)[name]
    model(x)
    whole = torch.cat([x[:1].expand(4, *x.shape[1:]), x])
    freed = whole[4:]
    whole.untyped_storage().resize_(0)
    # torch's own copies check nothing, so the layout must be one that kernels take.
    if x.dim() == 4:
        whole = torch.empty(whole.shape, device=device, memory_format=torch.channels_last)
        freed = whole[4:]
        whole.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="freed or resized"):
        model(freed)
    with pytest.raises(ValueError, match="is on meta"):
        copy.deepcopy(model).to("meta")(x)
    with FakeTensorMode():
        fake = torch.empty(len(x) + 4, *x.shape[1:], device=device)[4:]
    with pytest.raises((AssertionError, ValueError, TypeError), match=r"[Ff]ake"):
        model(fake)


def test_a_freed_tensor_is_refused_before_it_is_copied():
    weight = random("int8:axis0", (8, 16, 3, 3), "cpu")
    for is_repeat in (False, True):
        x = torch.ones(2, 16, 7, 3 + is_repeat)
        if is_repeat:
            fb.conv2d(x, weight)
        x.untyped_storage().resize_(0)
        with pytest.raises(ValueError, match=r"conv2d: input .*freed or resized"):
            fb.conv2d(x, weight)


def test_a_bias_on_meta_is_refused():
    x, bias = torch.ones(2, 4), torch.ones(2, device="meta")
    for call in (lambda: fb.linear(x, x, bias), lambda: Gemm(F32, F32)(x, x.t(), bias=bias)):
        with pytest.raises(ValueError, match="is on cpu but bias is on meta"):
            call()


def test_negated_views_are_read_as_their_values():
    plan, a, b = Gemm(F32, F32), exact(F32, (8, 4), "cpu"), exact(F32, (2, 4, 4), "cpu")
    ends = torch.tensor([3, 8], dtype=torch.int32)
    expected = plan(a, b, offsets=ends)
    assert torch.equal(plan(torch._neg_view(-a), b, offsets=torch._neg_view(-ends)), expected)
    out = torch._neg_view(torch.zeros(8, 4))
    assert torch.equal(plan(a, b, offsets=ends, out=out), expected)


def test_a_problem_compiles_whole():
    plan, problem = Conv(F32, F32), Conv2dProblemSize((2, 6, 5, 4), (3, 3, 3, 4), (1, 1), (2, 1))
    x, w = exact(F32, (2, 4, 6, 5), "cpu"), exact(F32, (3, 4, 3, 3), "cpu")
    torch.compiler.reset()
    run = torch.compile(lambda x: plan(x, w, problem=problem), fullgraph=True, backend="aot_eager")
    assert torch.equal(run(x), F.conv2d(x, w, None, (2, 1), 1))


def test_a_plan_takes_a_parameter():
    a = exact(F32, (4, 8), "cpu")
    weight = nn.Parameter(a.t().clone())
    Gemm(fb.dtype.tf32, fb.dtype.tf32)(a, weight).sum().backward()
    assert torch.equal(weight.grad, a.sum(0)[:, None].expand(8, 4))


def test_plans_equal_their_copies_and_no_others():
    plans = [
        Gemm(F32, F32),
        Gemm(F32, F32, mode=fb.gemm.Mode.Batched),
        Gemm(ROW, ROW, "e4m3", tile=(64, 64, 64), swizzle=fb.IdentitySwizzle2),
        Gemm(ROW, ROW, torch.float8_e4m3fn, tile=(64, 64, 64), swizzle=fb.IdentitySwizzle2),
        Gemm(F32, F32, accumulator=fb.Accumulator("e5m2", "stochastic", seed=1)),
        Gemm(F32, F32, accumulator=fb.Accumulator("e5m2", "stochastic", seed=2)),
        Conv(F32, F32),
        Conv(F32, F32, operator=Operator.dgrad, swizzle=fb.StridedDgradIdentitySwizzle4),
    ]
    places = {plan: place for place, plan in enumerate(plans)}
    assert [places[pickle.loads(pickle.dumps(plan))] for plan in plans] == list(range(len(plans)))
    assert Gemm("f32", fb.float32, fb.dtype.f32) == plans[0]


def test_workers_stack_quantized_samples():
    samples = list(random(ROW, (4, 32), "cpu"))
    (batch,) = torch.utils.data.DataLoader(samples, batch_size=4, num_workers=1)
    assert torch.equal(batch.dequantize(), torch.stack(samples).dequantize())


def test_record_stream(cuda):
    q, stream = random("int4:16:zp", (4096, 4096), cuda), torch.cuda.Stream()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(10**8)
    q.record_stream(stream)
    address, shape = q.data_ptr(), q._codes.shape
    del q
    assert torch.empty(shape, dtype=torch.uint8, device=cuda).data_ptr() != address
