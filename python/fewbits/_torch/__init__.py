"""What torch's own functions do with a QuantizedTensor."""

from . import operations, products, writes  # noqa: F401 (they register themselves)
