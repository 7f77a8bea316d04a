"""Changes a model's layers in place. The new layers share the parameters of the old ones."""

from collections.abc import Callable, Collection, Mapping
from logging import Logger
from numbers import Real
from typing import NoReturn, TypeVar

from torch import nn

from ..base.QType import QType, as_qtype
from ..layers._shared import Rounded
from ..layers.QConv import QConv2d
from ..layers.QLinear import QLinear
from ..layers.QSLinear import QSLinear
from ..layers.SLinear import SLinear
from ._ranking import most_sensitive_layers

__all__ = [
    "assign_qparams",
    "dump_layer_intermediate",
    "layer_record_hook",
    "register_record_hooks",
    "replace_conv2d",
    "replace_linear",
    "replace_linear_mixfp",
    "replace_sparse_linear",
    "replace_sparse_quant_linear",
    "retrieve_quant_error",
    "set_fastforward",
]

_Layer = TypeVar("_Layer", nn.Linear, nn.Conv2d)
_Sparse = TypeVar("_Sparse", bound=SLinear)

Name = QType | str
Ratios = Mapping[str, float] | None


def replace_linear(
    module: nn.Module,
    w_Q: Name,
    in_Q: Name | None = None,
    quant_grad: bool = True,
    exclude_layers: Collection[str] = (),
) -> None:
    """Replaces each nn.Linear with a QLinear.

    Args:
        module: The model to change.
        w_Q: The format of the weights.
        in_Q: The format of the inputs. The default is that of the weights.
        quant_grad: Whether the gradient of each output is rounded too.
        exclude_layers: The names of layers to leave as they are.

    >>> from fewbits.compat.quant_cy import utils
    >>> model = torch.nn.Sequential(torch.nn.Linear(4, 2))
    >>> utils.replace_linear(model, "hif8")
    >>> type(model[0]).__name__
    'QLinear'
    """

    def make(name: str, old: nn.Linear) -> nn.Module:
        if name in ([exclude_layers] if isinstance(exclude_layers, str) else exclude_layers):
            return old
        return _typed(
            QLinear(old.in_features, old.out_features, device="meta"), w_Q, in_Q, quant_grad
        )

    _replace(module, nn.Linear, make)


def replace_linear_mixfp(
    module: nn.Module, w_Q: Name, high_Q: Name, ratio: float = 0.0, quant_grad: bool = True
) -> None:
    """Replaces each nn.Linear with a QLinear, and gives the most sensitive ones another format.

    Args:
        module: The model to change.
        w_Q: The format of the weights and inputs of most layers.
        high_Q: The format of the most sensitive layers.
        ratio: The share of the ranked layers that take `high_Q`, from 0 to 1. If it is positive,
            the ranking is read from `mix_fp/mixfp_err_{w_Q's name}.pt` in the working directory.
            It is a list of entries that start with a layer's name, with the most sensitive last.
        quant_grad: Whether the gradient of each output is rounded too.

    >>> from fewbits.compat.quant_cy import utils
    >>> model = torch.nn.Sequential(torch.nn.Linear(4, 2))
    >>> utils.replace_linear_mixfp(model, "hifx4", "hif8")
    >>> model[0].qparams.desc
    'hifx4'
    """
    usual, high = as_qtype(w_Q), as_qtype(high_Q)
    if not isinstance(ratio, Real):
        raise TypeError(f"replace_linear_mixfp: ratio must be a number, not {ratio!r}")
    if not 0 <= ratio <= 1:
        raise ValueError(f"replace_linear_mixfp: ratio is {ratio}, but must be from 0 to 1")
    sensitive = most_sensitive_layers(module, usual.desc, ratio) if ratio > 0 else set()

    def make(_: str, old: nn.Linear) -> nn.Module:
        layer = QLinear(old.in_features, old.out_features, device="meta")
        return _typed(layer, high if old in sensitive else usual, None, quant_grad)

    _replace(module, nn.Linear, make)


def replace_conv2d(
    module: nn.Module, w_Q: Name, in_Q: Name | None = None, quant_grad: bool = True
) -> None:
    """Replaces each nn.Conv2d with a QConv2d.

    Args:
        module: The model to change.
        w_Q: The format of the weights.
        in_Q: The format of the inputs. The default is that of the weights.
        quant_grad: Whether the gradient of each output is rounded too.

    >>> from fewbits.compat.quant_cy import utils
    >>> model = torch.nn.Sequential(torch.nn.Conv2d(1, 2, 3))
    >>> utils.replace_conv2d(model, "hif8")
    >>> type(model[0]).__name__
    'QConv2d'
    """

    def make(_: str, old: nn.Conv2d) -> nn.Module:
        names = ("in_channels", "out_channels", "kernel_size", "stride", "padding", "dilation")
        options = {name: getattr(old, name) for name in (*names, "groups", "padding_mode")}
        return _typed(QConv2d(**options, device="meta"), w_Q, in_Q, quant_grad)

    _replace(module, nn.Conv2d, make)


def replace_sparse_quant_linear(
    module: nn.Module,
    w_Q: Name,
    in_Q: Name | None = None,
    quant_grad: bool = True,
    calibration_dict: Ratios = None,
    logger: Logger | None = None,
) -> None:
    """Replaces each nn.Linear with a QSLinear.

    Args:
        module: The model to change.
        w_Q: The format of the weights.
        in_Q: The format of the inputs. The default is that of the weights.
        quant_grad: Whether the gradient of each output is rounded too.
        calibration_dict: The sparse ratio of each layer, by its name. The default is zero.
        logger: This is accepted and not used.

    >>> from fewbits.compat.quant_cy import utils
    >>> model = torch.nn.Sequential(torch.nn.Linear(4, 2))
    >>> utils.replace_sparse_quant_linear(model, "hif8", calibration_dict={"0": 0.5})
    >>> type(model[0]).__name__
    'QSLinear'
    """

    def make(name: str, old: nn.Linear) -> nn.Module:
        return _typed(_sparse(QSLinear, name, old, calibration_dict), w_Q, in_Q, quant_grad)

    _replace(module, nn.Linear, make)


def replace_sparse_linear(
    module: nn.Module, calibration_dict: Ratios = None, logger: Logger | None = None
) -> None:
    """Replaces each nn.Linear with an SLinear.

    Args:
        module: The model to change.
        calibration_dict: The sparse ratio of each layer, by its name. The default is zero.
        logger: This is accepted and not used.

    >>> from fewbits.compat.quant_cy import utils
    >>> model = torch.nn.Sequential(torch.nn.Linear(4, 2))
    >>> utils.replace_sparse_linear(model, {"0": 0.5})
    >>> type(model[0]).__name__
    'SLinear'
    """
    _replace(module, nn.Linear, lambda name, old: _sparse(SLinear, name, old, calibration_dict))


def assign_qparams(module: nn.Module, w_Q: Name, in_Q: Name | None = None) -> None:
    """Sets the formats of every layer that rounds.

    Args:
        module: The model to change.
        w_Q: The format of the weights.
        in_Q: The format of the inputs. The default is that of the weights.

    >>> from fewbits.compat.quant_cy import utils
    >>> model = torch.nn.Sequential(torch.nn.Linear(4, 2))
    >>> utils.replace_linear(model, "hif8")
    >>> utils.assign_qparams(model, "bf16")
    >>> model[0].qparams.desc
    'bf16'
    """
    for layer in module.modules():
        if isinstance(layer, Rounded):
            _typed(layer, w_Q, in_Q, layer._quant_grad)


def set_fastforward(module: nn.Module, value: bool = True) -> None:
    """Sets the original's flag for keeping rounded operands, which has no effect here.

    Args:
        module: The model to change.
        value: The flag's new value.

    >>> from fewbits.compat.quant_cy import utils
    >>> model = torch.nn.Sequential(torch.nn.Linear(4, 2))
    >>> utils.replace_linear(model, "hif8")
    >>> utils.set_fastforward(model, False)
    """
    for layer in module.modules():
        if isinstance(layer, Rounded):
            layer._fast_forward = value


def _left_out(name: str, instead: str) -> Callable[..., NoReturn]:
    def refuse(*_: object, **__: object) -> NoReturn:
        raise NotImplementedError(f"{name} is not part of fewbits.compat: {instead}")

    return refuse


_COMPARE = "compare fewbits.fake_quantize(x, 'hif8') with x in a forward hook"
register_record_hooks = _left_out("register_record_hooks", _COMPARE)
layer_record_hook = _left_out("layer_record_hook", _COMPARE)
dump_layer_intermediate = _left_out("dump_layer_intermediate", _COMPARE)
retrieve_quant_error = _left_out("retrieve_quant_error", _COMPARE)


def _typed(layer: Rounded, w_Q: Name, in_Q: Name | None, quant_grad: bool) -> Rounded:
    layer.assign_qparams(w_Q)
    if in_Q is not None:
        layer.assign_input_qparams(in_Q)
    layer.set_quant_grad(quant_grad)
    return layer


def _sparse(kind: type[_Sparse], name: str, old: nn.Linear, ratios: Ratios) -> _Sparse:
    if ratios is not None and name not in ratios:
        raise KeyError(f"calibration_dict has no ratio for the layer {name!r}")
    ratio = 0 if ratios is None else ratios[name]
    return kind(old.in_features, old.out_features, sparse_ratio=ratio, device="meta")


def _replace(
    model: nn.Module, kind: type[_Layer], make: Callable[[str, _Layer], nn.Module]
) -> None:
    if isinstance(model, kind):
        raise ValueError("module is itself the layer to replace: put it in an nn.Sequential")
    # All are made before any is put in, so that an error leaves the model as it was.
    made = {old: make(name, old) for name, old in model.named_modules() if isinstance(old, kind)}
    for parent in list(model.modules()):
        for name, old in parent._modules.items():
            if isinstance(old, kind) and (new := made.get(old, old)) is not old:
                for part in ("weight", "bias"):
                    setattr(new, part, getattr(old, part))
                parent._modules[name] = new.train(old.training)
