"""Only real memory gets into a ref, and autograd learns of every write through one."""

import gc
import warnings

import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode

import fewbits as fb
from fewbits.test import assert_within, fill, fill_random, to_tensor
from without_memory import each_maker, refused


def matrix(buffer, extent=(1, 24)):
    return fb.get_tensor_ref(buffer, buffer.dtype, fb.RowMajor.packed(extent)).view(extent)


def image(buffer, kind=fb.layout.TensorNHWC, extent=(1, 1, 1, 1)):
    return fb.get_tensor_ref(buffer, buffer.dtype, kind.packed(extent)).view(extent)


@each_maker
def test_a_tensor_without_memory_is_refused(make):
    for use in (
        matrix,
        lambda x: fill(matrix(torch.zeros(24)), x),
        lambda x: assert_within(x, torch.zeros(24)),
        lambda x: assert_within(torch.zeros(24), torch.zeros(24), x),
    ):
        with refused():
            use(make())


def test_a_ref_is_refused_inside_a_transform_or_a_fake_mode():
    real = torch.zeros(2, 24)
    for transform in (torch.vmap, torch.func.grad, torch.func.functionalize):
        with refused():
            transform(matrix)(real)
    with FakeTensorMode(allow_non_fake_inputs=True), refused():
        matrix(real)


def test_making_a_ref_leaves_the_warning_filters_alone(monkeypatch):
    """Changing them, even for a moment, races with other threads."""
    monkeypatch.setattr(warnings, "catch_warnings", None)
    monkeypatch.setattr(warnings, "filters", [("error", None, Warning, None, 0)])
    values = np.arange(24, dtype=np.float32)
    values.flags.writeable = False
    view = fb.TensorRefF32RowMajor(values, fb.RowMajor(24)).view((1, 24))
    monkeypatch.undo()
    del values
    gc.collect()
    assert to_tensor(view).tolist() == [list(range(24))]


def _gemm(reference):
    one = matrix(torch.ones(1), (1, 1))
    return lambda d: reference((1, 1, 1), 1, one, one, 0, None, matrix(d, (1, 1)))


def _conv2d(d):
    problem, one = fb.conv.Conv2dProblemSize((1, 1, 1, 1), (1, 1, 1, 1)), image(torch.ones(1))
    fb.test.conv.host.conv2d(fb.conv.Operator.fprop, problem, one, one, None, image(d))


WRITES = {
    "fill": lambda d: fill(matrix(d), 2),
    "fill_random": lambda d: fill_random(matrix(d)),
    "gemm": _gemm(fb.test.gemm.host.gemm),
    "gemm_saturate": _gemm(fb.test.gemm.host.gemm_saturate),
    "conv2d": _conv2d,
    "convert_layout": lambda d: fb.conv.host.convert_layout(image(d), image(torch.ones(1))),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_autograd_notices_a_write(write):
    saved, leaf = torch.zeros(30), torch.ones(30, requires_grad=True)
    loss = (leaf * saved).sum()
    write(saved[6:])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_a_tensor_that_requires_a_gradient_is_written_only_without_grad_mode(write):
    parameter = torch.nn.Parameter(torch.zeros(24))
    for target in (parameter, parameter * 2):
        with pytest.raises(ValueError, match="requires a gradient"):
            write(target)
        assert not target.any()
    with torch.no_grad():
        write(parameter)
    with torch.inference_mode():
        write(torch.zeros(24))
    assert parameter.any()


def test_the_gradient_is_checked_at_the_write_and_reads_are_free():
    buffer = torch.zeros(24)
    view = matrix(buffer)
    buffer.requires_grad_()
    to_tensor(view)
    with pytest.raises(ValueError, match="fill: view lies in a tensor that requires a gradient"):
        fill(view, 1)
    assert buffer._version == 0


def test_reordering_counts_as_a_write():
    b, filters = torch.zeros(32, dtype=torch.int8), torch.zeros(1024, dtype=torch.int8)
    ref = fb.get_tensor_ref(b, fb.int8, fb.ColumnMajorInterleaved32(32))
    fb.gemm.host.reorder_column(ref, ref, (1, 32, 1))
    problem = fb.conv.Conv2dProblemSize((1, 1, 1, 32), (32, 1, 1, 32))
    view = image(filters, fb.layout.TensorC32RSK32, (32, 1, 1, 32))
    fb.conv.host.reorder_convK(view, view, fb.conv.Operator.fprop, problem)
    assert (b._version, filters._version) == (1, 1)
