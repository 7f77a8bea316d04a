"""What a check tests: how to call it, and how exact it has to be."""

import dataclasses
from typing import ClassVar

import torch

from ..._formats import Scheme
from ..._layout import TensorView
from ...gemm import Kernel
from ._expected import Keywords, Plan, results_of

# Only a GPU's kernels follow these keywords of a plan.
_GPU_CHOICES = ("op_class", "tile", "stages", "cluster", "swizzle", "split_k", "stream_k", "arch")


class Fault(AssertionError):
    """What went wrong in one case. A smaller case must show a fault of the same `kind`."""

    def __init__(self, kind: str, message: str) -> None:
        super().__init__(message)
        self.kind = kind


@dataclasses.dataclass(frozen=True)
class Subject:
    """A plan under test. In a subclass, the plan only states the types of what is called."""

    plan: Plan
    # Each element may be off by this much more, as a share of the sum of its products' magnitudes.
    tolerance: float = 0
    is_deterministic: bool = True
    # Whether a result beyond D's range must saturate or turn infinite as a plan's does.
    defines_overflow: bool = True
    advice_on_exceptions: ClassVar[str] = ""

    def __str__(self) -> str:
        return str(self.plan)

    def rounded_operands(self, keywords: Keywords) -> int:
        """Counts the quantized operands that this call may round to a 16-bit result's type."""
        if "rounded" not in str(self.plan.kernel(**keywords)):
            return 0
        return sum(isinstance(kind, Scheme) for kind in (self.plan.a, self.plan.b))

    def refusal(self, keywords: Keywords) -> str | None:
        return self.plan.can_implement(**keywords).reason

    def kernel(self, keywords: Keywords) -> str:
        return headline(self.plan.kernel(**keywords))

    def results(self, keywords: Keywords) -> list[list[torch.Tensor | TensorView]]:
        """Makes the call. Returns the results of each entry of an array, or of its one product."""
        return results_of(self.plan, keywords)

    def unchecked(self, device: torch.device) -> tuple[str, ...]:
        """Returns a sentence about what a run on that device leaves untested, if there is any."""
        names = [name for name in _GPU_CHOICES if getattr(self.plan, name, None) is not None]
        if device.type == "cuda" or not names:
            return ()
        return (f"No GPU kernel ran, so this did not check the plan's {', '.join(names)}.",)

    def loosened(self) -> "Subject | None":
        """Returns it with the loosest sum that a user is likely to mean, if a user may say so."""
        return None


def headline(kernel: Kernel | str) -> str:
    return str(kernel).partition("\n")[0]
