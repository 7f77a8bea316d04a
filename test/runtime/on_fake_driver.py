"""Calls fewbits on the driver of fake_driver.cpp, and prints what was launched as JSON.

It is a program of its own because a process loads one driver for good. CPU tensors pass for CUDA
ones, and each scene has a forked process, in which the driver starts afresh.
"""

import ctypes
import json
import sys

import torch

from processes import in_child

driver = ctypes.CDLL(sys.argv[1])
stream = 0
GREEN, ON_ANOTHER_GPU = 16, 1000


def as_cuda_capsule(tensor, to_dlpack=torch.utils.dlpack.to_dlpack):
    capsule = to_dlpack(tensor)
    get_pointer = ctypes.pythonapi.PyCapsule_GetPointer
    get_pointer.restype = ctypes.c_void_p
    device_type = ctypes.c_int32.from_address(
        get_pointer(ctypes.py_object(capsule), b"dltensor") + 8
    )
    device_type.value = 2
    return capsule


torch.Tensor.__dlpack_c_exchange_api__ = None
torch.utils.dlpack.to_dlpack = as_cuda_capsule
torch._C._cuda_getCurrentRawStream = lambda index: stream

import fewbits as fb  # noqa: E402
from fewbits.gemm import _devices  # noqa: E402

kernels_for = _devices.kernels_for
_devices.kernels_for = lambda product, problem, _: kernels_for(
    product, problem, torch.device("cuda", 0)
)


def variable(name):
    return ctypes.c_int.in_dll(driver, name)


def launched():
    names = ("context", "blocks", "cluster", "overlapping")
    return {name: variable(f"launched_{name}").value for name in names}


def cast():
    fb.fake_quantize(torch.empty(8), "e5m2")
    return launched()


def product(m=2048, n=2048, k=64):
    fb.linear(torch.empty(m, k, dtype=torch.bfloat16), torch.empty(n, k, dtype=torch.bfloat16))
    return launched()


def failure(function):
    try:
        function()
    except (RuntimeError, ValueError) as error:
        return str(error)


def contexts():
    global stream
    seen = {"primary": product()}
    driver.cuCtxPushCurrent_v2(ctypes.c_long(GREEN))
    seen |= {"green": product(), "green cast": cast()}
    plan = fb.gemm.Gemm(torch.float16, torch.float16, cluster=(2, 2))
    seen["large cluster"] = failure(lambda: plan(*torch.empty(2, 512, 512).half()))
    driver.cuCtxPushCurrent_v2(ctypes.c_long(ON_ANOTHER_GPU))
    seen["another gpu"] = product()
    stream = GREEN
    return seen | {"green stream": product()}


def capture(version):
    variable("version").value = version
    seen = [product()]
    variable("capturing").value = 1
    return [*seen, product()]


def fork_after(start):
    start()
    return [in_child(failure, call) for call in (cast, product)]


scenes = {
    "contexts": in_child(contexts),
    **{f"capture {version}": in_child(capture, version) for version in (12020, 12030)},
    "fork after ours": in_child(fork_after, lambda: (cast(), product())),
    "fork after torch's": in_child(fork_after, lambda: driver.cuInit(0)),
}
print(json.dumps(scenes))
