"""Records passes, splitting each into as many dispatches as the device's limits ask for."""

import functools
import struct
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import torch

from .._quant import Recipe, ceil_div
from ._devices import Device, Pipeline
from ._memory import Memory, whole_vectors
from ._shaders import (
    BUFFERS,
    PARAMETER_BYTES,
    PARAMETERS,
    THREADS,
    Variant,
    source_of,
    table_words,
)

if TYPE_CHECKING:
    import wgpu
# No adapter requires a binding's offset to be aligned to more than this.
ALIGNMENT = 256
_UNIFORM_USAGE = 0x40 | 0x08  # UNIFORM and COPY_DST

# This is how wgpu binds a buffer, or a part of one with an offset and a size.
Resource: TypeAlias = Mapping[str, "wgpu.GPUBuffer | int"]


class Window(NamedTuple):
    """The bytes of a memory that a dispatch touches."""

    memory: Memory
    start: int
    stop: int

    @classmethod
    def over(cls, memory: Memory, first: int, end: int, bits: int) -> "Window":
        """Returns the window on the fields from `first` to `end`, each `bits` wide."""
        return cls(memory, first * bits // 8, ceil_div(end * bits, 8))

    def aligned(self) -> "Window":
        return Window(self.memory, self.start - self.start % ALIGNMENT, whole_vectors(self.stop))


Windows = Callable[[int, int], Mapping[str, Window]]
Parameters = Mapping[str, int | tuple[int, ...]]


class Commands:
    def __init__(self, device: Device) -> None:
        self.device = device
        self._encoder = device.handle.create_command_encoder()
        self._open_pass: wgpu.GPUComputePassEncoder | None = None

    def submit(self) -> None:
        self._end_pass()
        self.device.handle.queue.submit([self._encoder.finish()])

    def run(
        self,
        entry_point: str,
        variant: Variant,
        items: range,
        windows: Windows,
        parameters: Parameters,
        groups: Callable[[int], int] = lambda steps: ceil_div(steps, THREADS),
    ) -> None:
        """Runs a pass over `items`, which may be cut at any step.

        `windows(first, end)` says what the items from first to end touch, and `groups` how many
        workgroups a count of steps takes.
        """
        pipeline = self.device.pipeline(source_of(variant, entry_point), entry_point)
        bound = {
            name: window.aligned()
            for name, window in windows(items.start, items.stop).items()
            if name in pipeline.bindings or f"{name}_out" in pipeline.bindings
        }
        if "table" in pipeline.bindings:
            bound["table"] = _table(self.device, variant.recipe)
        count = groups(len(items))
        if count <= self.device.groups_per_axis**2 and self._can_bind(bound):
            fields = {**parameters, "first": items.start, "count": items.stop - items.start}
            self._run_once(pipeline, bound, fields, count)
        elif len(items) > 1:
            for half in (items[: len(items) // 2], items[len(items) // 2 :]):
                self.run(entry_point, variant, half, windows, parameters, groups)
        else:
            raise RuntimeError(f"one step of {entry_point} is too large for {self.device.adapter}")

    def dispatch(self, pipeline: Pipeline, resources: Mapping[int, Resource], groups: int) -> None:
        entries = [{"binding": n, "resource": resource} for n, resource in resources.items()]
        group = self.device.handle.create_bind_group(layout=pipeline.layout, entries=entries)
        height = ceil_div(groups, self.device.groups_per_axis)
        self._open_pass = self._open_pass or self._encoder.begin_compute_pass()
        self._open_pass.set_pipeline(pipeline.handle)
        self._open_pass.set_bind_group(0, group)
        self._open_pass.dispatch_workgroups(ceil_div(groups, height), height)

    def _can_bind(self, windows: Mapping[str, Window]) -> bool:
        return all(stop - start <= self.device.binding_bytes for _, start, stop in windows.values())

    def _run_once(
        self, pipeline: Pipeline, windows: Mapping[str, Window], fields: Parameters, groups: int
    ) -> None:
        staged = {name: self._stage(window) for name, window in windows.items()}
        resources = {BUFFERS.index(name) + 1: _resource(window) for name, window in staged.items()}
        if "params" in pipeline.bindings:
            origins = ((f"{name}_origin", window.start // 4) for name, window in windows.items())
            resources[0] = {"buffer": _uniforms(self.device, (*fields.items(), *origins))}
        self.dispatch(pipeline, resources, groups)
        for name, window in windows.items():
            if staged[name] is not window and f"{name}_out" in pipeline.bindings:
                for page, offset, done, size in window.memory.parts(window.start, window.stop):
                    self._copy(staged[name].memory.pages[0], done, page, offset, size)

    def _stage(self, window: Window) -> Window:
        """Returns the window if it lies in one page, and otherwise a copy that does."""
        memory, start, stop = window
        if start // memory.page_bytes == (stop - 1) // memory.page_bytes:
            return window
        copy = Memory(self.device, stop - start)
        for page, offset, done, size in memory.parts(start, stop):
            self._copy(page, offset, copy.pages[0], done, size)
        return Window(copy, 0, copy.nbytes)

    def _copy(
        self, source: "wgpu.GPUBuffer", start: int, target: "wgpu.GPUBuffer", offset: int, size: int
    ) -> None:
        self._end_pass()
        self._encoder.copy_buffer_to_buffer(source, start, target, offset, size)

    def _end_pass(self) -> None:
        if self._open_pass is not None:
            self._open_pass.end()
            self._open_pass = None


def _resource(window: Window) -> Resource:
    page, offset = divmod(window.start, window.memory.page_bytes)
    size = window.stop - window.start
    return {"buffer": window.memory.pages[page], "offset": offset, "size": size}


@functools.lru_cache(maxsize=256)
def _table(device: Device, recipe: Recipe) -> Window:
    words = torch.tensor(table_words(recipe), dtype=torch.uint32, device="cpu")
    return Window(Memory.holding(device, words), 0, words.nbytes)


# They are never written again, so calls on tensors of one shape share them.
@functools.lru_cache(maxsize=256)
def _uniforms(
    device: Device, fields: tuple[tuple[str, int | tuple[int, ...]], ...]
) -> "wgpu.GPUBuffer":
    """Returns the uniform buffer. Missing fields are zero, and numbers are taken modulo 2^32."""
    given = dict(fields)
    words: list[int] = []
    for name, count in PARAMETERS.items():
        value = given.get(name, (0,) * count)
        words += value if isinstance(value, tuple) else [value & 0xFFFFFFFF]
    buffer = device.handle.create_buffer(size=PARAMETER_BYTES, usage=_UNIFORM_USAGE)
    device.handle.queue.write_buffer(buffer, 0, struct.pack(f"<{len(words)}I", *words))
    return buffer
