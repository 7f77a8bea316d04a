"""Quantized: any optimizer, with its weights rounded and its state packed after each step."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from .._arguments import FLOAT_DTYPES, integer
from .._grammar import scheme as parse
from .._quantize import fake_quantize, quantize
from .._scheme_arguments import rounding_text, scheme_text
from .._schemes import changed
from .._sharded import dequantized, is_dtensor, is_packed
from .._tensor import QuantizedTensor

Group = dict[str, Any]

_KEYWORDS = ("weights", "state", "weight_rounding", "state_rounding")
_SEED = "rounding_seed"
# 2^64 over the golden ratio: runs with nearby seeds then never meet.
_SEED_STEP = 0x9E3779B97F4A7C15 - 2**64
# Each tensor of a step has this much of the seed's random bits to itself.
_STREAM_LENGTH, _STREAMS_OF_PARAMETER = 2**38, 32
# State is unpacked for about this many weights at a time.
_ELEMENTS_AT_ONCE = 2**24


class Quantized(torch.optim.Optimizer):
    """Wraps an optimizer. After each step its weights are rounded, and its state is packed.

    It shares the optimizer's `param_groups` and `state`. A group may have its own value for each
    keyword but `seed`.

    Args:
        weights: the scheme whose values the parameters keep to, or None. They remain floats.
        state: the scheme of every state tensor that has axes, or a dict of schemes by the state's
            own names, such as {"exp_avg": "e4m3:128"}.
        weight_rounding, state_rounding: as `rounding` in `quantize`. The latter may be a dict too.
        seed: of stochastic rounding. Replicas of a model need the same one to stay equal, so it
            does not come from torch's generator.
    """

    __module__ = "fewbits.optim"

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        *,
        weights: object = None,
        state: object = None,
        weight_rounding: str | None = None,
        state_rounding: str | Mapping[str, str | None] | None = None,
        seed: int = 0,
    ) -> None:
        if not isinstance(optimizer, torch.optim.Optimizer) or isinstance(optimizer, Quantized):
            raise TypeError(
                f"Quantized: optimizer is a {type(optimizer).__name__}; it must be one of torch's "
                "kind, such as torch.optim.AdamW(model.parameters())"
            )
        self.optimizer = optimizer
        self._seed = (integer(seed, "Quantized: seed", -(2**63), 2**64 - 1) + 2**63) % 2**64 - 2**63
        schemes = {"weights": weights, "state": state}
        roundings = {"weight_rounding": weight_rounding, "state_rounding": state_rounding}
        self._formats = _checked(schemes | roundings)
        self._settle_groups()
        # What Optimizer.__init__ sets up besides the groups and the state: hooks, profiling.
        super().__setstate__({})

    @property
    def param_groups(self) -> list[Group]:  # type: ignore[override]
        return self.optimizer.param_groups

    @property
    def state(self) -> Any:  # type: ignore[override]
        return self.optimizer.state

    @property
    def defaults(self) -> Group:  # type: ignore[override]
        return self.optimizer.defaults

    def add_param_group(self, param_group: Group) -> None:
        self.optimizer.add_param_group(param_group | _checked(param_group))
        self._settle_groups()

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.optimizer.zero_grad(set_to_none)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        return self._step(closure)

    def state_dict(self) -> dict[str, Any]:
        """Packed state stays so, but that of DTensors is given as its values."""
        saved = super().state_dict()
        saved["state"] = {
            key: {name: dequantized(x) if is_dtensor(x) else x for name, x in entries.items()}
            if isinstance(entries, dict)
            else entries
            for key, entries in saved["state"].items()
        }
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """It takes a plain optimizer's too."""
        own = [_checked(group) for group in self.param_groups]
        for hook in self._optimizer_load_state_dict_pre_hooks.values():
            state_dict = hook(self, state_dict) or state_dict
        self.optimizer.load_state_dict(state_dict)
        for group, formats in zip(self.param_groups, own, strict=True):
            group.update(formats | group)
        self._settle_groups()
        for post_hook in self._optimizer_load_state_dict_post_hooks.values():
            post_hook(self)

    def __getstate__(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in ("optimizer", "_seed", "_formats")}

    def _settle_groups(self) -> None:
        for group in self.param_groups:
            group.update(_checked(group))
            device = group["params"][0].device if group["params"] else None
            # A tensor, so that each replay of a CUDA graph moves it on.
            seed = torch.as_tensor(group.get(_SEED, self._seed), dtype=torch.int64)
            group[_SEED] = seed.to(device)

    @torch.compiler.disable
    def _step(self, closure: Callable[[], Any] | None) -> Any:
        self._settle_groups()
        groups = [self._formats | group for group in self.param_groups]
        owners = [(group, p) for group in groups for p in group["params"]]
        entries = [(index, group, p) for index, (group, p) in enumerate(owners)]
        loss = None
        if _is_separable(self.optimizer) and any(group["state"] for group in groups):
            if closure is not None:
                with torch.enable_grad():
                    loss = closure()
            for piece in _pieces([entry for entry in entries if entry[2].grad is not None]):
                self._update(piece, lambda piece=piece: self._step_only(piece))  # type: ignore[misc]
        else:
            arguments = () if closure is None else (closure,)
            loss = self._update(entries, lambda: self.optimizer.step(*arguments))
        for group in self.param_groups:
            group[_SEED].add_(_SEED_STEP)
        return loss

    def _step_only(self, piece: list[Any]) -> None:
        everything = [group["params"] for group in self.param_groups]
        try:
            for group, parameters in zip(self.param_groups, everything, strict=True):
                group["params"] = [p for _, owner, p in piece if owner["params"] is parameters]
            self.optimizer.step()
        finally:
            for group, parameters in zip(self.param_groups, everything, strict=True):
                group["params"] = parameters

    def _update(self, entries: list[Any], step: Callable[[], Any]) -> Any:
        packed = {}
        for index, _, p in entries:
            state = self.state.get(p, {})
            packed[index] = {name: x for name, x in state.items() if is_packed(x)}
            state.update({name: dequantized(x) for name, x in packed[index].items()})
        loss = step()
        with torch.no_grad():
            for index, group, p in entries:
                self._round(index, group, p, packed[index])
        return loss

    def _round(self, index: int, group: Group, p: torch.Tensor, packed: dict[str, Any]) -> None:
        def stream(slot: int) -> dict[str, Any]:
            offset = (index * _STREAMS_OF_PARAMETER + slot) * _STREAM_LENGTH % 2**62
            return {"seed": group[_SEED].to(p.device), "offset": offset}

        if group["weights"] and p.grad is not None:
            scheme, rounding = _fitted(group["weights"], p), group["weight_rounding"]
            fake_quantize(p, scheme, rounding=rounding, out=p, **stream(0))
        state = self.state.get(p, {})
        for slot, name in enumerate(sorted(state, key=str), 1):
            x, text = state[name], _by_name(group["state"], name)
            if not text or not _is_packable(x):
                continue
            # In place, which a CUDA graph needs.
            old, scheme = packed.get(name), _fitted(text, x)
            is_reusable = isinstance(old, QuantizedTensor) and (
                (old.scheme, old.shape, old.dtype) == (scheme, x.shape, x.dtype)
            )
            rounding = _by_name(group["state_rounding"], name)
            out = old if is_reusable else None
            state[name] = quantize(x, scheme, rounding=rounding, out=out, **stream(slot))
        if isinstance(group["state"], dict) and state and not group["state"].keys() & state.keys():
            raise ValueError(
                f"Quantized: state has schemes for {list(group['state'])}, but the optimizer's "
                f"names are {list(state)}"
            )


def _checked(group: Mapping[str, Any]) -> Group:
    """Those of the keywords that it has, as text, which any checkpoint can hold."""

    def checked(key: str, value: Any) -> Any:
        check = rounding_text if key.endswith("rounding") else scheme_text
        if key.startswith("state") and isinstance(value, Mapping):
            return {name: check(x, f"Quantized: {key}[{name!r}]") for name, x in value.items()}
        return check(value, f"Quantized: {key}")

    return {key: checked(key, group[key]) for key in _KEYWORDS if key in group}


def _by_name(setting: Any, name: object) -> Any:
    return setting.get(name) if isinstance(setting, dict) else setting


def _is_packable(x: object) -> bool:
    is_float = isinstance(x, torch.Tensor) and x.dtype in FLOAT_DTYPES
    return is_float and x.dim() > 0 and x.layout == torch.strided  # type: ignore[attr-defined]


def _fitted(text: str, x: torch.Tensor) -> Any:
    """A vector is one row of a matrix."""
    scheme = parse(text)
    if x.dim() >= 2 or scheme.block in (None, "tensor"):
        return scheme
    block = scheme.block[1] if isinstance(scheme.block, tuple) else scheme.block
    return changed(scheme, block=block if isinstance(block, int) else "tensor", along=-1)


def _is_separable(optimizer: torch.optim.Optimizer) -> bool:
    """Whether a step for some parameters and then one for the rest is a step for them all."""
    is_torchs = type(optimizer).__module__.startswith("torch.optim")
    has_hooks = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
    return is_torchs and not has_hooks and not isinstance(optimizer, torch.optim.LBFGS)


def _pieces(entries: list[Any]) -> Iterator[list[Any]]:
    piece, elements = [], 0
    for entry in entries:
        piece.append(entry)
        elements += entry[2].numel()
        if elements >= _ELEMENTS_AT_ONCE:
            yield piece
            piece, elements = [], 0
    if piece:
        yield piece
