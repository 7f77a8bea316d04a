"""Importing this package teaches transformers to save, load and quantize models.

A hook in `fewbits/__init__.py` imports it once transformers is loaded, before or after fewbits.
"""

from .._extras import require

# A release that is too old gets a clear error, before an import fails on a name that it lacks.
require("transformers", "fewbits", "models")

from . import transformers_methods, transformers_on_load  # noqa: E402, F401
