"""Runs models under FSDP2 and tensor parallelism, and the same work in one process."""

import copy

import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

import fewbits as fb

# Each has the scheme of the first step, that of the second, and FSDP's dtype.
GATHERS = (
    ("int8:row", "int8:row", torch.float32),
    ("e4m3:tensor", "e4m3:tensor", torch.bfloat16),
    ("e2m1:16x16:e4m3:global", "nvfp4", torch.float32),
    ("uint4:row:zp", "fixed8.6", torch.bfloat16),
    ("mxfp4", "mxfp4", torch.float32),
)
# No shard cuts these blocks, so the ranks round as one process does.
TRAINING = {"weights": "int8:32", "activations": "int8:32", "gradients": "int8:32"}
PACKED = {"weights": "nvfp4", "activations": "int8:32"}
# Each has the keywords of convert, whether it comes first, and whether sequences are sharded too.
PARALLELS = (
    (TRAINING, True, False),
    (TRAINING, False, True),
    (PACKED, True, True),
    (PACKED, False, False),
)


def whole(x):
    return (x.full_tensor() if isinstance(x, DTensor) else x).detach().clone()


def random(*shape, seed, device):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(device)


def uneven_network(device, scheme):
    """On two ranks, its shards are even, uneven and empty."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(48, 64), nn.Linear(64, 63), nn.Linear(63, 1)).to(device)
    fb.nn.convert(model, scheme, "int8:row", gradients="int8:row")
    return model


def gathered_steps(mesh, first, second, dtype, backend=None):
    """Returns each step's result and gradients, and what the second layer was last called with."""
    device, seen = mesh.device_type, []
    model = uneven_network(device, first)
    for part in (model[0], model):
        fully_shard(part, mesh=mesh, mp_policy=MixedPrecisionPolicy(dtype, torch.float32))
    assert list(fb.distributed.gather_packed(model).converted) == ["0", "1", "2"]
    if backend:
        model[1].compile(backend=backend, fullgraph=True)
    model[0].register_forward_hook(lambda *_: seen.append(repr(model[1].weight)))
    optimizer, found = torch.optim.SGD(model.parameters(), 0.125), []
    for step, scheme in enumerate((first, second)):
        model[1].weights = scheme
        y = model(random(8, 48, seed=2 * step + mesh.get_rank(), device=device))
        y.sum().backward()
        found += [y.detach(), *(whole(p.grad) for p in model.parameters())]
        optimizer.step()
        optimizer.zero_grad()
        state = model.state_dict()
        assert all(type(each.to_local()) is torch.Tensor for each in state.values())
        model.load_state_dict(copy.deepcopy(state), assign=True)
        optimizer = torch.optim.SGD(model.parameters(), 0.125)
    return found, seen[-1]


def gathered_steps_alone(device, rank, ranks, first, second, dtype):
    model, found = uneven_network(device, first), []
    for step, scheme in enumerate((first, second)):
        model[1].weights = scheme
        twins = [copy.deepcopy(model).to(dtype) for _ in range(ranks)]
        for each, twin in enumerate(twins):
            y = twin(random(8, 48, seed=2 * step + each, device=device).to(dtype))
            y.sum().backward()
            found += [y.detach()] * (each == rank)
        for p, *copies in zip(*(m.parameters() for m in (model, *twins)), strict=True):
            found.append(sum(each.grad.float() for each in copies) / ranks)
            p.data -= 0.125 * found[-1]
    return found


def parallel_step(mesh, device, keywords, converts_first, splits_sequences, backend=None):
    """Returns the whole result and every gradient. With no mesh, it runs in one process."""
    torch.manual_seed(0)
    layers = nn.LayerNorm(64), nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 32)
    model = nn.Sequential(*layers).to(device)
    x, g = random(2, 16, 64, seed=1, device=device), random(2, 16, 32, seed=2, device=device)
    if converts_first or mesh is None:
        fb.nn.convert(model, **keywords)
    if mesh is not None:
        plan = {"1": ColwiseParallel(), "3": RowwiseParallel()}
        if splits_sequences:
            plan = {
                "0": SequenceParallel(),
                "1": ColwiseParallel(input_layouts=Shard(1)),
                "3": RowwiseParallel(output_layouts=Shard(1)),
            }
            x, g = (each.chunk(mesh.size(), 1)[mesh.get_rank()].contiguous() for each in (x, g))
        parallelize_module(model, mesh, plan)
        if not converts_first:
            fb.nn.convert(model, **keywords)
        shard = model[3].weight.to_local()
        assert shard.shape == (32, 128 // mesh.size())
        assert isinstance(shard, fb.QuantizedTensor) == (keywords is PACKED)
    run = torch.compile(model, backend=backend, fullgraph=True) if backend else model
    y = run(x.requires_grad_())
    y.backward(g)
    found = [y.detach(), x.grad]
    if mesh is not None and splits_sequences:
        found = [DTensor.from_local(each, mesh, [Shard(1)]) for each in found]
    return [
        whole(each) for each in (*found, *(p.grad for p in model.parameters() if p.requires_grad))
    ]


def reasons_for_floats(mesh):
    class Masked(nn.Linear):
        def forward(self, x):
            return x @ self.weight.tril().T

    layers = {
        "packed": fb.nn.Linear(32, 64, weights="mxfp8", gradients="e5m2"),
        "cut": fb.nn.Linear(32, 32, weights="mxfp8", gradients="e5m2"),
        "searched": fb.nn.Linear(32, 32, weights="int4:tensor:mse"),
        "random": fb.nn.Linear(32, 32, weights="int8", weight_rounding="stochastic"),
        "function": fb.nn.Linear(32, 32, weights=torch.sign),
        "masked": Masked(32, 32),
        "tied": fb.nn.Linear(32, 32, weights="int8"),
        "table": nn.Embedding(32, 32),
        "skipped": fb.nn.Linear(32, 32, weights="int8"),
    }
    layers["table"].weight = layers["tied"].weight
    fb.nn.convert(layers["masked"], "int8", gradients="int8")
    model = nn.Sequential()
    for name, layer in layers.items():
        model.add_module(name, layer)
    return fb.distributed.gather_packed(fully_shard(model, mesh=mesh), skip=["skipped"]).left


def cut_blocks(mesh):
    """Returns what is said of a packed layer whose shards would cut a block, in either order."""
    first, second = nn.Linear(96, 8), nn.Linear(96, 8)
    fb.nn.convert(first, "mxfp4")
    try:
        parallelize_module(first, mesh, RowwiseParallel())
    except ValueError as error:
        parallelize_module(second, mesh, RowwiseParallel())
        return str(error), fb.nn.convert(second, "mxfp4").left
    return None
