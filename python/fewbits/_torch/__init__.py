"""What torch's own functions do with a QuantizedTensor."""

from . import operations, products, writes  # They register themselves.
