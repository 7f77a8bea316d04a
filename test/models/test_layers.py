"""A converted layer gives the same products however a model, or a library, reaches its weight."""

import copy
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import accelerate
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import torch.nn.utils.prune as prune
from torch import nn
from torch.utils.checkpoint import checkpoint

import fewbits as fb
from tiny_models import assert_close

WEIGHTS, INPUTS = "int3:16", "int4:row"
MODES = {
    "packed": {"weights": WEIGHTS},
    "packed with inputs": {"weights": WEIGHTS, "activations": INPUTS},
    "simulated": {"weights": WEIGHTS, "simulate": True},
    "simulated with inputs": {"weights": WEIGHTS, "activations": INPUTS, "simulate": True},
    "inputs alone": {"activations": INPUTS},
}
every_mode = pytest.mark.parametrize("mode", MODES)


@pytest.fixture(autouse=True)
def fresh():
    torch.manual_seed(0)
    torch.compiler.reset()


def compiled(model, backend="aot_eager"):
    return torch.compile(model, fullgraph=True, backend=backend)


def rounded(weight, mode, scheme=WEIGHTS):
    return fb.fake_quantize(weight, scheme) if "weights" in MODES[mode] else weight


def rounded_input(x, mode, scheme=INPUTS):
    return fb.fake_quantize(x, scheme) if "activations" in MODES[mode] else x


def converted(mode, device="cpu", inputs=32, outputs=48):
    """A model, an input, and the result worked out apart from any converted layer."""
    model = nn.Sequential(nn.Linear(inputs, outputs)).to(device)
    x = torch.randn(2, 5, inputs, device=device)
    expected = F.linear(rounded_input(x, mode), rounded(model[0].weight, mode), model[0].bias)
    fb.nn.convert(model, **MODES[mode])
    return model, x, expected.detach()


READS = {
    "linear": lambda x, w: F.linear(x, weight=w),
    "transpose": lambda x, w: x @ w.T,
    "on the left": lambda x, w: (w @ x.mT).mT,
    "cast": lambda x, w: torch.matmul(x, w.to(torch.float64).to(w.dtype).t()),
    "addmm": lambda x, w: torch.addmm(x[0, 0, 0], x.flatten(0, 1), w.t(), beta=0).view(2, 5, -1),
    "einsum": lambda x, w: torch.einsum("btk,nk->btn", x, w),
    "parts": lambda x, w: torch.cat([F.linear(x, part) for part in w.chunk(2)], -1),
    "copied": lambda x, w: x @ w.t().contiguous(),
    "halves": lambda x, w: 2 * F.linear(x, 0.5 * w),
    "masked": lambda x, w: (
        F.linear(x, w.tril()) + F.linear(x, torch.where(x.new_ones(w.shape).triu(1).bool(), w, 0))
    ),
    "added to": lambda x, w: F.linear(x, w + x.new_zeros(w.shape)),
    "expanded": lambda x, w: torch.bmm(x, w.t().expand(2, -1, -1)),
    "joined": lambda x, w: F.linear(x, torch.cat([w[:16], w[16:]])),
}


class Reader(nn.Module):
    def __init__(self, layer, reads):
        super().__init__()
        self.layer, self.reads = layer, reads

    def forward(self, x):
        return [read(x, self.layer.weight) for read in self.reads]


@every_mode
@pytest.mark.parametrize("outputs", [48, 32])
def test_a_parent_that_reads_the_weight_gets_the_layers_product(mode, outputs, device):
    model, x, expected = converted(mode, device, outputs=outputs)
    parent = Reader(model[0], list(READS.values()))
    for run in (parent, compiled(parent)) if outputs == 48 else (parent,):
        for name, found in zip(READS, run(x), strict=True):
            assert_close({name: found + model[0].bias}, {name: expected})


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["simulated", "simulated with inputs"])
@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_parent_gets_the_layers_product(mode, strict):
    model, x, expected = converted(mode)
    parent = Reader(model[0], list(READS.values()))
    if strict and torch.__version__ < "2.10":
        with pytest.raises(RuntimeError, match=r"needs torch 2\.10"):
            torch.export.export(parent, (x,), strict=True)
        return
    program = torch.export.export(parent, (x,), strict=strict)
    for name, found in zip(READS, program.module()(x), strict=True):
        assert_close({name: found + model[0].bias}, {name: expected})


@every_mode
@pytest.mark.parametrize("outputs", [48, 32])
def test_a_product_with_the_transpose_is_not_the_layers_own(mode, outputs):
    layer, h = nn.Linear(32, outputs), torch.randn(3, outputs)
    expected = h @ rounded(layer.weight, mode)
    fb.nn.convert(layer, **MODES[mode])
    assert_close(h @ layer.weight, expected)
    assert_close(F.linear(h, layer.weight.t()), expected)


@pytest.mark.parametrize("mode", ["packed", "simulated"])
def test_other_uses_of_a_weight_are_rounded_too(mode):
    reads = [
        lambda x, w: x + w[:5],
        lambda x, w: x[:1] + w[None, :5],
        lambda x, w: (torch.ones(1, 48, 32) + w[None]).tanh(),
        lambda x, w: (x[:, :, None] * w).sum(-1),
        lambda x, w: w[None].repeat(1, 1, 1),
        lambda x, w: F.embedding(torch.tensor([3, 1]), w),
        lambda x, w: w[torch.tensor([3, 1])].tanh(),
        lambda x, w: F.linear(x, 0.5 * w * (torch.arange(32) % 2)),
        lambda x, w: fb.linear(x, w),
    ]
    layer, x = nn.Embedding(48, 32), torch.randn(2, 5, 32)
    expected = [read(x, rounded(layer.weight, mode)) for read in reads]
    parent = Reader(layer, reads)
    fb.nn.convert(parent, **MODES[mode])
    assert_close(parent(x), expected)
    assert_close(compiled(parent)(x), expected)


def test_a_simulated_weight_is_still_the_float_parameter(tmp_path):
    model = nn.Sequential(nn.Linear(32, 48))
    weight, floats, x = model[0].weight, model[0].weight.detach().clone(), torch.randn(4, 32)
    fb.nn.convert(model, **MODES["simulated with inputs"])
    assert model[0].weight is weight is next(model.parameters()) and isinstance(
        weight, nn.Parameter
    )
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in model.modules())
    torch.save([weight, weight.t(), model.state_dict()], tmp_path / "w.pt")
    loaded, transposed, state = torch.load(tmp_path / "w.pt")
    assert type(loaded) is type(copy.deepcopy(weight)) is nn.Parameter
    assert type(model.state_dict()["0.weight"]) is torch.Tensor
    for same in (
        *(weight, weight.data, weight.detach(), weight.clone(), weight.double(), weight.T.T),
        *(weight - 0, weight + torch.zeros(48, 32), weight * 1, nn.Parameter(weight)),
        *(nn.Parameter(weight.t()).t(), loaded, transposed.t(), state["0.weight"]),
    ):
        assert torch.equal(same.float(), floats)
    assert repr(weight) == repr(nn.Parameter(floats))
    assert torch.equal(fb.quantize(weight, "int8:row"), fb.quantize(floats, "int8:row"))
    assert_close(x @ weight.detach().T, x @ floats.T)


def test_writes_reach_a_simulated_weight_and_spare_its_copies():
    model, x, _ = converted("simulated")
    weight, floats = model[0].weight, model[0].weight.detach().clone()
    with torch.no_grad():
        snapshot, changed = weight.double(), weight.double()
        changed[:4].zero_()
        assert not (x.double() @ changed.T)[..., :4].any()
        weight[0].fill_(1)
        weight.t()[:, 1] = 2
        weight.data[2] += 3
        assert_close(x.double() @ snapshot.T, x.double() @ floats.double().T)
    floats[0], floats[1], floats[2] = 1, 2, floats[2] + 3
    assert_close(model(x), F.linear(x, fb.fake_quantize(floats, WEIGHTS), model[0].bias))
    for write in (
        lambda new: setattr(model[0].weight, "data", new),
        lambda new: setattr(model[0], "weight", nn.Parameter(new)),
        lambda new: model.load_state_dict({"0.weight": new}, strict=False, assign=True),
    ):
        write(new := torch.randn(48, 32))
        assert model[0].weight is model[0]._parameters["weight"]
        assert_close(x @ model[0].weight.T, x @ fb.fake_quantize(new, WEIGHTS).T)


@pytest.mark.parametrize("options", [{"foreach": False}, {"foreach": True}, {"fused": True}])
def test_optimizers_step_a_simulated_weight_as_any_other(options, device):
    model, x, _ = converted("simulated", device)
    twin = nn.Parameter(model[0].weight.detach().clone())
    optimizers = [
        torch.optim.Adam([p], 0.01, weight_decay=0.1, **options) for p in (model[0].weight, twin)
    ]
    for _ in range(3):
        model(x).square().sum().backward()
        F.linear(x, fb.fake_quantize(twin, WEIGHTS), model[0].bias).square().sum().backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert torch.equal(model[0].weight, twin)


def test_gradients_pass_straight_through_by_every_way():
    model, x, _ = converted("simulated with inputs")
    weight, parent = model[0].weight, Reader(model[0], [READS["transpose"]])
    expected = fb.fake_quantize(x, INPUTS).sum((0, 1)).expand(48, -1)

    def loss(x):
        return parent(x)[0].sum()

    for run in (loss, compiled(loss), lambda x: checkpoint(loss, x, use_reentrant=False)):
        assert_close(torch.autograd.grad(run(x), weight)[0], expected)
        run(x).backward(inputs=[weight])
        assert_close(weight.grad, expected)
        weight.grad = None
    assert not torch.autograd.grad(model[0].bias.sum(), [weight], materialize_grads=True)[0].any()


@every_mode
@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_compiling_changes_nothing_and_follows_a_conversion(mode, backend):
    model, x = nn.Sequential(nn.Linear(32, 48)), torch.randn(2, 5, 32)
    expected = F.linear(rounded_input(x, mode), rounded(model[0].weight, mode), model[0].bias)
    fast = compiled(model, backend)
    fast(x)
    fb.nn.convert(model, **MODES[mode])
    keys = list(model.state_dict())
    for run in (fast, fast, model):
        assert_close(run(x), expected)
    assert list(model.state_dict()) == keys


def test_calibrated_layers_share_their_compiled_code():
    model, x = nn.Sequential(*[nn.Linear(32, 32) for _ in range(3)]), torch.randn(4, 32)
    fb.nn.convert(model, "int8:row", "uint8:zp")
    fb.nn.calibrate(model, [x])
    graphs = []
    run = compiled(lambda layer, x: layer(x), lambda graph, _: graphs.append(graph) or graph)
    with torch.no_grad():
        for layer in model:
            assert torch.equal(run(layer, x), layer(x))
        fb.nn.calibrate(model, [3 * x])
        assert torch.equal(run(model[0], x), model[0](x))
    assert len(graphs) == 1


class Masked(nn.Linear):
    """It changes its input and its weight before the product, and takes keywords in any order."""

    def forward(self, gate, x):
        weight = self.weight - self.weight.data.mean(1, keepdim=True)
        return F.linear(2 * x.flip(-1) + 1, weight, self.bias) * gate


@every_mode
def test_a_subclass_has_what_it_multiplies_quantized(mode, device):
    layer, x = Masked(32, 48).to(device), torch.randn(4, 32, device=device)
    weight, gate = rounded(layer.weight, mode), torch.rand(4, 48, device=device)
    centred = weight - weight.mean(1, keepdim=True)
    expected = F.linear(rounded_input(2 * x.flip(-1) + 1, mode), centred, layer.bias) * gate
    fb.nn.convert(layer, **MODES[mode])
    assert isinstance(layer, Masked) and type(layer).__name__ == "Masked"
    for run in (layer, compiled(layer), copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert_close(run(x=x, gate=gate), expected)


def test_a_subclass_may_write_to_its_simulated_weight():
    class Bounded(nn.Linear):
        def forward(self, x):
            before = super().forward(x)
            self.weight.data.clamp_(-0.05, 0.05)
            return before, super().forward(x)

    layer, x = Bounded(32, 8, bias=False), torch.randn(4, 32)
    weights = layer.weight.detach().clone(), layer.weight.detach().clamp(-0.05, 0.05)
    fb.nn.convert(layer, WEIGHTS, simulate=True)
    assert_close(list(layer(x)), [x @ fb.fake_quantize(w, WEIGHTS).T for w in weights])


def test_threads_and_interrupts_leave_no_trace():
    inside, leave = threading.Event(), threading.Event()

    class Interrupted(nn.Linear):
        def forward(self, x, waits=False):
            y = super().forward(x)
            if waits:
                inside.set()
                leave.wait(60)
                raise KeyboardInterrupt
            return y

    layer, x = Interrupted(32, 8), torch.randn(4, 32)
    floats = layer.weight.detach().clone()
    fb.nn.convert(layer, **MODES["simulated with inputs"])
    expected = layer(x)
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(layer, x, True)
        assert inside.wait(60)
        seen = layer(x), layer.weight.clone()
        leave.set()
        assert isinstance(call.exception(), KeyboardInterrupt)
        after = pool.submit(lambda: (layer(x), layer.weight.clone())).result()
    assert_close([seen, after], [(expected, floats)] * 2)


@every_mode
@pytest.mark.parametrize("hooked_first", [False, True])
def test_accelerate_can_offload_and_place_a_model(mode, hooked_first, device):
    model = nn.ModuleDict({"plain": nn.Linear(32, 48), "foreign": Masked(32, 48)})
    twin, x = copy.deepcopy(model).to(device), torch.randn(4, 32, device=device)
    if hooked_first:
        for layer in model.values():
            accelerate.hooks.add_hook_to_module(layer, accelerate.hooks.AlignDevicesHook(device))
    for each in (model, twin):
        fb.nn.convert(each, **MODES[mode])
    if not hooked_first:
        accelerate.cpu_offload(model, device)
    for _ in range(2):
        assert_close(model["plain"](x), twin["plain"](x))
        assert_close(model["foreign"](1, x), twin["foreign"](1, x))


def test_an_offloaded_layer_is_left():
    model, x = nn.Sequential(nn.Linear(32, 8)), torch.randn(4, 32)
    expected = model(x)
    accelerate.cpu_offload(model, "cpu")
    assert "offloaded" in fb.nn.convert(model, WEIGHTS).left["0"]
    assert torch.equal(model(x), expected)


@every_mode
def test_pruning(mode):
    model, x, _ = converted(mode)
    layer, mask = model[0], torch.rand(48, 32) > 0.5
    values = layer.state_dict()["weight"].dequantize() * mask
    values = rounded(values, mode) if "simulated" in mode else values
    expected = F.linear(rounded_input(x, mode), values, layer.bias)
    prune.custom_from_mask(layer, "weight", mask)
    assert_close(model(x), expected)
    assert_close(F.linear(x, layer.weight, layer.bias), expected)
    prune.remove(layer, "weight")
    assert not layer.state_dict()["weight"].dequantize()[~mask].any()
    if "packed" not in mode:
        assert_close(model(x), expected)


def test_a_parametrization_is_rounded_after_it_is_applied():
    model, x, _ = converted("simulated with inputs")
    floats = model[0].weight.detach().clone()
    nn.utils.parametrize.register_parametrization(model[0], "weight", nn.Tanh())
    weight = fb.fake_quantize(floats.tanh(), WEIGHTS)
    assert_close(model(x), F.linear(fb.fake_quantize(x, INPUTS), weight, model[0].bias))


@pytest.mark.parametrize("mode", ["simulated with inputs", "inputs alone"])
def test_weights_that_are_lent_to_a_layer_are_rounded_and_stay_as_they_are(mode):
    model, x, _ = converted(mode)
    parent, lent = Reader(model[0], [READS["transpose"]]), nn.Parameter(torch.randn(48, 32))
    expected = rounded_input(x, mode) @ rounded(lent, mode).T
    assert_close(torch.func.functional_call(parent, {"layer.weight": lent}, x)[0], expected)
    assert type(lent) is nn.Parameter
    for module in (model, parent):
        assert_close(torch.export.export(module, (x,)).module()(x), module(x))


@every_mode
def test_moving_and_copying_keep_the_policy(mode):
    model, x, expected = converted(mode)
    state = copy.deepcopy(model.state_dict())
    model.to("meta").to_empty(device="cpu").load_state_dict(state)
    for twin in (model.double().float(), copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert twin[0].weight is twin[0]._parameters["weight"]
        assert_close(F.linear(x, twin[0].weight, twin[0].bias), expected)


@pytest.mark.parametrize("simulate", [False, True])
def test_tied_layers_keep_their_own_input_schemes(simulate):
    model = nn.ModuleList([nn.Linear(32, 48), Masked(32, 48), nn.Linear(32, 48)])
    apart, x = copy.deepcopy(model), torch.randn(4, 32)
    for layer, twin in zip(model, apart, strict=True):
        layer.weight, twin.weight.data = model[0].weight, model[0].weight.detach().clone()
    for each in (model, apart):
        fb.nn.convert(each, WEIGHTS, {"0": "int2:row", "1": "int5:row"}, simulate=simulate)
    assert model[0].weight is model[1].weight is model[2].weight
    assert_close(*([m[0](x), m[1](1, x), m[2](x)] for m in (model, apart)))


def test_a_layers_settings_take_effect_or_raise():
    model, x, _ = converted("packed with inputs")
    layer, weight = model[0], model[0].weight.dequantize()
    for name in ("weights", "activations"):
        with pytest.raises(AttributeError, match=r"call fewbits\.nn\.convert"):
            setattr(layer, name, "int8:row")
    with pytest.raises(TypeError):
        layer.input_quantizer.static["scale"] = 1.0
    layer.input_quantizer.scheme = "int2:row"
    assert_close(layer(x), F.linear(fb.fake_quantize(x, "int2:row"), weight, layer.bias))
    del layer.input_quantizer
    assert_close(
        [layer(x), F.linear(x, layer.weight, layer.bias)], [F.linear(x, weight, layer.bias)] * 2
    )


class Padded(nn.Conv2d):
    def forward(self, x):
        return F.conv2d(F.pad(x, (1, 0, 1, 0)), self.weight - self.weight.mean(), self.bias)


@every_mode
@pytest.mark.parametrize("kind", [nn.Conv1d, nn.Conv2d, nn.Conv3d, Padded])
def test_a_convolution_gives_the_memory_format_of_the_float_layer(mode, kind, device):
    floats = kind(16, 8, 2).to(device)
    layer, x = copy.deepcopy(floats), torch.randn(2, 16, *[4] * len(floats.stride), device=device)
    last = {3: torch.contiguous_format, 4: torch.channels_last, 5: torch.channels_last_3d}[x.dim()]
    early = copy.deepcopy(floats).to(memory_format=last)
    for each in (layer, early):
        fb.nn.convert(each, **MODES[mode])
    for each in (x, x[0], x.movedim(1, -1).contiguous().movedim(-1, 1)):
        assert layer(each).stride() == floats(each).stride()
    for each in (layer.to(memory_format=last), early):
        assert each(x).is_contiguous(memory_format=last)


@pytest.mark.parametrize(
    "options",
    [*MODES.values(), *({**each, "skip": "layers.0"} for each in MODES.values())],
    ids=str,
)
def test_torchs_encoder_takes_no_shortcut_past_a_converted_layer(options):
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 2, 48, 0, batch_first=True), 2)
    x, padding = torch.randn(2, 5, 32), torch.arange(5) >= torch.tensor([[5], [3]])
    fb.nn.convert(model, **options)
    expected = model(x, src_key_padding_mask=padding)
    with torch.no_grad():
        assert_close(model.eval()(x, src_key_padding_mask=padding), expected)


def test_torchs_encoder_takes_no_shortcut_past_a_training_layer():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 2, 48, 0, batch_first=True), 2)
    x, padding = torch.randn(2, 5, 32), torch.arange(5) >= torch.tensor([[5], [3]])
    for layer in model.layers:
        layer.linear1 = fb.nn.Linear.from_float(layer.linear1, weights="int2:row")
    expected = model(x, src_key_padding_mask=padding)[~padding]
    with torch.no_grad():
        assert_close(model.eval()(x, src_key_padding_mask=padding)[~padding], expected)


@pytest.mark.parametrize("simulate", [False, True])
@pytest.mark.parametrize(
    "options",
    [{}, {"activation_rounding": "up"}, {"accumulator": fb.Accumulator("e5m4")}],
    ids=["plain", "rounding", "accumulator"],
)
def test_converting_a_training_layer_keeps_what_it_computes(options, simulate):
    for layer, x in (
        (fb.nn.Linear(32, 8, weights=WEIGHTS, activations=INPUTS, **options), torch.randn(4, 32)),
        (
            fb.nn.Conv2d(16, 8, 2, weights=WEIGHTS, activations=INPUTS, **options),
            torch.randn(2, 16, 4, 4),
        ),
    ):
        expected = layer(x)
        fb.nn.convert(layer, WEIGHTS, simulate=simulate)
        assert_close(layer(x), expected)
        assert isinstance(layer, fb.nn.Linear | fb.nn.Conv2d) == bool(options)


def test_a_training_layers_settings_take_effect_or_raise():
    layer, x = fb.nn.Linear(32, 8, weights="int2:row"), torch.randn(4, 32)
    settings = {"weights": "int8:row", "activations": "e4m3:row", "activation_rounding": "up"}
    for name, value in (settings | {"accumulator": fb.Accumulator("e5m6")}).items():
        before = layer(x)
        setattr(layer, name, value)
        assert getattr(layer, name) == value and not torch.equal(layer(x), before)
    twin = fb.nn.Linear.from_float(layer, **settings, accumulator=layer.accumulator)
    with pytest.raises(ValueError, match="Linear: gradients"):
        layer.gradients = "int99"
    assert torch.equal(layer(x), twin(x))
    fb.nn.convert(layer, "int8:row")
    with pytest.raises(ValueError, match="the weight is packed"):
        layer.weights = "int4:row"


@pytest.mark.slow
@every_mode
@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_a_graph_break_loses_no_policy(mode, backend):
    class Breaking(nn.Linear):
        def forward(self, x):
            transposed = self.weight.t()
            torch._dynamo.graph_break()
            return x @ transposed + self.weight.sum()

    class Parent(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = Breaking(32, 32), nn.Linear(32, 24)

        def forward(self, x):
            weight, transposed = self.second.weight[:16], self.second.weight.T
            x = self.first(x)
            torch._dynamo.graph_break()
            return torch.cat([x @ transposed, x @ weight.T], -1)

    model, x = Parent(), torch.randn(4, 32)
    fb.nn.convert(model, **MODES[mode])
    assert_close(torch.compile(model, backend=backend)(x), model(x))
    apart = torch.compile(lambda x, weight: F.linear(x + 1, weight), backend=backend)
    assert_close(apart(x, model.second.weight), model.second(x + 1) - model.second.bias)


def test_a_compiled_optimizer_steps_a_simulated_weight():
    model, x, _ = converted("simulated")
    twin = copy.deepcopy(model)
    for each, wrap in ((model, torch.compile(backend="aot_eager")), (twin, lambda step: step)):
        each(x).square().sum().backward()
        wrap(torch.optim.Adam(each.parameters(), 0.01).step)()
    assert_close(model.state_dict(), twin.state_dict())


def test_fx_still_takes_a_converted_convolution_for_one_of_torchs():
    model, x = nn.Sequential(nn.Conv2d(16, 8, 1)), torch.randn(2, 16, 3, 3)
    fb.nn.convert(model, WEIGHTS, INPUTS)
    assert torch.equal(torch.fx.symbolic_trace(model)(x), model(x))


def test_fsdp2_trains_a_simulated_model():
    from torch.distributed.fsdp import fully_shard

    model, x = nn.ModuleList([nn.Linear(32, 48), Masked(48, 8)]), torch.randn(4, 32)
    fb.nn.convert(model, **MODES["simulated with inputs"])
    twin = copy.deepcopy(model)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        for layer in model:
            fully_shard(layer, mesh=dist.device_mesh.init_device_mesh("cpu", (1,)))
        for first, second in (model, twin):
            second(1, first(x)).square().sum().backward()
        assert_close([m.weight.grad.full_tensor() for m in model], [m.weight.grad for m in twin])
    finally:
        dist.destroy_process_group()


def test_an_activation_that_met_the_weight_is_not_taken_for_it():
    class Gained(nn.Linear):
        def forward(self, x, other):
            return F.linear(x * self.weight.abs().max(), other)

    layer, x, other = Gained(32, 48), torch.randn(4, 32), torch.randn(8, 32)
    expected = layer(x, other)
    fb.nn.convert(layer, activations=INPUTS)
    assert torch.equal(layer(x, other), expected)
