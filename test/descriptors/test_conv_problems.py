"""Convolution enums, problem sizes, implicit GEMMs and swizzles."""

import collections
import copy
import itertools
import pickle

import pytest
import torch
from hypothesis import given, settings, strategies as st

import fewbits as fb
from fewbits import conv
from fewbits._runtime.compiler import compile_kernel
from fewbits.conv import Conv2dProblemSize, Mode, Operator
from fewbits.gemm import GemmCoord

FIELDS = {"N": 2, "H": 17, "W": 13, "C": 32, "K": 48, "R": 3, "S": 3, "pad_h": 1, "pad_w": 1}
FIELDS |= {"stride_h": 2, "stride_w": 2, "dilation_h": 2, "dilation_w": 2}
DGRAD_SWIZZLES = {
    fb.StridedDgradIdentitySwizzle1(): fb.IdentitySwizzle1(),
    fb.StridedDgradIdentitySwizzle4(): fb.IdentitySwizzle4(),
    fb.StridedDgradHorizontalSwizzle(): fb.HorizontalSwizzle(),
}


def example(**changes):
    return Conv2dProblemSize(**FIELDS | changes)


def test_enums():
    members = {
        Operator: "fprop dgrad wgrad",
        Mode: "cross_correlation convolution",
        conv.IteratorAlgorithm: "analytic optimized fixed_channels few_channels",
        conv.StrideSupport: "strided unity",
        conv.SplitKMode: "NoSplit Serial Parallel",
    }
    for enum, names in members.items():
        assert [(int(member), member.name) for member in enum] == list(enumerate(names.split()))
    assert getattr(conv.SplitKMode, "None") is conv.SplitKMode.NoSplit


def test_they_are_values_and_every_field_counts():
    values = [example(**{name: 2 * value}) for name, value in FIELDS.items()]
    values += [example(), example(groups=2), example(split_k_slices=2)]
    values += [example(mode=Mode.convolution), Mode.convolution, Operator.dgrad, *DGRAD_SWIZZLES]
    for value in values:
        assert [other for other in values + list(DGRAD_SWIZZLES.values()) if other == value] == [
            value
        ]
        stored = pickle.dumps(value)
        for twin in (
            pickle.loads(stored),
            copy.copy(value),
            eval(repr(value), vars(fb) | vars(conv)),
        ):
            assert type(twin) is type(value) and twin == value and hash(twin) == hash(value)
        assert b"._" not in stored


def test_the_constructors_agree():
    coords = [fb.Tensor4DCoord(*each) for each in ((2, 17, 13, 32), (48, 3, 3, 8), (1, 1, 0, 0))]
    rest = Mode.convolution, 5, 4
    problem = Conv2dProblemSize(*coords, fb.MatrixCoord(2, 1), fb.MatrixCoord(2, 3), *rest)
    assert problem == Conv2dProblemSize(2, 17, 13, 32, 48, 3, 3, 8, 7, 1, 0, 2, 1, 2, 3, *rest)
    assert (problem.pad_h, problem.pad_w, problem.stride_w, problem.dilation_w) == (1, 0, 1, 3)
    assert (problem.mode, problem.split_k_slices, problem.groups) == rest
    sizes = problem.activation_size(), problem.filter_size(), problem.output_size()
    assert sizes == (2 * 17 * 13 * 32, 48 * 3 * 3 * 8, 2 * 8 * 7 * 48)


@pytest.mark.parametrize("groups", [1, 4])
def test_implicit_gemms(groups):
    problem = example(groups=groups)
    x, f, y = (2, 17, 13, 32), (48, 3, 3, 32 // groups), (2, 8, 6, 48)
    expected = {
        Operator.fprop: ((96, 48, 288 // groups), x, f, y),
        Operator.dgrad: ((442, 32, 432 // groups), y, f, x),
        Operator.wgrad: ((48, 288 // groups, 96), y, x, f),
    }
    for operator, (size, *extents) in expected.items():
        assert conv.implicit_gemm_problem_size(operator, problem) == GemmCoord(*size)
        for letter, extent in zip("abc", extents, strict=True):
            name = f"implicit_gemm_tensor_{letter}"
            assert getattr(conv, name + "_extent")(operator, problem) == fb.Tensor4DCoord(*extent)
            assert getattr(conv, name + "_size")(operator, problem) == torch.Size(extent).numel()


@settings(max_examples=100, derandomize=True, deadline=None)
@given(*(st.integers(*ends) for ends in ((1, 12), (1, 5), (0, 3), (1, 4), (1, 4))))
def test_the_output_is_torchs_and_is_refused_where_torch_refuses_it(h, r, pad, stride, dilation):
    steps = (stride, 1), (pad, 0), (dilation, 1)
    fields = {"H": h, "R": r, "pad_h": pad, "stride_h": stride, "dilation_h": dilation}
    try:
        y = torch.conv2d(torch.ones(1, 1, h, 1), torch.ones(1, 1, r, 1), None, *steps)
    except RuntimeError:
        with pytest.raises(ValueError, match="the output is empty, as R ="):
            example(**fields)
    else:
        assert y.shape[2] == example(**fields).P


def test_setting_a_field():
    problem = example()
    problem.stride_w = 1
    assert (problem.P, problem.Q) == (8, 11)
    with pytest.raises(ValueError, match="groups is 3"):
        problem.groups = 3
    with pytest.raises(AttributeError):
        problem.P = 3
    assert problem.reset_split_k_slices(7) == example(stride_w=1, split_k_slices=7)
    assert problem == example(stride_w=1)


def test_sizes_pass_32_bits():
    problem = Conv2dProblemSize((2**20, 2**10, 2**10, 2**20), (1, 1, 1, 2**20))
    assert problem.activation_size() == 2**60
    assert conv.implicit_gemm_problem_size(Operator.dgrad, problem).m() == 2**40


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        *(({name: -1}, ValueError, f"{name} is -1") for name in FIELDS),
        ({"stride_w": 0}, ValueError, "stride_w is 0"),
        ({"groups": 0}, ValueError, "groups is 0"),
        ({"split_k_slices": 0}, ValueError, "split_k_slices is 0"),
        ({"groups": 3}, ValueError, "does not divide C = 32"),
        ({"groups": 32}, ValueError, "does not divide K = 48"),
        ({"S": 9}, ValueError, "empty, as S = 9 with dilation_w = 2 spans 17, but W = 13"),
        ({"P": 7}, ValueError, "P is given as 7, but the other fields make it 8"),
        ({"H": 2**31}, ValueError, "H is 2147483648"),
        ({"pad_w": 2**31 - 1}, ValueError, "Q would be"),
        ({"N": 2**30, "H": 2**30}, ValueError, "activation .* 64 bits"),
        ({"C": 1.0}, TypeError, "C: expected an integer"),
        ({"mode": 1}, TypeError, "mode is 1"),
        ({"depth": 1}, TypeError, "Conv2dProblemSize.*depth"),
    ],
)
def test_impossible_fields_are_refused_by_name(changes, error, message):
    with pytest.raises(error, match=message):
        example(**changes)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"padding": (1, 0, 1, 1)}, ValueError, "top must equal bottom"),
        ({"groups": 2}, ValueError, "filter's channel count, C / groups, is given as 4"),
        ({"input": (5, 5, 4)}, ValueError, "input is .* 4 integers"),
        ({"stride": 2}, TypeError, "stride is 2"),
    ],
)
def test_impossible_extents_are_refused_by_name(changes, error, message):
    with pytest.raises(error, match=message):
        Conv2dProblemSize(**{"input": (1, 5, 5, 4), "filter": (2, 3, 3, 4)} | changes)


def test_identity_swizzles_tile_the_implicit_gemm():
    problem = example(split_k_slices=9)
    tiled = [fb.IdentitySwizzle4().get_tiled_shape(op, problem, (64, 32, 8), 2) for op in Operator]
    assert tiled == [GemmCoord(2, 2, 2), GemmCoord(7, 1, 2), GemmCoord(1, 9, 2)]
    with pytest.raises(TypeError, match="HorizontalSwizzle takes no convolution"):
        fb.HorizontalSwizzle().get_tiled_shape(Operator.fprop, problem, (64, 32, 8), 1)


@pytest.mark.parametrize("swizzle", DGRAD_SWIZZLES, ids=repr)
def test_strided_dgrad_hits_each_tile_once_and_has_room_for_each_phase(swizzle):
    assert swizzle.get_tiled_shape(Operator.dgrad, example(), (64, 64, 8), 1) == GemmCoord(8, 1, 1)
    for stride_h, stride_w, tile_n in itertools.product((1, 2, 3), (1, 4), (5, 16, 32)):
        problem = example(stride_h=stride_h, stride_w=stride_w)
        tiled = swizzle.get_tiled_shape(Operator.dgrad, problem, (32, tile_n, 8), 2)
        pixels = itertools.product(range(2), range(17), range(13))
        phases = collections.Counter(((h + 1) % stride_h, (w + 1) % stride_w) for _, h, w in pixels)
        assert tiled == GemmCoord(len(phases) * -(-max(phases.values()) // 32), -(-32 // tile_n), 2)
        grid = swizzle.get_grid_shape(tiled)
        assert grid == DGRAD_SWIZZLES[swizzle].get_grid_shape(tiled)
        found = (swizzle.get_tile(tiled, block) for block in itertools.product(*map(range, grid)))
        tiles = sorted(tuple(tile) for tile in found if tile is not None)
        assert tiles == list(itertools.product(*map(range, tiled)))
        assert sorted(tuple(swizzle.get_tile_at(tiled, i)) for i in range(len(tiles))) == tiles
    with pytest.raises(ValueError, match="conv_operator is fprop"):
        swizzle.get_tiled_shape(Operator.fprop, example(), (64, 64, 8), 1)
    with pytest.raises(ValueError, match="tile_size is 0"):
        swizzle.get_tiled_shape(Operator.dgrad, example(), (0, 64, 8), 1)


def test_the_gpu_compiler_gets_the_same_sizes_and_tiles():
    claims = [
        "problem.P() == 8 && problem.Q() == 6",
        "implicit_gemm_problem_size(Operator::kDgrad, problem).m == 442",
        "phase_problem_size(problem).m == 126 && phase_count(problem) == 4",
    ]
    for swizzle in DGRAD_SWIZZLES:
        tile = swizzle.get_tile_at((3, 13, 1), 17)
        found = f"fewbits::gemm::tile_at({swizzle.tag()}::kValue, {{3, 13, 1}}, 17)"
        claims.append(f"{found}.m == {tile.m()} && {found}.n == {tile.n()}")
    source = f"""#include "conv/swizzle.h"
        using namespace fewbits::conv;
        extern "C" __global__ void sizes(Conv2dProblemSize given, int64_t* rows) {{
          constexpr Conv2dProblemSize problem{{{", ".join(map(str, FIELDS.values()))}}};
          {"".join(f"static_assert({claim});" for claim in claims)}
          *rows = implicit_gemm_problem_size(Operator::kFprop, given).m;
        }}"""
    assert compile_kernel(source, "sm_80").name == "sizes"
