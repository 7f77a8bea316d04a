"""Says which rules a level may take, and which one it takes by default."""

from .elements import E8M0, Float, Format
from .levels import Level, has_only_powers_of_two


def default_rule(format: Format, has_offsets: bool) -> str:
    """Returns that of the finest scales. `has_offsets` says that they have zero points or biases.

    Rounding to the nearest of a few coarse steps would clip too much.
    """
    if format == E8M0:
        return "rceil" if has_offsets else "floor"
    return "nearest" if isinstance(format, Float) and format.man else "rceil"


def finest_rules(element: Format, format: Format, zero_point: bool, biases: bool) -> list[str]:
    """Lists the rules that the finest scales may take."""
    rules = ["nearest"] * (format != E8M0)
    has_offsets = zero_point or biases
    if has_only_powers_of_two(format) and not has_offsets:
        rules += ["floor", "ceil", *["even"] * isinstance(element, Float), "hif"]
    rules += ["rceil", "mse", "lstsq"]
    if not has_offsets:
        rules += ["mean", *["signed"] * (format.min < 0)]
        rules += ["fouroversix"] * (element.bits <= 8 and second_largest(element) > 0)
    return rules + ["ggml"] * (format.min < 0 and not zero_point)


def upper_rules(level: Level) -> list[str]:
    """Lists the rules that a level of scales above the finest may take."""
    return ["nearest", "rceil", *["floor", "ceil"] * has_only_powers_of_two(level.format)]


def second_largest(element: Format) -> float:
    return max(value for value in element.values if value < element.max)
