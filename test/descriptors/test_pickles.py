"""Pickles of descriptors keep their values, and no native class aborts under any protocol."""

import array
import copy
import itertools
import mmap
import pickle
import types
from pathlib import Path

import numpy as np
import pytest
import torch

import descriptor_samples as samples
import fewbits as fb
from fewbits import _native
from fewbits._layout.values import TORCH_DTYPES
from fewbits.test import equals, fill, fill_random, to_tensor

PROTOCOLS = range(pickle.HIGHEST_PROTOCOL + 1)


def view_of(buffer, element=fb.float32, extent=(4, 6)):
    return fb.get_tensor_ref(buffer, element, fb.RowMajor.packed(extent)).view(extent)


def copies_of(value):
    return [copy.deepcopy(value), *(pickle.loads(pickle.dumps(value, each)) for each in PROTOCOLS)]


def bound_classes(module):
    for member in vars(module).values():
        if isinstance(member, types.ModuleType):
            yield from bound_classes(member)
        elif isinstance(member, type(fb.CompileCache)):
            yield member


def test_version_1_pickles_open():
    path = Path(__file__).parents[1] / "data" / "version1_descriptors.pickle"
    values, views = pickle.loads(path.read_bytes())
    assert values == samples.values()
    for stored, made in zip(views, samples.views(), strict=True):
        assert type(stored) is type(made) and equals(stored, made)


def test_values_survive_every_protocol():
    for twin in copies_of(samples.values()):
        assert twin == samples.values()


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_bound_class_without_a_pickle_raises(protocol):
    """Protocols 0 and 1 used to abort the process."""
    classes = [cls for cls in bound_classes(_native) if cls.__reduce__ is object.__reduce__]
    assert fb.CompileCache in classes and _native.HostView in classes
    for cls in classes:
        with pytest.raises(TypeError, match="cannot pickle"):
            pickle.dumps(cls.__new__(cls), protocol)


@pytest.mark.parametrize("order", itertools.permutations(range(3)), ids=str)
def test_a_view_of_a_permuted_buffer_keeps_its_values(order):
    values = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
    for buffer in (values.transpose(order), torch.from_numpy(values).permute(order)):
        for twin in copies_of(view_of(buffer)):
            assert to_tensor(twin).flatten().tolist() == list(range(24))


@pytest.mark.parametrize(
    "make",
    [
        lambda: array.array("B", range(24)),
        lambda: memoryview(bytes(range(24))),
        lambda: mmap.mmap(-1, 24),
        lambda: torch.arange(30, dtype=torch.uint8)[6:],
    ],
)
def test_a_view_of_any_buffer_can_be_pickled(make):
    view = view_of(make(), fb.dtype.u8)
    assert all(equals(twin, view) for twin in copies_of(view))


@pytest.mark.parametrize("element", TORCH_DTYPES.values(), ids=str)
@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_a_view_of_any_torch_dtype_can_be_pickled(element):
    view = view_of(torch.zeros(24, dtype=element), element)
    fill_random(view)
    assert all(equals(twin, view) for twin in copies_of(view))


def test_a_pickle_holds_the_memory_that_the_view_reads():
    buffer = torch.arange(24.0)
    view = view_of(buffer)
    buffer.data = torch.zeros(24)
    for twin in copies_of(view) + copies_of(view_of(torch.arange(24.0, requires_grad=True) * 1)):
        assert to_tensor(twin).flatten().tolist() == list(range(24))


@pytest.mark.parametrize("zeros", [torch.zeros(24), np.zeros(24, np.float32)])
def test_what_shares_memory_in_a_pickle_still_does(zeros):
    for buffer, view in copies_of((zeros, view_of(zeros))):
        fill(view, 3)
        assert buffer.sum() == 72


@pytest.mark.parametrize("left", [0, 48])
def test_a_view_of_freed_memory_is_not_pickled(left):
    buffer = torch.ones(24)
    view = view_of(buffer)
    buffer.untyped_storage().resize_(left)
    for duplicate in (pickle.dumps, copy.deepcopy):
        with pytest.raises(ValueError, match=f"holds {left} bytes, but 96 are needed"):
            duplicate(view)
