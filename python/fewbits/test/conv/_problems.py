"""The problems on which a convolution kernel is most likely to break."""

from collections.abc import Iterator

from ..._runtime import integer
from ...conv import Conv2dProblemSize


class Conv2dProblemVector(list[Conv2dProblemSize]):
    """A list of problems, which also has the `size` method of a C++ vector.

    It takes the arguments of `list`.

    Example:
        >>> problem = fb.conv.Conv2dProblemSize((1, 5, 5, 8), (4, 3, 3, 8))
        >>> fb.test.conv.Conv2dProblemVector([problem]).size()
        1
    """

    __module__ = "fewbits.test.conv"

    def size(self) -> int:
        """Returns the number of problems."""
        return len(self)


class TestbedConv2dProblemSizes:
    """A fixed list of awkward cross-correlations.

    Args:
        minimum_channel_size: problems whose C is not a multiple of this are left out.

    Example:
        >>> problems = fb.test.conv.TestbedConv2dProblemSizes(64).conv2d_default_sizes
        >>> sorted({problem.C for problem in problems})
        [64, 128, 256]
    """

    __module__ = "fewbits.test.conv"
    __test__ = False  # Otherwise pytest would collect it for its name.

    def __init__(self, minimum_channel_size: int) -> None:
        name = "TestbedConv2dProblemSizes: minimum_channel_size"
        self._multiple = integer(minimum_channel_size, name, 1, 2**31 - 1)

    @property
    def conv2d_default_sizes(self) -> Conv2dProblemVector:
        """The problems, as a new list each time, so that the caller may change it."""
        return Conv2dProblemVector(each for each in _problems() if each.C % self._multiple == 0)


def _problems() -> Iterator[Conv2dProblemSize]:
    problem = Conv2dProblemSize
    # These have one pixel, padding wider than the filter, a filter that just fits, and an output of
    # one row.
    yield problem((1, 1, 1, 64), (8, 1, 1, 64))
    yield problem((1, 2, 3, 64), (8, 1, 2, 64), (2, 3))
    yield problem((2, 3, 4, 64), (8, 5, 6, 64), (1, 1))
    yield problem((1, 1, 37, 64), (16, 1, 5, 64), (0, 2))
    # These filters are even or oblong, and one has more taps on an axis than a 32-bit mask has
    # bits.
    for r, s in ((2, 2), (3, 3), (1, 7), (7, 1), (4, 5)):
        yield problem((2, 8, 6, 64), (8, r, s, 64), (r // 2, s // 2))
    yield problem((1, 35, 2, 64), (8, 33, 1, 64))
    # These strides leave a remainder, differ by axis, or pass over pixels that no tap meets.
    for taps, stride in ((3, (2, 2)), (1, (2, 2)), (2, (3, 3)), (3, (1, 3)), (5, (4, 2))):
        yield problem((2, 12, 9, 64), (16, taps, taps, 64), (taps // 2, 0), stride)
    # Dilation comes alone, and with strides that do and do not share a factor with it.
    for step, dilation in ((1, (2, 2)), (1, (1, 4)), (2, (2, 2)), (2, (3, 1)), (3, (2, 5))):
        yield problem((1, 13, 12, 64), (8, 3, 3, 64), (2, 1), (step, step), dilation)
    # The groups go down to depthwise, with one and two filters for each channel.
    for groups, filters, step in ((2, 16, 1), (8, 24, 2), (64, 64, 1), (64, 128, 2)):
        steps = (step, step)
        yield problem(
            (2, 7, 8, 64), (filters, 3, 3, 64 // groups), (1, 1), steps, steps, groups=groups
        )
    # These are an image's first layer, and channel counts around a vector load and a tile's K.
    yield problem((1, 23, 21, 3), (16, 7, 7, 3), (3, 3), (2, 2))
    for channels in (1, 4, 8, 16, 24, 32, 48, 96, 128, 160, 256):
        yield problem((1, 5, 6, channels), (8, 3, 3, channels), (1, 1))
    # The pixels and filters are one off a tile of 128, and the last tile spans many images.
    for count in (127, 128, 129):
        yield problem((1, count, 1, 64), (8, 3, 1, 64), (1, 0))
        yield problem((1, 3, 3, 64), (count, 1, 1, 64))
    yield problem((35, 2, 2, 64), (8, 3, 3, 64), (1, 1))
