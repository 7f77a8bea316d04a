"""A graph's repeated product may skip Python, and must still follow its tensors."""

import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx

import fewbits as fb
from fewbits._ops import cache, front_end
from fewbits._tensor import flatten, unflatten

OFFSETS = torch.tensor([1, 3], dtype=torch.int32)


def gated(g, u, r):
    return F.silu(g) * u + r


def grouped(x, v, w, r):
    return F.grouped_mm(x, v.view(2, 16, 32).mT, offs=OFFSETS.to(x.device))


def given_codes(x, w, r, order=1):
    options = {"out_scheme": ("uint8", None)[::order], "out_scale": r[1, 0].abs()}
    codes, floats = fb.linear(x, w, epilogue=lambda y: (y.relu(),) * 2, **options)[::order]
    return codes.dequantize() + floats


# Each has a function of an input, two weights and a residual, and says whether or where it is
# replayed.
CASES = {
    "a bias and a residual": (lambda x, v, w, r: fb.linear(x, w, r[1], residual=r), True),
    "a quantized input": (lambda x, v, w, r: fb.linear(x, w, in_scheme="int8:32"), True),
    "two weights": (lambda x, v, w, r: torch.cat(fb.linear(x, (v, w), (r[0], r[1]))), True),
    "a gate": (lambda x, v, w, r: fb.linear(x, (v, w), epilogue=gated, inputs=(r,)), True),
    "one tensor twice": (lambda x, v, w, r: fb.linear(x, w, residual=x), False),
    "a shared input": (lambda x, v, w, r: sum(fb.linear(x, (v, w), in_scheme="int8:row")), "cuda"),
    "a given scale": (
        lambda x, v, w, r: fb.linear(x, w, in_scheme="int8", in_scale=r[1, 0].abs()),
        "cuda",
    ),
    "given codes": (lambda x, v, w, r: given_codes(x, w, r), "cuda"),
    "codes that come second": (lambda x, v, w, r: given_codes(x, w, r, -1), False),
    "a copied input": (lambda x, v, w, r: fb.linear(x.t().contiguous().t(), w), None),
    "codes": (lambda x, v, w, r: fb.linear(x, w, out_scheme="int3:row").dequantize(), False),
    "rows after the last group": (grouped, False),
}


def operands(scheme="int4:16:zp", device="cpu"):
    weights = [fb.quantize(torch.randn(32, 32, device=device), scheme) for _ in "vw"]
    return torch.randn(4, 32, device=device), *weights, torch.randn(4, 32, device=device)


def traced(function, arguments):
    """Returns a function of the same arguments, which runs a graph of plain tensors."""
    flat = flatten(zip("xvwr", arguments, strict=True))
    graph = make_fx(lambda *each: function(*unflatten(flat._replace(tensors=each)).values()))(
        *flat.tensors
    )
    return lambda *own: graph(*flatten(zip("xvwr", own, strict=True)).tensors)


@pytest.fixture(autouse=True)
def python_calls(monkeypatch):
    calls, unflattened = [], front_end.unflattened
    monkeypatch.setattr(cache, "plans", {})
    monkeypatch.setattr(front_end, "unflattened", lambda *x: calls.append(1) or unflattened(*x))
    return calls


@pytest.mark.parametrize("name", CASES)
def test_each_call_has_the_eager_bits_of_its_own_tensors(name, python_calls, device):
    function, is_replayed = CASES[name]
    fast, results = traced(function, operands(device=device)), []
    for _ in range(4):
        python_calls.clear()
        arguments = operands(device=device)
        results.append((fast(*arguments), function(*arguments)))
    assert all(torch.equal(found, expected) for found, expected in results)
    assert is_replayed is None or (is_replayed in (True, device)) == (not python_calls)


@pytest.mark.parametrize("scheme", ["nvfp4", "hif4", "int4:8:uint6:32:f16", "int4:32:had16"])
def test_every_level_of_a_weight_is_followed(scheme, device):
    function = CASES["a gate"][0]
    fast = traced(function, operands(scheme, device))
    for _ in range(4):
        arguments = operands(scheme, device)
        assert torch.equal(fast(*arguments), function(*arguments))


def test_tensors_of_another_kind_are_not_replayed():
    def function(x, v, w, r):
        return fb.linear(x, w, residual=r)

    x, v, w, r = operands()
    fast = traced(function, (x, v, w, r))
    misaligned = torch.frombuffer(bytearray(513), dtype=torch.float32, offset=1).view(4, 32)
    for other in (r, r, r, x, r.t().contiguous().t(), r._neg_view(), r.half(), misaligned.copy_(r)):
        assert torch.equal(fast(x, v, w, other), function(x, v, w, other))
    fast(x, v, w, r.requires_grad_()).sum().backward()
    assert torch.equal(r.grad, torch.ones(4, 32))
    x.untyped_storage().resize_(0)
    with pytest.raises((ValueError, RuntimeError), match=r"freed|storage"):
        fast(x, v, w, r.detach())


@pytest.mark.parametrize("rows", [1, 40, 3000])
def test_a_replay_follows_its_stream_and_the_alignment_of_its_tensors(rows, cuda):
    def arguments(skipped=0):
        x, r = (torch.randn(rows * 512 + 8, device=cuda).bfloat16()[skipped:] for _ in "xr")
        v, w = (
            fb.quantize(torch.randn(512, 512, device=cuda).bfloat16(), "int4:128") for _ in "vw"
        )
        return x[: rows * 512].view(rows, 512), v, w, r[: rows * 512].view(rows, 512)

    function = CASES["a gate"][0]
    fast = traced(function, arguments())
    for skipped in (0, 0, 0, 1, 1, 1, 8):
        own = arguments(skipped)
        assert torch.equal(fast(*own), function(*own))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = fast(*own)
    own[0].neg_(), graph.replay()
    assert torch.equal(found, function(*own))


def test_a_recording_keeps_no_tensor():
    arguments = operands()
    fast = traced(CASES["a gate"][0], operands())
    results = [fast(*arguments) for _ in range(3)]
    kept = [weakref.ref(x.untyped_storage()) for x in (arguments[0], arguments[1]._codes, *results)]
    del arguments, results
    gc.collect()
    assert [each() for each in kept] == [None] * 5
