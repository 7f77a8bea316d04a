"""Every public function and class documents its arguments, and has an example that runs."""

import doctest
import importlib
import inspect
import re

import pytest
import torch

import fewbits as fb

MODULES = ["", ".gemm", ".gemm.host", ".conv", ".conv.host", ".nn", ".optim", ".distributed"]
MODULES += [".test", ".test.gemm", ".test.gemm.host", ".test.conv", ".test.conv.host", ".webgpu"]


def public_names():
    for path in MODULES:
        module = importlib.import_module(f"fewbits{path}")
        for name in module.__all__:
            found = getattr(module, name)
            if inspect.isfunction(found) or inspect.isclass(found):
                yield pytest.param(found, id=f"fewbits{path}.{name}")


def documented_parts(found):
    """Returns the function, or the class with the public members that fewbits gives it."""
    if inspect.isfunction(found):
        return [found]
    own = [kind for kind in found.__mro__ if kind.__module__.startswith("fewbits")]
    members = [x for kind in own for name, x in vars(kind).items() if not name.startswith("_")]
    return [found, *(x for x in members if inspect.isfunction(x) or isinstance(x, property))]


@pytest.mark.parametrize("found", list(public_names()))
def test_the_examples_run(found, tmp_path, monkeypatch, request):
    if "webgpu" in request.node.name and not webgpu_is_there():
        pytest.skip("no WebGPU adapter")
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    runner, report = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS), []
    for part in documented_parts(found):
        text, names = inspect.getdoc(part) or "", {"torch": torch, "fb": fb}
        example = doctest.DocTestParser().get_doctest(text, names, request.node.name, None, 0)
        runner.run(example, out=report.append)
    assert not runner.failures, "".join(report)
    if inspect.isfunction(found):
        assert runner.tries, "it has no example"
        missing = [
            name
            for name in inspect.signature(found).parameters
            if not re.search(rf"\b{name}\b", found.__doc__.partition("Args:")[2])
        ]
        assert not missing, "these arguments are not documented"


def webgpu_is_there():
    try:
        return bool(fb.webgpu.adapters())
    except (ImportError, RuntimeError):
        return False


def test_the_surface():
    assert {"nn", "optim", "Format", "linear"} <= set(dir(fb))
    assert isinstance(fb.Int(4), fb.Format)
    assert isinstance(fb.gemm.Gemm(fb.int8, fb.int8).kernel(), fb.gemm.Kernel)
    x = torch.tensor([[1.0, -3.0]])
    y = fb.linear(x, fb.quantize(x, fb.int8), out_dtype=fb.bfloat16)
    assert (y.item(), y.dtype) == (10, torch.bfloat16)
