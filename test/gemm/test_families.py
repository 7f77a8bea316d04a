"""What the GPU's families plan and write, which needs neither a GPU nor a compiler."""

import collections
import ctypes
import random
import re
import typing
from pathlib import Path

import pytest
import torch

import fewbits as fb
from fewbits.gemm import Gemm
from fewbits.gemm._gpu import constants
from fewbits.gemm._gpu.shared_memory import Field, Struct
from gemm.products import planned

BF16 = torch.bfloat16
HEADERS = Path(fb._native.__file__).parent / "include" / "gemm" / "cuda"


def chosen(plan, size):
    """Returns the family and the configuration that a plan gives a size."""
    found = planned(plan, size)
    return found.family, found.config


@pytest.mark.parametrize("arch", [80, 90])
@pytest.mark.parametrize(
    "kinds",
    [("e4m3:128", "e4m3:128x128"), (BF16, "int4:128"), (torch.float32, torch.float32)],
    ids=str,
)
def test_sizes_change_the_source_only_through_the_configuration(kinds, arch):
    """The plan fixes nothing. So the sizes that get one configuration must share a kernel, and
    the planner must not pick a new configuration for every size."""
    plan = Gemm(*kinds, BF16, arch=arch)
    rows = [*range(1, 17), *range(37, 8192, 509)]
    sizes = [(m, n, k) for m in rows for n, k in [(4096, 4096), (4096, 4608), (4224, 5120)]]
    sources = collections.defaultdict(set)
    for size in sizes:
        family, config = chosen(plan, size)
        sources[family.name, config].add(family.launch(config).source)
    assert [key for key, texts in sources.items() if len(texts) > 1] == []
    assert 1 < len(sources) <= len(sizes) // 4


@pytest.mark.parametrize(
    ("plan", "size", "expected"),
    [
        (Gemm(BF16, BF16, BF16), (256, 256, 256), {"wgmma": "computes the product"}),
        (
            Gemm("int8", "int8", BF16, layout_b=fb.RowMajor, arch=80, split_k=2),
            (256, 256, 256),
            {
                "staging": "transposes the codes of b",
                "mma_sync": "computes the product",
                "reduce": "adds the slices of K",
            },
        ),
        (
            Gemm("nvfp4", "nvfp4", BF16),
            (16, 256, 256),
            {"staging": "writes a, exactly, as bfloat16", "wgmma": "computes the product"},
        ),
    ],
    ids=["one", "three", "widened"],
)
def test_every_launch_has_its_name_and_purpose(plan, size, expected):
    launches = planned(plan, size).launches()
    assert [(each.name, each.purpose) for each in launches] == [
        (f"fewbits_gemm_{name}", purpose) for name, purpose in expected.items()
    ]
    assert all(f" {each.name}(" in each.source for each in launches)


def test_the_direct_kernel_refuses_more_than_one_stage():
    depthwise = fb.conv.Conv2dProblemSize((2, 9, 9, 8), (8, 3, 3, 1), groups=8)

    def kernel(**keywords):
        return fb.conv.Conv(BF16, BF16, BF16, **keywords).kernel(depthwise)

    assert kernel().name == kernel(stages=1).name == "direct"
    with pytest.raises(ValueError, match=r"direct kernel cannot take stages=3.*stages=1 works"):
        kernel(stages=3)


def test_the_declared_constants_are_those_that_the_headers_read():
    declared = {
        ("" if kind is constants.CppType else "k") + "".join(map(str.capitalize, name.split("_")))
        for group in typing.get_args(constants.Constants)
        for name, kind in group.__annotations__.items()
    }
    text = "".join(path.read_text() for path in HEADERS.glob("*.cuh"))
    code = re.sub(r"//.*", "", text)
    read = set(re.findall(r"\bConfig::(\w+)", code))
    assert {name for name in read if re.match("k[A-Z]", name)} <= declared <= read


def test_a_layout_has_the_size_that_c_gives_it():
    scalars = {constants.UINT8: ctypes.c_uint8, constants.FLOAT: ctypes.c_float}
    scalars[constants.DOUBLE] = ctypes.c_double
    draw = random.Random(0)

    def twins(depth):
        if depth == 0 or draw.random() < 0.4:
            return draw.choice(list(scalars.items()))
        members = [(*twins(depth - 1), draw.randint(1, 5)) for _ in range(draw.randint(1, 4))]
        is_union = draw.random() < 0.3
        fields = [Field("x", ours, (count,)) for ours, _, count in members]
        c_fields = [(f"x{i}", theirs * count) for i, (_, theirs, count) in enumerate(members)]
        base = ctypes.Union if is_union else ctypes.Structure
        return Struct("S", *fields, is_union=is_union), type("S", (base,), {"_fields_": c_fields})

    for _ in range(200):
        ours, theirs = twins(3)
        assert ours.size == ctypes.sizeof(theirs)
