import pytest
import torch
from torch._functorch.aot_autograd import make_boxed_func


@pytest.fixture(autouse=True)
def fresh_compiler(monkeypatch):
    # transformers' Llava counts its image tokens in a way that torch 2.11 cannot compile.
    monkeypatch.setenv("TRANSFORMERS_DISABLE_TORCH_CHECK", "1")
    torch.compiler.reset()
    torch.manual_seed(0)


@pytest.fixture
def graphs(monkeypatch):
    """Collects the rewritten graphs, and runs them as they are, which saves Inductor's time."""
    seen = []

    def run_as_it_is(module, inputs, **_):
        seen.append(module.graph)
        return make_boxed_func(module.forward)

    monkeypatch.setattr("fewbits._torch.backend.compile_fx_inner", run_as_it_is)
    return seen
