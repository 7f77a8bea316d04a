"""Kernels that compile, but that no GPU has run yet, stay off unless the user asks for them."""

import os

VARIABLE = "FEWBITS_UNTRIED_KERNELS"
REASON = f"it has run on no GPU yet, so it is off unless {VARIABLE}=1"


def enabled() -> bool:
    return os.environ.get(VARIABLE) == "1"
