"""Two gloo processes, started once, against the same work in this one."""

import subprocess
import sys

import pytest
import torch

import fewbits as fb
import reference
from reference import assert_same
from training import two_ranks


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    commands = [[sys.executable, two_ranks.__file__, str(rank), folder] for rank in (0, 1)]
    processes = [subprocess.Popen(command) for command in commands]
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


def test_dtensors_ddp_fsdp_and_the_hook(ranks):
    """One test, so that workers of xdist do not each start the processes."""
    check_shards(ranks)
    check_training(ranks)
    check_narrow_training(ranks)
    check_hook(ranks)


def test_the_hook_refuses_what_a_flat_run_cannot_take():
    with pytest.raises(ValueError, match="need two axes"):
        fb.distributed.packed_hook("e4m3:128x128")
    with pytest.raises(ValueError, match="packed_hook: rounding is 'dither'"):
        fb.distributed.packed_hook("e4m3", rounding="dither")
