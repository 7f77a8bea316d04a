"""What each of two gloo processes does. test_distributed.py judges what they save."""

import copy
import datetime
import os
import sys

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DeviceMesh, Replicate, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

import fewbits as fb
from training import sharding

FP8 = {"weights": "e4m3:row", "activations": "e4m3:row", "gradients": "e5m2:row"}
SCHEMES = ("hif8", "mxfp4", "nvfp4", "int8", "uint4:zp", "e4m3:tensor:e8m0", "int4:row:mse")
SCHEMES += ("int8:axis1",)
GATHERED_SCHEMES = ("e4m3:4x16", "int4:tensor:mse")
HOOKS = (
    ("e4m3:32", None),
    ("uint4:16:zp", None),
    ("nvfp4", "stochastic"),
    ("e5m2", None),
    ("fixed8.4", None),
    ("e3m2none", None),
)
OVERFLOWS = {"e5m2": float("inf"), "fixed8.4": float("inf"), "e3m2none": 100.0}


def network():
    torch.manual_seed(0)
    layers = fb.nn.Linear(32, 17, **FP8), torch.nn.Tanh(), fb.nn.Linear(17, 6, **FP8)
    return torch.nn.Sequential(*layers)


def batch(rank, step=0):
    return torch.randn(8, 32, generator=torch.Generator().manual_seed(10 * step + rank))


def optimizer_for(model):
    return fb.optim.Quantized(
        torch.optim.SGD(model.parameters(), 0.125, momentum=0.5),
        weights="int8",
        state="e4m3:16",
        weight_rounding="stochastic",
        state_rounding="stochastic",
    )


def train(model, optimizer, rank, steps):
    for step in steps:
        optimizer.zero_grad()
        model(batch(rank, step)).square().mean().backward()
        optimizer.step()


def tensors():
    """Even, uneven and empty shards, and one with an infinity."""
    x = torch.randn(6, 40, generator=torch.Generator().manual_seed(0)) * torch.arange(1, 7)[:, None]
    spoiled = x.clone()
    spoiled[5, 0] = float("inf")
    return [x, x[:5].bfloat16(), x[:1], spoiled]


def shards(rank):
    results = {}
    line, grid = DeviceMesh("cpu", [0, 1]), DeviceMesh("cpu", [[0, 1]])
    layouts = [(line, [Shard(0)]), (grid, [Replicate(), Shard(0)]), (line, [Shard(1)])]
    cases = [(index, 0) for index in range(4)] + [(0, 1), (0, 2)]
    for index, layout in cases:
        x = distribute_tensor(tensors()[index], *layouts[layout], src_data_rank=None)
        for scheme in SCHEMES + GATHERED_SCHEMES:
            options = {"rounding": "stochastic", "seed": 5}
            fake, q = fb.fake_quantize(x, scheme, **options), fb.quantize(x, scheme, **options)
            values = fake.full_tensor(), q.dequantize().full_tensor()
            stays = q.placements == x.placements
            results[index, layout, scheme] = (*values, stays, q.to_local())
    torch.manual_seed(rank)
    same = distribute_tensor(tensors()[0], line, [Replicate()], src_data_rank=None)
    results["unseeded"] = fb.fake_quantize(same, "e2m1", rounding="stochastic").to_local()
    return results


def replicated(rank):
    model = DistributedDataParallel(network())
    torch.manual_seed(rank)
    train(model, optimizer_for(model), rank, range(3))
    return list(model.parameters())


def fully_sharded(rank):
    def start():
        model = network()
        for part in (model[0], model[2], model):
            fully_shard(part, mesh=DeviceMesh("cpu", [0, 1]))
        return model, optimizer_for(model)

    first, second = start(), start()
    train(*first, rank, range(2))
    for old, new in zip(first, second, strict=True):
        new.load_state_dict(copy.deepcopy(old.state_dict()))
    for pair in (first, second):
        train(*pair, rank, [2])
    weights = [[p.full_tensor() for p in model.parameters()] for model, _ in (first, second)]
    return *weights, first[1].state[first[0][0].weight]["momentum_buffer"].to_local()


def stepped(place):
    """Fused steps on even, uneven, empty and cut shards. `place` takes a tensor and its axis."""
    generator, results = torch.Generator().manual_seed(0), []
    axes = {(6, 48): 0, (5, 21): 0, (1, 32): 0, (64,): 0, (40,): 0, (4, 32): 1, (3, 16): None}

    def drawn(dtype):
        return [place(torch.randn(x, generator=generator).to(dtype), axes[x]) for x in axes]

    for dtype, weights in ((torch.bfloat16, None), (torch.float32, "e5m4:16")):
        parameters = drawn(dtype)
        adam = torch.optim.AdamW(parameters, 0.1)
        optimizer = fb.optim.Quantized(adam, weights=weights, state={"exp_avg_sq": "e4m3:32"})
        for step in range(4):
            for p, gradient in zip(parameters, drawn(dtype), strict=True):
                p.grad = gradient
            optimizer.step()
            if step == 1:
                optimizer.load_state_dict(optimizer.state_dict())
        results += [*parameters, *(adam.state[p]["exp_avg_sq"].dequantize() for p in parameters)]
    # This takes the general path, and its state is replicated.
    bias = place(torch.ones(1), 0)
    optimizer = fb.optim.Quantized(torch.optim.AdamW([bias], 0.1), state="nvfp4")
    for _ in range(2):
        bias.grad = place(torch.full((1,), 0.3), 0)
        optimizer.step()
    return [*results, bias]


def fused(rank):
    def place(x, axis):
        placements = [Replicate() if axis is None else Shard(axis)]
        return distribute_tensor(x, DeviceMesh("cpu", [0, 1]), placements, src_data_rank=None)

    return [x.full_tensor() for x in stepped(place)]


def narrow(rank):
    """Adam on bfloat16 parameters, whose steps go through float32 copies."""
    results = []
    for is_sharded in (False, True):
        model = network().bfloat16()
        if is_sharded:
            fully_shard(model, mesh=DeviceMesh("cpu", [0, 1]))
        else:
            model = DistributedDataParallel(model)
        adam = torch.optim.Adam(model.parameters(), 0.01)
        optimizer = fb.optim.Quantized(adam, state={"exp_avg_sq": "int8:16"})
        for step in range(3):
            optimizer.zero_grad()
            model(batch(rank, step).bfloat16()).square().mean().backward()
            optimizer.step()
            optimizer.load_state_dict(optimizer.state_dict())
        results.append([p.full_tensor() if is_sharded else p for p in model.parameters()])
    return results


def hooked(rank):
    results, send = {}, dist.all_to_all_single
    for scheme, rounding in HOOKS:
        model, sent = DistributedDataParallel(torch.nn.Linear(1001, 1, bias=False)), []
        model.register_comm_hook(None, fb.distributed.packed_hook(scheme, rounding=rounding))
        dist.all_to_all_single = lambda to, x, sent=sent, **k: (
            sent.append(x.nbytes),
            send(to, x, **k),
        )
        model(gradient_of(rank, scheme)).sum().backward()
        results[scheme] = model.module.weight.grad[0], sum(sent)
    dist.all_to_all_single = send
    # Many buckets at once, from the second step on.
    model = DistributedDataParallel(network(), bucket_cap_mb=1e-4)
    model.register_comm_hook(None, fb.distributed.packed_hook("f32"))
    train(model, optimizer_for(model), rank, range(3))
    return results, list(model.parameters())


def gathered(rank):
    mesh = DeviceMesh("cpu", [0, 1])
    steps = [sharding.gathered_steps(mesh, *case) for case in sharding.GATHERS]
    return steps, sharding.reasons_for_floats(mesh)


def parallel(rank):
    mesh = DeviceMesh("cpu", [0, 1])
    steps = [sharding.parallel_step(mesh, "cpu", *case) for case in sharding.PARALLELS]
    compiled = sharding.parallel_step(mesh, "cpu", *sharding.PARALLELS[1], "aot_eager")
    return steps, compiled, sharding.cut_blocks(mesh)


def gradient_of(rank, scheme):
    x = torch.randn(1001, generator=torch.Generator().manual_seed(rank))
    if scheme in OVERFLOWS and rank == 1:
        x[3] = OVERFLOWS[scheme]
    return x


def main(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    store, patience = dist.FileStore(f"{folder}/store", 2), datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=patience)
    jobs = shards, replicated, fully_sharded, fused, narrow, hooked, gathered, parallel
    results = {job.__name__: job(rank) for job in jobs}
    torch.save(results, f"{folder}/{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
