"""Calls the matrix product of llama.cpp's ggml, from shared libraries that the user has built."""

import ctypes
from collections.abc import Callable, Iterator
from ctypes import POINTER, c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from typing import Any

import torch

# These are the numbers of `enum ggml_type`.
TYPES = {"q4_0": 2, "q4_k": 12}
_FLOAT32 = 0
_CONTEXT_BYTES = 1 << 20
_SILENCE = ctypes.CFUNCTYPE(None, c_int, c_char_p, c_void_p)(lambda *_: None)


class _Parameters(ctypes.Structure):
    _fields_ = (("bytes", c_size_t), ("memory", c_void_p), ("leaves_tensors_empty", c_bool))


# Each function has the type of its result, and then those of its arguments.
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "init": (c_void_p, _Parameters),
    "free": (None, c_void_p),
    "log_set": (None, c_void_p, c_void_p),
    "new_tensor_2d": (c_void_p, c_void_p, c_int, c_int64, c_int64),
    "mul_mat": (c_void_p, c_void_p, c_void_p, c_void_p),
    "new_graph_custom": (c_void_p, c_void_p, c_size_t, c_bool),
    "build_forward_expand": (None, c_void_p, c_void_p),
    "quantize_chunk": (c_size_t, c_int, c_void_p, c_void_p, c_int64, c_int64, c_int64, c_void_p),
    "backend_cpu_init": (c_void_p,),
    "backend_cpu_set_n_threads": (None, c_void_p, c_int),
    "backend_cpu_reg": (c_void_p,),
    "backend_cpu_buffer_type": (c_void_p,),
    "backend_reg_get_proc_address": (c_void_p, c_void_p, c_char_p),
    "backend_buft_name": (c_char_p, c_void_p),
    "backend_alloc_ctx_tensors_from_buft": (c_void_p, c_void_p, c_void_p),
    "backend_buffer_free": (None, c_void_p),
    "backend_tensor_set": (None, c_void_p, c_void_p, c_size_t, c_size_t),
    "backend_tensor_get": (None, c_void_p, c_void_p, c_size_t, c_size_t),
    "backend_graph_compute": (c_int, c_void_p, c_void_p),
}


class Ggml:
    """Raises OSError unless the system can find libggml-cpu.so."""

    def __init__(self) -> None:
        library = ctypes.CDLL("libggml-cpu.so")
        self._functions: dict[str, Any] = {}
        for name, (result, *arguments) in _SIGNATURES.items():
            function = self._functions[name] = library[f"ggml_{name}"]
            function.restype, function.argtypes = result, arguments
        self.log_set(_SILENCE, None)
        self._backend = self.backend_cpu_init()
        self.backend_cpu_set_n_threads(self._backend, torch.get_num_threads())
        self._owned: list[tuple[int, int]] = []

    def __getattr__(self, name: str) -> Any:
        return self._functions[name]

    def layouts(self) -> Iterator[tuple[str, int]]:
        """Yields the name and the buffer type of each order that it can keep weights in."""
        address = self.backend_reg_get_proc_address(
            self.backend_cpu_reg(), b"ggml_backend_dev_get_extra_bufts"
        )
        extras = ctypes.CFUNCTYPE(POINTER(c_void_p), c_void_p)(address)(None)
        kind, index = self.backend_cpu_buffer_type(), 0
        while kind:
            yield self.backend_buft_name(kind).decode(), kind
            kind, index = extras[index], index + 1

    def quantized(self, weight: torch.Tensor, scheme: str) -> torch.Tensor:
        data = torch.empty(weight.numel(), dtype=torch.uint8)
        rest = 0, *weight.shape, None
        return data[: self.quantize_chunk(TYPES[scheme], weight.data_ptr(), data.data_ptr(), *rest)]

    def product(
        self, x: torch.Tensor, data: torch.Tensor, scheme: str, n: int, layout: int
    ) -> tuple[Callable[[], object], torch.Tensor]:
        """Returns a function that multiplies x by its own copy of the weight, and its result."""
        (m, k), y = x.shape, torch.empty(len(x), n)
        weights, rest = (self.init(_Parameters(_CONTEXT_BYTES, None, True)) for _ in range(2))
        weight = self.new_tensor_2d(weights, TYPES[scheme], k, n)
        tokens = self.new_tensor_2d(rest, _FLOAT32, k, m)
        result, graph = self.mul_mat(rest, weight, tokens), self.new_graph_custom(rest, 8, False)
        self.build_forward_expand(graph, result)
        for context, kind in ((weights, layout), (rest, self.backend_cpu_buffer_type())):
            self._owned.append((context, self.backend_alloc_ctx_tensors_from_buft(context, kind)))
        self.backend_tensor_set(weight, data.data_ptr(), 0, data.nbytes)
        self.backend_tensor_set(tokens, x.data_ptr(), 0, x.nbytes)
        compute, backend = self.backend_graph_compute, self._backend
        compute(backend, graph)
        self.backend_tensor_get(result, y.data_ptr(), 0, y.nbytes)
        return lambda: compute(backend, graph), y

    def free_products(self) -> None:
        while self._owned:
            context, buffer = self._owned.pop()
            self.backend_buffer_free(buffer)
            self.free(context)
