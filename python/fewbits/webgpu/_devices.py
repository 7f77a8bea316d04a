"""Finds adapters, and keeps one device with its pipelines for each that is used."""

import dataclasses
import functools
import os
import re
import threading
from typing import TYPE_CHECKING, TypeAlias

from .._native import CompileCache
from .._runtime import integer

if TYPE_CHECKING:
    import wgpu
ADAPTER_VARIABLE = "FEWBITS_WEBGPU_ADAPTER"
# Byte offsets within a binding must fit an i32 on some back ends.
LARGEST_BINDING = 1 << 30

_KINDS = {"DiscreteGPU": "discrete", "IntegratedGPU": "integrated", "CPU": "software"}
_PREFERENCE = ("discrete", "integrated", "unknown", "software")
_BINDING = re.compile(r"@binding\((\d+)\) var<[^>]*> (\w+):")


@dataclasses.dataclass(frozen=True)
class Adapter:
    """A GPU as one graphics API shows it. `adapters` lists them.

    Args:
        index: its position in that list.
        name: the device's name.
        backend: the API, such as Vulkan or Metal.
        kind: "discrete", "integrated", "software" or "unknown".

    Example:
        >>> adapter = fb.webgpu.adapters()[0]
        >>> fb.webgpu.upload(torch.ones(4), adapter).adapter == adapter
        True
    """

    __module__ = "fewbits.webgpu"

    index: int
    name: str
    backend: str
    kind: str

    def __str__(self) -> str:
        return f"{self.name} ({self.backend})"


AdapterLike: TypeAlias = Adapter | int | str | None


@dataclasses.dataclass(frozen=True)
class Pipeline:
    handle: "wgpu.GPUComputePipeline"
    layout: "wgpu.GPUBindGroupLayout"
    bindings: dict[str, int]  # The keys are the names in the source.


class Device:
    def __init__(self, adapter: Adapter, handle: "wgpu.GPUDevice") -> None:
        self.adapter, self.handle = adapter, handle
        self.pipelines = CompileCache()
        limits = handle.limits
        # A larger tensor is kept in several buffers.
        self.page_bytes = 1 << (min(limits["max-buffer-size"], LARGEST_BINDING).bit_length() - 1)
        self.binding_bytes = min(limits["max-storage-buffer-binding-size"], self.page_bytes)
        self.groups_per_axis = limits["max-compute-workgroups-per-dimension"]
        # Unrolling the loops over a span's lanes keeps them in registers, but a software adapter
        # then takes several times as long to compile.
        self.unrolls = adapter.kind != "software"

    def pipeline(self, source: str, entry_point: str) -> Pipeline:
        """Returns the compiled `source`, which has one entry point and only the buffers it uses."""
        if self.pipelines.at(source) is None:
            module = self.handle.create_shader_module(code=source)
            handle = self.handle.create_compute_pipeline(
                layout="auto", compute={"module": module, "entry_point": entry_point}
            )
            bindings = bindings_of(source)
            self.pipelines.insert(
                source, Pipeline(handle, handle.get_bind_group_layout(0), bindings)
            )
        return self.pipelines.at(source)


def bindings_of(source: str) -> dict[str, int]:
    return {name: int(number) for number, name in _BINDING.findall(source)}


def adapters() -> list[Adapter]:
    """Returns this machine's adapters, best first. The list is empty if no driver is installed.

    Example:
        >>> fb.webgpu.adapters()[0].index
        0
    """
    return list(_found())


@functools.cache
def _found() -> dict[Adapter, "wgpu.GPUAdapter"]:
    try:
        import wgpu
    except ImportError as error:
        raise ImportError(
            "fewbits.webgpu needs wgpu, of the extra fewbits[webgpu]: pip install wgpu"
        ) from error

    def kind(handle: "wgpu.GPUAdapter") -> str:
        return _KINDS.get(handle.info["adapter_type"], "unknown")

    # OpenGL lists the same hardware again, without the guarantees of the other back ends.
    handles = [a for a in wgpu.gpu.enumerate_adapters_sync() if "GL" not in a.info["backend_type"]]
    handles.sort(key=lambda handle: _PREFERENCE.index(kind(handle)))
    return {
        Adapter(index, handle.info["device"], handle.info["backend_type"], kind(handle)): handle
        for index, handle in enumerate(handles)
    }


def find_adapter(wanted: AdapterLike, function: str) -> Adapter:
    """Finds an adapter by its index, or by a part of its name or back end. None is the default."""
    choices, name = adapters(), f"{function}: adapter"
    if not choices:
        raise RuntimeError(
            f"{function}: there is no WebGPU adapter. Install the GPU's Vulkan driver, or the "
            "software one (Debian and Ubuntu: apt install mesa-vulkan-drivers libvulkan1)"
        )
    if wanted is None:
        wanted, name = os.environ.get(ADAPTER_VARIABLE) or 0, f"{function}: {ADAPTER_VARIABLE}"
        wanted = int(wanted) if re.fullmatch("[0-9]", str(wanted)) else wanted
    if not isinstance(wanted, str | Adapter):
        return choices[integer(wanted, name, 0, len(choices) - 1)]
    for adapter in choices:
        if adapter == wanted or str(wanted).lower() in str(adapter).lower():
            return adapter
    raise ValueError(f"{name} is {wanted!r}, but there are only: {', '.join(map(str, choices))}")


_devices: dict[Adapter, Device] = {}
_opening = threading.Lock()


def device_of(adapter: Adapter) -> Device:
    with _opening:
        if adapter not in _devices:
            _devices[adapter] = Device(adapter, _found()[adapter].request_device_sync())
        return _devices[adapter]
