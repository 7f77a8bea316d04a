"""What torch's own functions do with a QuantizedTensor."""

from . import activations, collectives, operations, products, writes  # They register themselves.
