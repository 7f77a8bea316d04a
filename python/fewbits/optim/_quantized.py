"""Defines Quantized, which rounds any optimizer's weights and packs its state after each step."""

import contextlib
import itertools
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch.optim.optimizer import StateDict

from .._formats import Scheme, SchemeLike
from .._quant import PROPAGATE, RANDOM_BITS
from .._runtime import FLOAT_DTYPES, integer
from .._tensor import QuantizedTensor, dequantized, fake_quantize, is_dtensor, is_packed
from .._tensor.quantize import quantize
from .._tensor.sharded import placed_like
from ._float32 import (
    NARROW_FORMATS,
    Closure,
    is_from_torch,
    placeholders,
    standing_in,
    step_on_copies,
)
from ._fused import step_fused
from ._moments import KNOWN, Scales, above_zero, limit_first_moment
from ._settings import (
    DEFAULTS,
    SEED,
    STREAMS_OF_PARAMETER,
    Group,
    by_name,
    check_groups,
    checked,
    rounding_of,
    state_scheme,
    stream_of,
    weight_scheme,
)

# This is 2^64 over the golden ratio, so that runs with nearby seeds never share one.
_SEED_STEP = 0x9E3779B97F4A7C15 - 2**64
# State is unpacked for about this many weights at a time.
_ELEMENTS_AT_ONCE = 2**24


class Quantized(torch.optim.Optimizer):
    """Wraps an optimizer. After each step its weights are rounded, and its state is packed.

    It shares the optimizer's `param_groups` and `state`. A group may have its own value for each
    keyword but `seed`. Each keyword but `state` is also an attribute, which may be assigned. Under
    schemes such as "e4m3:128", torch's Adam, AdamW and SGD step in one fused pass.

    Args:
        optimizer: any torch.optim.Optimizer.
        weights: the scheme to which the parameters are rounded, or None. They remain floats.
        state: the scheme of every state tensor that has axes, or a dict of schemes by the state's
            own names, such as {"exp_avg": "e4m3:128"}.
        weight_rounding: as `rounding` in `quantize`, but stochastic by default.
        state_rounding: the same for the state, or a dict by the state's names. Under stochastic
            rounding a second moment never rounds down to zero.
        seed: the seed of stochastic rounding. Replicas of a model need the same one to stay
            equal, so it does not come from torch's generator.
        random_bits: as in `quantize`.

    Example:
        >>> layer = torch.nn.Linear(128, 4)
        >>> optimizer = fb.optim.Quantized(torch.optim.AdamW(layer.parameters()), state="e4m3:128")
        >>> layer(torch.randn(2, 128)).sum().backward()
        >>> optimizer.step()
        >>> print(optimizer.state[layer.weight]["exp_avg"].scheme)
        e4m3:128
    """

    __module__ = "fewbits.optim"

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        *,
        weights: SchemeLike | None = None,
        state: SchemeLike | Mapping[str, SchemeLike | None] | None = None,
        weight_rounding: str | None = None,
        state_rounding: str | Mapping[str, str | None] | None = None,
        seed: int = 0,
        random_bits: int = RANDOM_BITS,
    ) -> None:
        self._seed = _checked_seed(seed)
        schemes = {"weights": weights, "state": state, "random_bits": random_bits}
        roundings = {"weight_rounding": weight_rounding, "state_rounding": state_rounding}
        self._formats = checked(schemes | roundings)
        self.optimizer = optimizer
        # This sets up the hooks and the profiling, as Optimizer.__init__ would.
        super().__setstate__({})

    def __getattr__(self, name: str) -> Any:
        if name == "seed":
            return self._seed
        if name not in DEFAULTS:
            raise AttributeError(f"Quantized has no attribute {name!r}")
        value = self._formats.get(name, DEFAULTS[name])
        return types.MappingProxyType(value) if isinstance(value, dict) else value

    def __setattr__(self, name: str, value: object) -> None:
        if name == "state":
            raise AttributeError(
                "Quantized: the attribute state is the optimizer's own. To change its scheme, set "
                "group['state'] for each group of param_groups"
            )
        if name in DEFAULTS:
            formats = self._formats | checked({name: value})
            check_groups(self._groups(formats))
            self._formats = formats
        elif name == "seed":
            self._seed = _checked_seed(value)
            self._settle_groups()
            for group in self.param_groups:
                group[SEED].fill_(self._seed)
        elif name == "optimizer":
            super().__setattr__(name, _checked_optimizer(value))
            self._settle_groups()
            check_groups(self._groups(self._formats))
        else:
            super().__setattr__(name, value)

    @property
    def param_groups(self) -> list[Group]:  # type: ignore[override]
        return self.optimizer.param_groups

    @property
    def state(self) -> dict[torch.Tensor, Group]:  # type: ignore[override]
        return self.optimizer.state

    @property
    def defaults(self) -> Group:  # type: ignore[override]
        return self.optimizer.defaults

    def add_param_group(self, param_group: Group) -> None:
        """Adds a group of parameters, which may have its own value for each keyword but `seed`."""
        _check_no_seed(self.optimizer, param_group)
        self.optimizer.add_param_group(param_group | checked(param_group))
        self._settle_groups()
        check_groups(self._groups(self._formats))

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.optimizer.zero_grad(set_to_none)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Takes the wrapped optimizer's step, and then rounds the weights and packs the state.

        Args:
            closure: evaluates the model again and returns the loss, as in torch's optimizers.
        """
        return self._step(closure)

    def state_dict(self) -> StateDict:
        """Returns the state and the groups. Packed state stays packed, except in DTensors."""
        saved = super().state_dict()
        saved["state"] = {
            key: {name: dequantized(x) if is_dtensor(x) else x for name, x in entries.items()}
            if isinstance(entries, dict)
            else entries
            for key, entries in saved["state"].items()
        }
        return saved

    def load_state_dict(self, state_dict: StateDict) -> None:
        """Loads what `state_dict` returned, or the state dict of a plain optimizer."""
        own = [checked(group) for group in self.param_groups]
        for hook in self._optimizer_load_state_dict_pre_hooks.values():
            state_dict = hook(self, state_dict) or state_dict
        # Torch gives state the dtype of its parameter.
        stand_ins = placeholders(p for group in self.param_groups for p in group["params"])
        with standing_in(self.optimizer, stand_ins):
            self.optimizer.load_state_dict(state_dict)
        for group, formats in zip(self.param_groups, own, strict=True):
            group.update(formats | group)
        self._settle_groups()
        self._narrow_plain_state()
        for post_hook in self._optimizer_load_state_dict_post_hooks.values():
            post_hook(self)

    def _narrow_plain_state(self) -> None:
        """Gives the unpacked state of bfloat16 parameters that dtype again, after loading."""
        for group in self._groups(self._formats):
            for p in group["params"]:
                state = self.state.get(p, {}) if p.dtype == torch.bfloat16 else {}
                for name, x in state.items():
                    if _is_packable(x) and not is_packed(x) and not by_name(group["state"], name):
                        state[name] = x.to(p.dtype)

    def __getstate__(self) -> dict[str, object]:
        return {name: vars(self)[name] for name in ("optimizer", "_seed", "_formats")}

    def _settle_groups(self) -> None:
        """Checks each group's keywords, and puts its seed on the device of its parameters."""
        for group in self.param_groups:
            group.update(checked(group))
            device = group["params"][0].device if group["params"] else None
            # The seed is a tensor, so that each replay of a CUDA graph advances it.
            seed = torch.as_tensor(group.get(SEED, self._seed), dtype=torch.int64)
            group[SEED] = seed.to(device)

    def _groups(self, formats: Group) -> list[Group]:
        """Returns each group with a value for every keyword."""
        return [DEFAULTS | formats | group for group in self.param_groups]

    @torch.compiler.disable
    def _step(self, closure: Closure | None) -> torch.Tensor | float | None:
        self._settle_groups()
        groups = self._groups(self._formats)
        firsts = itertools.accumulate((len(group["params"]) for group in groups), initial=0)
        placed = list(zip(groups, firsts, strict=False))
        loss = None
        if any(map(_rounds, groups)) and _is_separable(self.optimizer):
            if closure is not None:
                with torch.enable_grad():
                    loss = closure()
            left = [
                _Entry(first + index, group, group["params"][index])
                for group, first in placed
                for index in step_fused(self.optimizer, group, first)
            ]
            # The optimizer steps even if nothing is left, since its scheduler watches for that.
            for piece in list(_pieces(left)) or [[]]:
                with self._holding_only(piece):
                    self._update(piece, None)
        else:
            entries = [
                _Entry(place, group, p)
                for group, first in placed
                for place, p in enumerate(group["params"], first)
            ]
            loss = self._update(entries, closure)
        for group in self.param_groups:
            group[SEED].add_(_SEED_STEP)
        for group in groups:
            self._check_names(group)
        return loss

    @contextlib.contextmanager
    def _holding_only(self, piece: list["_Entry"]) -> Iterator[None]:
        """Hides from the optimizer every parameter that is not in `piece`."""
        everything = [group["params"] for group in self.param_groups]
        try:
            for group, parameters in zip(self.param_groups, everything, strict=True):
                group["params"] = [p for _, owner, p in piece if owner["params"] is parameters]
            yield
        finally:
            for group, parameters in zip(self.param_groups, everything, strict=True):
                group["params"] = parameters

    def _update(
        self, entries: list["_Entry"], closure: Closure | None
    ) -> torch.Tensor | float | None:
        with torch.no_grad():
            stored = [self._unpack_state(entry) for entry in entries]
        loss, widened = step_on_copies(self.optimizer, [entry.p for entry in entries], closure)
        with torch.no_grad():
            for entry, old in zip(entries, stored, strict=True):
                if entry.p.grad is not None:
                    _round_weight(entry, widened.get(entry.p))
                self._pack_state(entry, old)
        return loss

    def _unpack_state(self, entry: "_Entry") -> dict[str, torch.Tensor]:
        """Gives the optimizer floats to work on, and returns the tensors that they replace."""
        state, is_narrow = self.state.get(entry.p, {}), entry.p.dtype in NARROW_FORMATS
        packed = {name: x for name, x in state.items() if is_packed(x)}
        dtype = torch.float32 if is_narrow else None
        state.update(
            {name: _laid_out_like(dequantized(x, dtype), entry.p) for name, x in packed.items()}
        )
        narrow = {
            name: x
            for name, x in state.items()
            if is_narrow and isinstance(x, torch.Tensor) and x.dtype in NARROW_FORMATS
        }
        state.update({name: _laid_out_like(x.float(), entry.p) for name, x in narrow.items()})
        rounded = [x for x in state if by_name(entry.group["state"], x) and _is_packable(state[x])]
        if any(
            rounding_of(entry.group["state_rounding"], name) == "stochastic" for name in rounded
        ):
            limit_first_moment(self.optimizer, entry.group, state)
        return packed | narrow

    def _pack_state(self, entry: "_Entry", stored: dict[str, torch.Tensor]) -> None:
        """Packs a parameter's state. It reuses the tensors in `stored`, as a CUDA graph needs."""
        state = self.state.get(entry.p, {})
        for slot, name in enumerate(sorted(state, key=str), 1):
            x, old, text = state[name], stored.get(name), by_name(entry.group["state"], name)
            if not _is_packable(x):
                continue
            rounding = rounding_of(entry.group["state_rounding"], name)
            options = entry.rounding_options(rounding, slot)
            if text:
                scheme = state_scheme(text, state, name, rounding)
                if rounding == "stochastic":
                    x, scales = above_zero(x, scheme, name)
                    options = {**options, **scales}
                packed = old if isinstance(old, QuantizedTensor) else None
                wanted = scheme, x.shape, x.dtype
                if packed is not None and (packed.scheme, packed.shape, packed.dtype) != wanted:
                    packed = None
                state[name] = quantize(x, scheme, out=packed, **options)
            elif entry.p.dtype == torch.bfloat16:
                # float16 has too little range, so the state of such a parameter stays float32.
                is_reusable = old is not None and not is_packed(old) and old.dtype == entry.p.dtype
                out = old if is_reusable else None
                state[name] = fake_quantize(x, "bf16", out=out, out_dtype=entry.p.dtype, **options)

    def _check_names(self, group: Group) -> None:
        """Refuses a dict of settings whose keys are not names of the optimizer's state."""
        for key in ("state", "state_rounding"):
            if not isinstance(given := group[key], dict):
                continue
            names = {name: None for p in group["params"] for name in self.state.get(p, {})}
            # One of torch's names may be for another kind of parameter, as Adafactor's are.
            is_misspelt = bool(given.keys() - names.keys() - KNOWN)
            if names and (is_misspelt or (key == "state" and given.keys().isdisjoint(names))):
                raise ValueError(
                    f"Quantized: {key} has entries for {list(given)}, but the optimizer's names "
                    f"are {list(names)}"
                )


class _RoundingOptions(Scales, total=False):
    rounding: str
    seed: torch.Tensor
    offset: int
    random_bits: int


class _Entry(NamedTuple):
    """A parameter, with its group and its index among all the parameters."""

    place: int
    group: Group
    p: torch.Tensor

    def rounding_options(self, rounding: str, slot: int) -> _RoundingOptions:
        """Returns the keywords of `quantize` for one of this parameter's tensors."""
        if rounding != "stochastic":
            return {"rounding": rounding}
        return {
            "rounding": rounding,
            "seed": self.group[SEED].to(self.p.device),
            "offset": stream_of(self.place, slot),
            "random_bits": self.group["random_bits"],
        }


def _checked_optimizer(optimizer: object) -> torch.optim.Optimizer:
    if not isinstance(optimizer, torch.optim.Optimizer) or isinstance(optimizer, Quantized):
        raise TypeError(
            f"Quantized: optimizer is a {type(optimizer).__name__}; it must be one of torch's "
            "kind, such as torch.optim.AdamW(model.parameters())"
        )
    for group in optimizer.param_groups:
        _check_no_seed(optimizer, group)
    return optimizer


def _check_no_seed(optimizer: torch.optim.Optimizer, group: Group) -> None:
    # Another library's optimizer may have a seed of its own.
    if "seed" in group and is_from_torch(optimizer):
        raise ValueError("Quantized: a group has a seed, but one serves them all: give it as seed=")


def _checked_seed(seed: object) -> int:
    """Checks a seed, and returns the int64 that has its bits."""
    return (integer(seed, "Quantized: seed", -(2**63), 2**64 - 1) + 2**63) % 2**64 - 2**63


def _round_weight(entry: _Entry, widened: torch.Tensor | None) -> None:
    """Rounds a parameter in place. For a 16-bit one, `widened` has its new float32 values."""
    own, text = entry.p.detach(), entry.group["weights"]
    x, slot = own if widened is None else widened, 0
    rounding = rounding_of(entry.group["weight_rounding"])
    if text and (widened is None or text != NARROW_FORMATS[own.dtype]):
        scheme, options = weight_scheme(text, x, rounding), entry.rounding_options(rounding, slot)
        is_inexact = widened is not None and scheme.block is not None and rounding == "stochastic"
        exact = (
            _before_narrowing(own, weight_scheme(text, x, "nearest_even")) if is_inexact else None
        )
        if exact is not None:
            # The error of the 16-bit dtype is not an update, so it is kept out of the rounding.
            x.sub_(own).add_(exact)
        fake_quantize(x, scheme, overflow=PROPAGATE, out=x, **options)
        if exact is not None:
            x.sub_(exact).add_(own)
        slot = STREAMS_OF_PARAMETER - 1
    if widened is not None:
        options = entry.rounding_options(rounding, slot)
        fake_quantize(x, NARROW_FORMATS[own.dtype], overflow="special", out=own, **options)


def _before_narrowing(weight: torch.Tensor, scheme: Scheme) -> torch.Tensor:
    """Returns the scheme's values that a 16-bit weight stands for, where it is that near to one."""
    values, limits = weight.float(), torch.finfo(weight.dtype)
    nearest = fake_quantize(values, scheme)
    reach = 2 * limits.eps * values.abs().clamp_min(limits.smallest_normal)
    return torch.where((nearest - values).abs() <= reach, nearest, values)


def _laid_out_like(x: torch.Tensor, p: torch.Tensor) -> torch.Tensor:
    """Returns state with its parameter's placements and strides, which optimizers assume."""
    if is_dtensor(x) and is_dtensor(p) and x.shape == p.shape:
        x = placed_like(p, x)
    if x.shape != p.shape or x.stride() == p.stride():
        return x
    return torch.empty_like(p, dtype=x.dtype).copy_(x)


def _is_packable(x: object) -> bool:
    if not isinstance(x, torch.Tensor):
        return False
    return x.dtype in FLOAT_DTYPES and x.dim() > 0 and x.layout == torch.strided


def _rounds(group: Group) -> bool:
    has_scheme = bool(group["state"] or group["weights"])
    return has_scheme or any(p.dtype in NARROW_FORMATS for p in group["params"])


def _is_separable(optimizer: torch.optim.Optimizer) -> bool:
    """Says whether a step for some parameters and one for the rest make a step for them all."""
    has_hooks = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
    is_joint = isinstance(optimizer, torch.optim.LBFGS)
    return is_from_torch(optimizer) and not has_hooks and not is_joint


def _pieces(entries: list[_Entry]) -> Iterator[list[_Entry]]:
    piece, elements = [], 0
    for entry in entries:
        piece.append(entry)
        elements += entry.p.numel()
        if elements >= _ELEMENTS_AT_ONCE:
            yield piece
            piece, elements = [], 0
    if piece:
        yield piece
