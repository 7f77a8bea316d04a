"""Puts one shared Quantizer on the output of each layer of the chosen kinds."""

import copy
from collections.abc import Iterable

from torch import Tensor, nn

from ..._checks import require
from ..number import Number
from ..quant import Quantizer

__all__ = ["lower", "sequential_lower"]

# These are QPyTorch's lists, so newer layers such as GELU are in none. N stands for 1, 2 and 3.
_GROUPS = {
    "conv": "ConvNd ConvTransposeNd Unfold Fold",
    "linear": "Linear Bilinear",
    "dropout": "Dropout Dropout2d Dropout3d AlphaDropout",
    "pool": """MaxPoolNd MaxUnpoolNd AvgPoolNd AdaptiveMaxPoolNd AdaptiveAvgPoolNd
        FractionalMaxPool2d LPPool1d LPPool2d""",
    "pad": """ReflectionPad1d ReflectionPad2d ReplicationPad1d ReplicationPad2d ZeroPad2d
        ConstantPadNd""",
    "normalization": "BatchNormNd InstanceNormNd GroupNorm LayerNorm LocalResponseNorm",
    "activation": """ELU SELU ReLU ReLU6 LeakyReLU PReLU RReLU Threshold Sigmoid LogSigmoid Tanh
        Hardtanh Hardshrink Softshrink Tanhshrink Softplus Softsign Softmin Softmax Softmax2d
        LogSoftmax""",
    "loss": """L1Loss SmoothL1Loss MSELoss CrossEntropyLoss NLLLoss PoissonNLLLoss KLDivLoss BCELoss
        BCEWithLogitsLoss MarginRankingLoss HingeEmbeddingLoss SoftMarginLoss MultiMarginLoss
        MultiLabelMarginLoss MultiLabelSoftMarginLoss TripletMarginLoss""",
}


def lower(
    model: nn.Module,
    layer_types: Iterable[str] = (),
    forward_number: Number | None = None,
    backward_number: Number | None = None,
    forward_rounding: str = "stochastic",
    backward_rounding: str = "stochastic",
) -> None:
    """Rounds the outputs of a model's layers in place, and keeps the keys of its state_dict.

    Args:
        model: The model to change.
        layer_types: Any of "conv", "linear", "dropout", "pool", "pad", "normalization",
            "activation" and "loss".
        forward_number: The format of the values, or None to leave them as they are.
        backward_number: The format of the gradient, or None to leave it as it is.
        forward_rounding, backward_rounding: Each is either "nearest" or "stochastic".

    >>> from fewbits.compat import qtorch
    >>> model = torch.nn.Sequential(torch.nn.ReLU())
    >>> qtorch.auto_low.lower(model, ["activation"], qtorch.FixedPoint(4, 2))
    >>> model(torch.tensor([9.0]))
    tensor([1.7500])
    """
    types = _types(layer_types)
    hook = _RoundOutput(
        Quantizer(forward_number, backward_number, forward_rounding, backward_rounding)
    )
    for module in model.modules():
        if type(module) in types:
            module.register_forward_hook(hook, prepend=True)


def sequential_lower(
    model: nn.Module,
    layer_types: Iterable[str] = (),
    forward_number: Number | None = None,
    backward_number: Number | None = None,
    forward_rounding: str = "stochastic",
    backward_rounding: str = "stochastic",
) -> nn.Module:
    """Returns a deep copy of a model in which each chosen layer is Sequential(layer, quantizer).

    Args:
        model: The model to copy.
        layer_types: Any of "conv", "linear", "dropout", "pool", "pad", "normalization",
            "activation" and "loss".
        forward_number: The format of the values, or None to leave them as they are.
        backward_number: The format of the gradient, or None to leave it as it is.
        forward_rounding, backward_rounding: Each is either "nearest" or "stochastic".

    >>> from fewbits.compat import qtorch
    >>> number = qtorch.FixedPoint(4, 2)
    >>> model = qtorch.auto_low.sequential_lower(torch.nn.ReLU(), ["activation"], number)
    >>> model(torch.tensor([9.0]))
    tensor([1.7500])
    """
    types, model = _types(layer_types), copy.deepcopy(model)
    quantizer = Quantizer(forward_number, backward_number, forward_rounding, backward_rounding)
    for parent in list(model.modules()):
        # named_children() would skip the second use of a module.
        for name, child in parent._modules.items():
            if child is not None and type(child) in types:
                parent._modules[name] = nn.Sequential(child, quantizer)
    return nn.Sequential(model, quantizer) if type(model) in types else model


def _types(groups: Iterable[str]) -> set[type]:
    names = []
    for group in [groups] if isinstance(groups, str) else groups:
        require(group in _GROUPS, f"layer_types has {group!r}; there are: {', '.join(_GROUPS)}")
        names += _GROUPS[group].split()
    return {getattr(nn, name.replace("Nd", f"{rank}d")) for name in names for rank in (1, 2, 3)}


class _RoundOutput:
    def __init__(self, quantizer: Quantizer) -> None:
        self.quantizer = quantizer

    def __call__(
        self, module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor | tuple[Tensor, ...]
    ) -> Tensor | tuple[Tensor, ...]:
        # Pooling may return its indices too.
        if isinstance(output, tuple):
            return self.quantizer(output[0]), *output[1:]
        return self.quantizer(output)
