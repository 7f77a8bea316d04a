"""The training suite's models run, and pass its checks, at tiny shapes."""

import pytest
import torch

from fewbits._bench.models import training as bench
from fewbits._bench.models.llama import Shape
from training.test_recipes import RECIPES

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_llama_blocks():
    with torch.no_grad():
        rows = list(bench.rows("cpu", Shape(32, 128, 128, 1, 2, 1), 2, 8, backends=[None]))
    works = [f"16 tokens, {name}, eager" for name in bench.RECIPES]
    works += ["14 tokens, fp8 rows, eager", "8 tokens, fp8 rows, eager"]
    assert [row.work for row in rows] == [x + end for x in works for end in ("", ", statistics")]
    assert all(recipe in bench.RECIPES.values() for recipe in RECIPES.values())


def test_experts():
    sizes = {"hidden_size": 64, "moe_intermediate_size": 32, "num_experts": 8, "head_dim": 16}
    with torch.no_grad():
        rows = list(bench.expert_rows("cpu", bench.TWO_BLOCKS_OF_EXPERTS | sizes, 2, 8, [None]))
    works = [f"experts, 16 tokens, {name}, eager" for name in bench.RECIPES]
    assert [row.work for row in rows[::2]] == works


def test_resnet():
    config = {"depths": [1, 1], "hidden_sizes": [32, 64], "embedding_size": 16}
    with torch.no_grad():
        (row,) = bench.resnet_rows("cpu", config, 4, 32)
    assert row.peer == "bfloat16" and row.ratio > 0
