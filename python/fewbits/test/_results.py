"""What a check gives its caller: a report if all is right, and otherwise an error."""

from collections.abc import Mapping

import torch


class Report(int):
    """The number of problems that a check got right, which also says what ran them and where.

    It compares, counts and prints as that number. Its `repr` has the rest.

    Attributes:
        device: the device that ran the problems.
        kernels: a line of text for each kernel that ran. A function that is not one of fewbits'
            own is listed by its name.
        notes: what the check did not cover, such as a GPU's tile in a run on the CPU.

    Example:
        >>> report = fb.test.gemm.check(fb.gemm.Gemm("int8", "int8"), "cpu", sizes=[(3, 5, 7)])
        >>> print(report, report.device.type, report.kernels[0].endswith("on the CPU"))
        2 cpu True
    """

    __module__ = "fewbits.test"

    device: torch.device
    kernels: tuple[str, ...]
    notes: tuple[str, ...]

    def __new__(
        cls, count: int, device: torch.device, kernels: tuple[str, ...], notes: tuple[str, ...]
    ) -> "Report":
        report = super().__new__(cls, count)
        report.device, report.kernels, report.notes = device, kernels, notes
        return report

    def __str__(self) -> str:
        return str(int(self))

    def __repr__(self) -> str:
        head = f"{self} {'problem is' if self == 1 else 'problems are'} right on {self.device}, by:"
        return "\n".join([head, *(f"- {kernel}" for kernel in self.kernels), *self.notes])

    def __reduce__(self) -> tuple[type["Report"], tuple[object, ...]]:
        return Report, (int(self), self.device, self.kernels, self.notes)


class Failure(AssertionError):
    """The error that a check raises for a wrong result, after shrinking it to a small case.

    If the kernel raised an exception, that is this one's `__cause__`.

    Attributes:
        case: the small case. To run it again, pass it in the check's `sizes` or `problems`.
        operands: the arguments of the failing call by name, such as "a" and "b", as they were
            before the call.
        device: the device that ran it.
        kernel: a line of text that names the kernel.

    Example:
        >>> try:
        ...     fb.test.gemm.check(lambda a, b: a[:, :64] @ b[:64], "cpu")
        ... except fb.test.Failure as failure:
        ...     print(failure.case, failure.operands["a"].shape)
        (M, N, K) = (1, 1, 65) torch.Size([1, 65])
    """

    __module__ = "fewbits.test"

    case: tuple[object, ...]
    operands: Mapping[str, object]
    device: torch.device
    kernel: str
