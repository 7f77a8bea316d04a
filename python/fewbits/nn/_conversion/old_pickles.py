"""Opens whole models that were pickled with format version 1.

Their layers have hooks, which the pickles name. The first hook to run, or the first function of
ours that is given the model, turns the hooks into policies.
"""

import sys
import types

from torch import nn

from .._layers import inputs
from . import installing, simulation
from .weights import weights_of


def migrate(model: nn.Module) -> None:
    """Replaces any hooks of format version 1 in the model with policies."""
    schemes, is_old = {}, False
    for module in model.modules():
        for path, (asked, _) in vars(module).pop("_simulated", {}).items():
            schemes[id(module.get_parameter(path))] = asked
        for hooks in (module._forward_pre_hooks, module._forward_hooks):
            for key in [key for key, hook in hooks.items() if hook is _old_hook]:
                is_old = True
                del hooks[key]
                module._forward_pre_hooks_with_kwargs.pop(key, None)
                module._forward_hooks_always_called.pop(key, None)
    if is_old:
        chosen = [(w, schemes[id(w.tensor)]) for w in weights_of(model) if id(w.tensor) in schemes]
        for each in chosen:
            # Siblings did not share a global scale, and the model must stay as it was.
            simulation.simulate([each])
        installing.settle(model)


def _old_hook(layer: nn.Module, *_: object) -> None:
    """Stands for every old hook, whatever its arguments were."""
    migrate(layer)


# These are the names that the pickles import. Importing either module runs this one first.
_old_inputs = types.ModuleType("fewbits.nn._conversion.inputs")
vars(_old_inputs).update(InputQuantizer=inputs.InputQuantizer, _quantize_input=_old_hook)
sys.modules[_old_inputs.__name__] = _old_inputs
vars(simulation).update(_round_weights=_old_hook, _restore_weights=_old_hook)
