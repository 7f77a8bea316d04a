"""The torch.compile back end "fewbits", which fuses around our products and then calls Inductor.

It rewrites each graph of ATen operators, forward or backward, just before Inductor would lower it.
By then nothing is written in place, and every quantized tensor is its plain buffers.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch._functorch import config as autograd_config
from torch._inductor.compile_fx import compile_fx, compile_fx_inner

from ..._ops import graph_reports
from ..._runtime import flag
from . import chains, epilogues, folding, forms, prologues, report
from .editor import Editor

QUANTIZED_RESIDUALS = "fewbits.quantized_residuals"


def compile_graph(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """Takes Inductor's `mode` and `options`, and our own option among the latter."""
    options = dict(options or {})
    residuals = flag(options.pop(QUANTIZED_RESIDUALS, False), f"options[{QUANTIZED_RESIDUALS!r}]")
    for name in options:
        if name.startswith("fewbits"):
            raise ValueError(f"options has {name!r}, but our only one is {QUANTIZED_RESIDUALS!r}")
    settings = torch._TorchCompileInductorWrapper(mode, options, None).config
    reports: list[str] = []

    def rewrite_and_compile(graph: fx.GraphModule, inputs: Sequence[Any], **named: Any) -> Any:
        rewrite(graph, residuals)
        weights = named.get("static_input_idxs", ())
        reports.append(report.text_of(graph.graph, weights, named.get("is_backward", False)))
        return compile_fx_inner(graph, inputs, **named)

    # That cache knows nothing of the rewrites. Inductor's own comes after them, and still serves.
    with autograd_config.patch(enable_autograd_cache=False, enable_remote_autograd_cache=False):
        compiled: Any = compile_fx(module, example_inputs, rewrite_and_compile, settings)

    def run(*arguments: Any) -> Any:
        if (seen := graph_reports.get()) is not None:
            seen[id(reports)] = reports
        return compiled(*arguments)

    return run


def _reset() -> None:
    torch._TorchCompileInductorWrapper("reduce-overhead", None, None).reset()


vars(compile_graph)["reset"] = _reset


def rewrite(module: fx.GraphModule, quantized_residuals: bool) -> None:
    editor = Editor(module.graph)
    if not editor.products():
        return
    forms.normalize(editor)
    folding.fold_channel_steps(editor)
    epilogues.join_siblings(editor)
    prologues.fuse_producers(editor, prologues.measures_rows_on_a_gpu)
    epilogues.fuse_consumers(editor)
    chains.link_products(editor, quantized_residuals)
    # A chain may have left one more step after its last product.
    epilogues.fuse_consumers(editor)
    prologues.fuse_producers(editor)
    forms.put_channels_last(editor)
    module.graph.lint()
    module.recompile()
