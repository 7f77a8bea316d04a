"""Converting for training, against float64 products of operands that fake_quantize rounded."""

import copy
import pickle
import runpy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.pytorch_utils import Conv1D

import fewbits as fb
from tiny_models import TOKENS, logits, tiny

EXAMPLE = Path(__file__).parents[2] / "examples" / "train_language_model.py"
RECIPES = {k: v for k, v in runpy.run_path(str(EXAMPLE))["RECIPES"].items() if v}
# Every device sums these products in full.
INT8 = {"weights": "int8:row", "activations": "int8:row", "gradients": "int8:row"}
MODELS = {
    "llama": {},
    "gpt2": {"resid_pdrop": 0.1},
    "falcon": {"num_kv_heads": 1},
    "mixtral": {},
    "gpt_oss": {},
}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def rounded(x, scheme):
    x = x.detach().cpu().float().contiguous()
    return (x if scheme is None else fb.fake_quantize(x, scheme)).double()


def assert_near(found, expected, error=1e-5):
    # Hopper's sums of fp8 products keep 13 bits.
    atol = (2e-3 if found.is_cuda else error) * float(expected.abs().max())
    torch.testing.assert_close(found.detach().cpu().double(), expected, rtol=0, atol=atol)


def three_products(x, w, g, weights, activations, gradients, weight_gradient_rotation=None):
    """Returns the result and the gradients of x and w, for a matrix of outputs by inputs."""
    rotation = f":had{weight_gradient_rotation}" if weight_gradient_rotation else ""
    return (
        rounded(x, activations) @ rounded(w, weights).T,
        rounded(g, gradients) @ rounded(w.T, weights).T,
        rounded(g.T, gradients + rotation) @ rounded(x.T, activations + rotation).T,
    )


def step(model, seed=1):
    """Returns the loss of a language model, and the gradient of each parameter."""
    tokens = TOKENS.to(model.device)
    model.zero_grad()
    torch.manual_seed(seed)
    loss = model(tokens, labels=tokens, use_cache=False).loss
    loss.backward()
    return [loss.detach(), *(p.grad for p in model.parameters())]


def are_equal(first, second):
    return all(torch.equal(a, b) for a, b in zip(first, second, strict=True))


def distance(first, second):
    a, b = (torch.cat([each.flatten() for each in tensors[1:]]) for tensors in (first, second))
    return float((a - b).norm() / b.norm())


class Bare(nn.Linear):
    pass


class ByHand(nn.Linear):
    def forward(self, x):
        return x @ self.weight.to(x.dtype).T + self.bias


@pytest.mark.parametrize("kind", [nn.Linear, Bare, ByHand, Conv1D])
@pytest.mark.parametrize("name", RECIPES)
def test_each_recipe_rounds_all_three_products(name, kind, device):
    recipe = {k: v for k, v in RECIPES[name].items() if k != "gradient_rounding"}
    layer = (Conv1D(131, 150) if kind is Conv1D else kind(150, 131)).to(device)
    weight = layer.weight
    fb.nn.convert(layer, **recipe)
    assert isinstance(layer, kind) and layer.weight is weight and type(weight) is nn.Parameter
    assert isinstance(layer, fb.nn.Linear) == (kind is nn.Linear)
    x, g = torch.randn(141, 150, device=device), torch.randn(141, 131, device=device)
    y = layer(x.requires_grad_())
    y.backward(g)
    w, of_w = (each.T if kind is Conv1D else each for each in (weight, weight.grad))
    found = y - layer.bias, x.grad, of_w
    for pair in zip(found, three_products(x, w, g, **recipe), strict=True):
        assert_near(*pair)
    assert_near(layer.bias.grad, rounded(g, None).sum(0))


def test_the_stochastic_gradients_of_nvfp4_average_out(device):
    layer, x = nn.Linear(32, 32, device=device), torch.randn(64, 32, device=device)
    g = torch.randn_like(x)
    fb.nn.convert(layer, **RECIPES["nvfp4"])
    expected = rounded(g, None).T @ rounded(x.T, "nvfp4:had16").T
    found = torch.stack([torch.autograd.grad(layer(x), layer.weight, g)[0] for _ in range(64)])
    one, mean = ((each.cpu() - expected).norm() for each in (found[0], found.mean(0)))
    assert mean < one / 4


@pytest.mark.parametrize("simulate", [False, True])
@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.Conv1d(6, 4, 4, padding="same"),
        lambda: nn.Conv1d(6, 4, 3, 2, 2, padding_mode="circular", groups=2),
        lambda: nn.Conv2d(6, 4, (3, 2), 2, (1, 0)),
        lambda: nn.Conv3d(6, 4, (1, 2, 3), padding=(0, 1, 2), dilation=2, bias=False),
        lambda: nn.ConvTranspose1d(6, 4, 3, 1, 1, 1, dilation=2),
        lambda: nn.ConvTranspose2d(6, 4, 3, 2, (1, 0), (1, 0), groups=2),
        lambda: nn.ConvTranspose3d(6, 4, 2, 2),
    ],
)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_every_convolution_trains(make, simulate, device):
    layer = make().to(device)
    exact = copy.deepcopy(layer).to("cpu", torch.float64).requires_grad_(False)
    fb.nn.convert(layer, **INT8, simulate=simulate)
    x = torch.randn(3, 6, *(5, 4, 6)[: layer.weight.dim() - 2], device=device, requires_grad=True)
    y = layer(x)
    y.backward(g := torch.randn_like(y))

    def in_float64(*axes):
        """Each operand has a scale for each index of its axis."""
        a, b, c = (rounded(t, f"int8:axis{i}") for t, i in zip((x, layer.weight, g), axes))  # noqa: B905
        result, pull_back = torch.func.vjp(
            lambda a, b: torch.func.functional_call(exact, {"weight": b}, a), a, b
        )
        return result, *pull_back(c)

    outputs = int(layer.transposed)
    assert y.is_contiguous()
    assert_near(y, in_float64(0, outputs, 0)[0])
    assert_near(x.grad, in_float64(0, 1 - outputs, 0)[1])
    assert_near(layer.weight.grad, in_float64(1, 0, 1)[2])
    assert torch.equal(layer(x[0]), layer(x[:1])[0])


class Rounded(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w, recipe):
        ctx.kept = x, w, recipe
        return three_products(x, w, x.new_zeros(len(x), len(w)), **recipe)[0].float()

    @staticmethod
    def backward(ctx, g):
        x, w, recipe = ctx.kept
        # An expert's rows are padded to whole blocks.
        rows = (0, 0, 0, -len(x) % 16)
        _, of_x, of_w = three_products(F.pad(x, rows), w, F.pad(g, rows), **recipe)
        return of_x[: len(x)].float(), of_w.float(), None


@pytest.mark.parametrize("simulate", [False, True])
@pytest.mark.parametrize("name", ["mixtral", "gpt_oss"])
@pytest.mark.parametrize(
    "recipe",
    [
        {"weights": "int8:tensor", "activations": "int8:16", "gradients": "int8:8"},
        {"weights": "int8:row", "activations": "e4m3", "gradients": "hif8"},
        {"weights": "int8:16x32", "activations": "mxint8", "gradients": "int8:16"}
        | {"weight_gradient_rotation": 16},
    ],
    ids=["runs", "casts", "rotated"],
)
def test_each_expert_trains_as_a_layer_of_its_own(recipe, name, simulate, device):
    layer = tiny(name, num_local_experts=4).model.layers[0].mlp.experts
    for parameter in layer.parameters():
        nn.init.normal_(parameter, std=0.1)
    exact, x, weights = copy.deepcopy(layer), torch.randn(21, 64), torch.rand(21, 2)
    # Expert 1 gets no rows, and the id 4 is another rank's.
    index = torch.tensor([0, 2, 3, 4])[torch.rand(21, 4).argsort()[:, :2]]
    fb.nn.convert(layer.to(device), **recipe, simulate=simulate)
    own = x.to(device, copy=True).requires_grad_()
    y = layer(own, index.to(device), weights.to(device))
    y.backward((g := torch.randn(21, 64)).to(device))

    def product(rows, weight, expert):
        w = getattr(exact, weight)[expert]
        result = Rounded.apply(rows, w.T if exact.is_transposed else w, recipe)
        return result + getattr(exact, f"{weight}_bias")[expert] if exact.has_bias else result

    expected = torch.zeros_like(x.requires_grad_())
    for expert in (0, 2, 3):
        tokens, slots = torch.where(index == expert)
        hidden = exact._apply_gate(product(x[tokens], "gate_up_proj", expert))
        rows = product(hidden, "down_proj", expert) * weights[tokens, slots, None]
        expected = expected.index_add(0, tokens, rows)
    expected.backward(g)
    pairs = zip((own, *layer.parameters()), (x, *exact.parameters()), strict=True)
    for found, wanted in [(y, expected), *((a.grad, b.grad) for a, b in pairs)]:
        # A last place may move a code of the second product.
        assert (found.cpu() - wanted).norm() < 1e-3 * wanted.norm()


@pytest.mark.parametrize("recipe", ["fp8-row", "mxfp8"])
def test_experts_keep_only_the_codes_of_their_input(recipe):
    layer = tiny("mixtral", intermediate_size=96).model.layers[0].mlp.experts
    fb.nn.convert(layer, **RECIPES[recipe])
    x, index, saved = torch.randn(21, 64, requires_grad=True), torch.randint(2, (21, 2)), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        layer(x, index, torch.rand(21, 2))
    assert saved
    assert not [t.shape for t in saved if t.is_floating_point() and t.shape[1:] == (64,)]


def test_experts_refuse_formats_that_would_count_their_padding():
    model, signs = tiny("mixtral"), fb.Scheme(fb.Table([-1.0, 1.0]), 32)
    with pytest.raises(ValueError, match="neither activations nor gradients has a format that"):
        fb.nn.convert(model, signs, signs, gradients=signs)
    assert not any(isinstance(each, fb.nn.Linear) for each in model.modules())
    fb.nn.convert(model, signs, signs, gradients="e5m2:32")


@pytest.mark.parametrize("name", MODELS)
def test_a_model_trains_with_checkpoints_copies_and_its_old_optimizer(name, device):
    model = tiny(name, **MODELS[name]).to(device)
    optimizer, keys = torch.optim.SGD(model.parameters(), 0.1), list(model.state_dict())
    floats = step(model)
    summary = fb.nn.convert(model, **RECIPES["fp8-row"])
    assert 0.01 < distance(step(model), floats) < 0.3
    assert "lm_head" in summary.gradients and summary.gradients.keys() == summary.converted.keys()
    assert list(model.state_dict()) == keys and "gradients to e5m2:row" in repr(summary)
    fb.nn.convert(model.train(), **RECIPES["nvfp4"])
    first = step(model)
    assert not are_equal(first, step(model, seed=2))
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert are_equal(first, step(twin))
    for use_reentrant in (False, True):
        twin = copy.deepcopy(model)
        twin.gradient_checkpointing_enable({"use_reentrant": use_reentrant})
        assert are_equal(first, step(twin))
    for _ in range(3):
        with torch.autocast(device, torch.bfloat16):
            step(model)
        optimizer.step()
    assert step(model)[0] < first[0] - 0.2


@pytest.mark.parametrize("simulate", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_a_trained_model_converts_for_inference(name, simulate, device):
    model, plain = (tiny(name, **MODELS[name]).to(device) for _ in range(2))
    fb.nn.convert(model, **INT8, gradient_rounding="stochastic", random_bits=8)
    fb.nn.convert(model, "int4:32", simulate=simulate)
    fb.nn.convert(plain, "int4:32", "int8:row", simulate=simulate)
    assert [type(each) for each in model.modules()] == [type(each) for each in plain.modules()]
    assert torch.equal(logits(pickle.loads(pickle.dumps(model))), logits(plain))


def test_a_change_to_the_weight_is_seen_at_once(device):
    layer, x = Conv1D(8, 8).to(device), torch.randn(4, 8, device=device)
    fb.nn.convert(layer, **INT8)
    before = layer(x)
    layer.weight.data.mul_(2)
    assert torch.equal(layer(x), 2 * before)


def test_patterns_choose_the_layers_and_keywords_go_where_they_act():
    model = tiny("mixtral", tie_word_embeddings=True)
    summary = fb.nn.convert(
        model,
        {"o_proj": None, "down_proj": "mxfp4", "*": torch.int8},
        {"self_attn": "e4m3:row"},
        skip="q_proj",
        gradients={"k_proj": None, "*": "e5m2:row"},
        gradient_overflow="saturate",
    )
    attention, experts = model.model.layers[0].self_attn, model.model.layers[0].mlp.experts
    assert type(attention.q_proj) is type(attention.o_proj) is nn.Linear
    assert (attention.k_proj.gradients, attention.k_proj.gradient_overflow) == (None, None)
    assert (attention.v_proj.weights, attention.v_proj.gradient_overflow) == (
        "int8:row",
        "saturate",
    )
    assert experts.weights == {"gate_up_proj": "int8:row", "down_proj": "mxfp4"}
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert summary.left["model.embed_tokens"] == "a look-up, which has no product"
    before = step(model)
    experts.gradients = "e2m1:row"
    assert "gradients='e2m1:row'" in repr(experts) and not are_equal(before, step(model))


def test_layers_that_cannot_train_are_named():
    normed = nn.utils.parametrizations.weight_norm(nn.Linear(8, 8))
    layers = nn.MultiheadAttention(8, 2), nn.Conv2d(8, 8, 1), normed, nn.Linear(8, 8), Bare(8, 8)
    model = nn.Sequential(*layers, nn.Linear(8, 8))
    fb.nn.convert(model[3], "int8:row")
    model[4].weights = [1, 2]
    summary = fb.nn.convert(model, **RECIPES["deepseek"])
    assert list(summary.gradients) == ["5"]
    causes = "forward", "forward", "tiles", "weight norm", "inference", "attribute 'weights'"
    assert all(cause in why for cause, why in zip(causes, summary.left.values(), strict=True))


@pytest.mark.parametrize("simulate", [False, True])
def test_packing_keeps_the_global_scales_that_siblings_trained_with(simulate):
    model, recipe = tiny("llama"), RECIPES["nvfp4"]
    fb.nn.convert(model, **recipe, skip="lm_head")
    twin, trained = copy.deepcopy(model), logits(model)
    options = {"skip": ["lm_head", nn.Embedding], "simulate": simulate}
    fb.nn.convert(model, recipe["weights"], **options)
    assert_near(logits(model), trained.double())
    fb.nn.convert(fb.nn.dequantize(twin), recipe["weights"])
    attention = twin.model.layers[0].self_attn
    assert attention.q_proj.weight.global_scale == attention.k_proj.weight.global_scale


def test_a_head_that_is_resized_still_trains_in_its_formats():
    model = tiny("llama", tie_word_embeddings=False)
    fb.nn.convert(model, **INT8, gradient_rounding="stochastic")
    before = model.lm_head.extra_repr().partition("bias")[2]
    model.resize_token_embeddings(200, mean_resizing=False)
    assert model.lm_head.extra_repr().partition("bias")[2] == before and "stochastic" in before


def test_a_forward_that_hides_its_product_raises():
    class Hidden(nn.Linear):
        def forward(self, x):
            return (x[:, None] * self.weight).sum(-1)

    fb.nn.convert(layer := Hidden(4, 4), **INT8)
    with pytest.raises(RuntimeError, match=r"a Hidden cannot train.*skip"):
        layer(torch.ones(2, 4))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gradients": "fp9"}, "convert: gradients must be a scheme"),
        ({"gradients": {"mlp.typo": "e5m2"}}, "gradients has 'mlp.typo', which matches no layer"),
        ({"weights": "e2m1"}, "would change the weight"),
        ({"gradient_roundin": "up"}, "no keyword 'gradient_roundin'"),
        ({"gradient_rounding": "near"}, "gradient_rounding is 'near'"),
        ({"gradients": None, "fast_accum": True}, "fast_accum is for training layers"),
        ({"weights": None, "weight_rounding": "up"}, "weight_rounding is 'up', but no layer"),
        ({"random_bits": 4}, "random_bits is 4, but no layer has a stochastic"),
        ({"weight_gradient_rotation": 12}, "weight_gradient_rotation is 12, but must be a power"),
        ({"weight_gradient_rotation": 8, "gradients": "int8:32:had32"}, "rotation of its own"),
        ({"accumulator": fb.Accumulator("f16")}, "experts.gate_up_proj: accumulator"),
        ({"skip": "*"}, r"no layer would become a training layer \(skipped"),
    ],
)
def test_a_bad_argument_changes_nothing(options, message):
    model = tiny("mixtral")
    before = repr(model)
    with pytest.raises((TypeError, ValueError), match=message):
        fb.nn.convert(model, **INT8 | options)
    assert repr(model) == before


def test_inference_drops_no_setting_silently():
    model = nn.Sequential(nn.Linear(8, 8), Conv1D(8, 8))
    fb.nn.convert(model, **INT8, accumulator=fb.Accumulator("f16"))
    with pytest.raises(ValueError, match="'1' trains with a value of accumulator"):
        fb.nn.convert(model, "int8:row")
    with pytest.raises(ValueError, match="all its weights need a scheme"):
        fb.nn.convert(model, activations="int8:row")
    assert model[0].weights == model[0].activations == "int8:row"
    model[1].accumulator = None
    assert len(fb.nn.convert(model, "int8:row").converted) == 2


@pytest.mark.parametrize(
    ("name", "backend"),
    [
        ("falcon", "aot_eager"),
        pytest.param("gpt2", "aot_eager", marks=pytest.mark.slow),
        pytest.param("gpt_oss", "fewbits", marks=pytest.mark.slow),
    ],
)
def test_a_block_compiles_whole(name, backend, device):
    model = tiny(name).to(device)
    block = next(each for key, each in model.named_modules() if key.endswith(".mlp"))
    floats = step(model)
    fb.nn.convert(block, "int6:16x16", "int6:16", gradients="int6:16", weight_gradient_rotation=16)
    eager = step(model)
    torch.compiler.reset()
    block.compile(fullgraph=True, backend=backend)
    # A compiler's last places move a few codes.
    assert distance(step(model), eager) < distance(floats, eager) / 4


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_a_compiled_checkpoint_recomputes_the_same_bits(backend, device):
    layer, eye = Conv1D(16, 16).to(device), torch.eye(16, device=device)
    fb.nn.convert(layer, "int4:row", gradients={"*": None}, weight_rounding="stochastic")
    torch.compiler.reset()

    @torch.compile(fullgraph=True, backend=backend)
    def function(x):
        return checkpoint(layer, x, use_reentrant=False)

    # Each pass shows the weight as it has rounded it.
    y = function(x := eye.clone().requires_grad_())
    y.backward(eye)
    torch.testing.assert_close(y, x.grad.T)
    assert not torch.equal(y, function(x))
