"""Importing this package teaches peft to train, merge and save adapters on converted layers.

A hook in `fewbits/__init__.py` imports it once peft is loaded, before or after fewbits. peft has no
extension point that all its methods use. For float layers, each wrapper does just what peft did.
"""

from . import merging, parameters, preparing, states  # noqa: F401
