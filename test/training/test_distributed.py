"""Two gloo processes, started once, against the same work in this one."""

import copy
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DeviceMesh
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

import fewbits as fb
import reference
from reference import assert_same
from tiny_models import TOKENS, tiny
from training import sharding, two_ranks


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    commands = [[sys.executable, two_ranks.__file__, str(rank), folder] for rank in (0, 1)]
    path = os.pathsep.join([str(Path(__file__).parents[1]), *filter(None, sys.path)])
    environment = os.environ | {"PYTHONPATH": path}
    processes = [subprocess.Popen(command, env=environment) for command in commands]
    try:
        assert [process.wait(240) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    return [torch.load(folder / f"{rank}.pt", weights_only=True) for rank in (0, 1)]


def trained_alone():
    model = two_ranks.network()
    optimizer = two_ranks.optimizer_for(model)
    for step in range(3):
        optimizer.zero_grad()
        for rank in (0, 1):
            (model(two_ranks.batch(rank, step)).square().mean() / 2).backward()
        optimizer.step()
    return list(model.parameters())


def check_shards(ranks):
    for rank, results in enumerate(ranks):
        cases = {key: value for key, value in results["shards"].items() if key != "unseeded"}
        assert len(cases) == 60
        for (index, layout, scheme), (fake, values, stays, local) in cases.items():
            whole = fb.quantize(two_ranks.tensors()[index], scheme, rounding="stochastic", seed=5)
            assert_same(fake, whole.dequantize())
            assert_same(values, whole.dequantize())
            assert stays == (layout < 2 and scheme in two_ranks.SCHEMES)
            rows = -(-len(whole) // 2)
            codes = whole.codes()[rank * rows : (rank + 1) * rows] if stays else whole.codes()
            assert torch.equal(local.codes(), codes), (index, layout, scheme)
    assert_same(*(results["shards"]["unseeded"] for results in ranks))


def check_training(ranks):
    expected = trained_alone()
    for rank, results in enumerate(ranks):
        sharded, resumed, momentum = results["fully_sharded"]
        for weights in (results["replicated"], sharded, resumed, results["hooked"][1]):
            for pair in zip(weights, expected, strict=True):
                assert_same(*pair)
        assert (type(momentum), momentum.shape) == (fb.QuantizedTensor, (9 - rank, 32))


def check_fused_steps(ranks):
    whole = two_ranks.stepped(lambda x, axis: x)
    for results in ranks:
        for pair in zip(results["fused"], whole, strict=True):
            assert_same(*pair)


def check_narrow_training(ranks):
    first, *others = (weights for results in ranks for weights in results["narrow"])
    assert not torch.equal(first[0], two_ranks.network()[0].weight.bfloat16())
    for weights in others:
        for pair in zip(weights, first, strict=True):
            assert_same(*pair)


def check_hook(ranks):
    def rounded(x, scheme):
        shares = torch.nn.functional.pad(x, (0, 1)).view(2, 501).numpy()
        return torch.from_numpy(reference.quantize(shares, scheme)[0]).flatten()[:-1]

    for scheme, rounding in two_ranks.HOOKS:
        (first, sent), (second, _) = (results["hooked"][0][scheme] for results in ranks)
        assert_same(first, second)
        own = [two_ranks.gradient_of(rank, scheme) for rank in (0, 1)]
        assert 0 <= sent - fb.quantize(own[0], scheme).nbytes < 100
        if scheme == "e5m2":
            assert first.isinf().nonzero().tolist() == [[3]]
        elif scheme in two_ranks.OVERFLOWS:
            assert first[3].isnan() and first[501:].isfinite().all()
        elif rounding is None:
            assert_same(first, rounded(sum(rounded(x, scheme) for x in own) / 2, scheme))
        else:
            errors = first - sum(own) / 2
            assert abs(errors.mean()) < 0.015 and 0.05 < errors.std() < 0.2


def assert_all_near(found, expected):
    """Only the order of the sums may differ."""
    for x, y in zip(found, expected, strict=True):
        torch.testing.assert_close(x, y, rtol=0, atol=1e-5 * float(y.abs().max()))


def check_packed_gathers(ranks):
    for rank, results in enumerate(ranks):
        steps, left = results["gathered"]
        for (found, weight), case in zip(steps, sharding.GATHERS, strict=True):
            assert weight.startswith(f"GatheredWeight('{case[1]}")
            for pair in zip(
                found, sharding.gathered_steps_alone("cpu", rank, 2, *case), strict=True
            ):
                assert_same(*pair)
        assert left == {
            "cut": "shards of 16 rows would cut its blocks",
            "searched": "a scale that spans its shards needs more than their ranges",
            "random": "each call rounds its weight with new random bits",
            "function": "it has no scheme for its weight",
            "masked": "its own forward may need the floats",
            "tied": "tied to another layer's weight",
            "table": "tied to another layer's weight",
            "skipped": "skipped",
        }


def check_tensor_parallelism(ranks):
    expected = [sharding.parallel_step(None, "cpu", *case) for case in sharding.PARALLELS]
    for results in ranks:
        steps, compiled, (error, left) = results["parallel"]
        for pair in zip([*steps, compiled], [*expected, expected[1]], strict=True):
            assert_all_near(*pair)
        assert "sharding would unpack" in error
        assert left == {"weight": "its shards would cut its blocks"}


def test_dtensors_ddp_fsdp_tensor_parallelism_and_the_hook(ranks):
    """One test, so that workers of xdist do not each start the processes."""
    check_shards(ranks)
    check_training(ranks)
    check_fused_steps(ranks)
    check_narrow_training(ranks)
    check_hook(ranks)
    check_packed_gathers(ranks)
    check_tensor_parallelism(ranks)


@pytest.fixture
def one_rank(device):
    """The mesh of a group of one, with NCCL on a GPU."""
    backend = "nccl" if device == "cuda" else "gloo"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    try:
        yield DeviceMesh(device, [0])
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize("backend", [None, pytest.param("fewbits", marks=pytest.mark.slow)])
def test_one_rank_gathers_packed_and_runs_in_parallel(one_rank, device, backend):
    torch._dynamo.reset()
    for case in sharding.GATHERS[2:3] if backend else sharding.GATHERS:
        found, weight = sharding.gathered_steps(one_rank, *case, backend)
        assert weight.startswith(f"GatheredWeight('{case[1]}")
        assert_all_near(found, sharding.gathered_steps_alone(device, 0, 1, *case))
    for case in sharding.PARALLELS[1:3] if backend else sharding.PARALLELS:
        found = sharding.parallel_step(one_rank, device, *case, backend and "aot_eager")
        assert_all_near(found, sharding.parallel_step(None, device, *case))


def test_the_weights_that_mamba_reads_are_quantized_under_fsdp(one_rank, device):
    model = tiny("mamba", state_size=4).to(device)
    fb.nn.convert(model, "int4:row", "int8:row", gradients="int8:row")
    twin, tokens = copy.deepcopy(model), TOKENS.to(device)
    for each in (fully_shard(model, mesh=one_rank), twin):
        each(tokens, labels=tokens, use_cache=False).loss.backward()
    assert_all_near(*([sharding.whole(p.grad) for p in m.parameters()] for m in (model, twin)))


@pytest.mark.parametrize("name", ["gpt2", "gpt_oss"])
def test_transposed_weights_and_experts_are_gathered_packed(name, one_rank, device):
    model = tiny(name).to(device)
    converted = fb.nn.convert(model, "int8:row", "int8:row", gradients="int8:row").converted
    twin, tokens = copy.deepcopy(model), TOKENS.to(device)
    summary = fb.distributed.gather_packed(fully_shard(model, mesh=one_rank))
    assert set(summary.converted) | {"lm_head"} == set(converted)
    for each in (model, twin):
        each(tokens, labels=tokens).loss.backward()
    assert_all_near(*([sharding.whole(p.grad) for p in m.parameters()] for m in (model, twin)))


@pytest.mark.parametrize("scheme", ["mxfp4", "e4m3:tensor"])
def test_statistics_count_a_weight_that_is_gathered_packed(scheme, one_rank, device):
    model, found = sharding.uneven_network(device, scheme), []
    twin, x = copy.deepcopy(model), torch.ones(2, 48, device=device, requires_grad=True)
    fb.distributed.gather_packed(fully_shard(model, mesh=one_rank))
    for each in (model, twin):
        with fb.nn.statistics(each) as seen:
            each(x).sum().backward()
        found.append(seen.scalars())
    assert "1/weights/snr" in found[0] and found[0] == pytest.approx(found[1], rel=1e-5)


def test_a_gathered_weight_is_never_stale_and_never_taken_for_floats(one_rank, device):
    model, x = sharding.uneven_network(device, "int8:row"), torch.ones(2, 48, device=device)
    with pytest.raises(ValueError, match="call fully_shard first"):
        fb.distributed.gather_packed(model)
    with pytest.raises(ValueError, match=r"no weight would be gathered packed \(skipped"):
        fb.distributed.gather_packed(fully_shard(model, mesh=one_rank), skip="*")
    fb.distributed.gather_packed(model)
    with torch.no_grad():
        # The root stays gathered after a forward pass.
        before = model(x)
        with pytest.raises(RuntimeError, match="has no floats for aten"):
            model[0].weight @ x.T
        for setting in ("int4:row", None, torch.sign):
            model[0].weights = setting
            with pytest.raises(RuntimeError, match="settings changed after its weight was gather"):
                model[0](x)
        model.reshard()
        model[0].weights = None
        with pytest.warns(UserWarning, match="'0' is now gathered as floats"):
            assert not torch.equal(model(x), before)


def test_converting_again_reaches_a_root_that_an_evaluation_left_gathered(one_rank, device):
    model, x = sharding.uneven_network(device, "int8:row"), torch.ones(2, 48, device=device)
    twin = copy.deepcopy(model)
    fb.distributed.gather_packed(fully_shard(model, mesh=one_rank))
    with torch.no_grad():
        for each in (model, twin):
            each(x)
            assert len(fb.nn.convert(each, "int4:row", gradients="int8:row").converted) == 3
        assert_all_near([model(x)], [twin(x)])
    with pytest.raises(ValueError, match="load its full state dict into a new one"):
        fb.nn.convert(model, "int4:row")


def test_a_sharded_optimizers_checkpoint_loads_without_sharding(one_rank, device, tmp_path):
    def trainer(is_sharded, **options):
        model = nn.Sequential(nn.Linear(32, 8, bias=False, device=device))
        model = fully_shard(model, mesh=one_rank) if is_sharded else model
        return model, fb.optim.Quantized(torch.optim.AdamW(model.parameters()), **options)

    def step(model, optimizer):
        model.zero_grad()
        model(torch.arange(32.0, device=device)).sum().backward()
        optimizer.step()
        return sharding.whole(optimizer.state[model[0].weight]["exp_avg_sq"].dequantize())

    saved, loaded = trainer(True, state="e4m3:16"), trainer(False)
    step(*saved)
    dcp.save(get_optimizer_state_dict(*saved), checkpoint_id=tmp_path)
    dcp.load(state := get_optimizer_state_dict(*loaded), checkpoint_id=tmp_path)
    set_optimizer_state_dict(*loaded, state)
    loaded[1].param_groups[0]["state"] = "e4m3:16"
    assert torch.equal(step(*loaded), step(*saved))


def test_what_tensor_parallelism_cannot_do_is_refused(one_rank, device):
    layer, x = nn.Linear(32, 8, device=device), torch.ones(2, 32, device=device)
    fb.nn.convert(layer, "int8:row", "int8")
    parallelize_module(layer, one_rank, ColwiseParallel())
    with pytest.raises(ValueError, match="calibrate the model before you shard it"):
        fb.nn.calibrate(layer, x)
    with pytest.raises(TypeError, match="must all be DTensors if one is"):
        layer.forward(x)


def test_the_tensor_parallelism_of_transformers_calls_a_layer_that_is_converted_later(one_rank):
    styles = pytest.importorskip("transformers.distributed.tensor_parallel")
    layer = nn.Linear(32, 8, bias=False, device=one_rank.device_type)
    twin, x = copy.deepcopy(layer), torch.randn(4, 32, device=one_rank.device_type)
    styles.ColwiseParallel().shard_param(layer, "weight", one_rank)
    styles.ColwiseParallel().install_forward(layer, one_rank)
    for each in (layer, twin):
        fb.nn.convert(each, "int4:row", gradients="int8:row")
    assert_same(layer(x).detach(), twin(x).detach())


def test_the_hook_refuses_what_a_flat_run_cannot_take():
    with pytest.raises(ValueError, match="need two axes"):
        fb.distributed.packed_hook("e4m3:128x128")
    with pytest.raises(ValueError, match="packed_hook: rounding is 'dither'"):
        fb.distributed.packed_hook("e4m3", rounding="dither")
