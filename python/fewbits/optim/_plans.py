"""Decides whether a parameter's step can be fused, and how each of its tensors is then held."""

import functools
import math
from typing import NamedTuple

import torch

from .._expressions import traced
from .._formats import Scheme, scheme as parse
from .._quant import PROPAGATE, Packing, checked_recipe, compiled, eager, packing_of
from .._quant.updates import Form, Update, run_in, update_of
from .._tensor import fake_quantize
from ._float32 import NARROW_FORMATS
from ._formulas import Formula
from ._moments import SECOND_MOMENTS
from ._settings import Group, by_name, rounding_of, state_scheme, weight_scheme

# The parameters of one batch share their launches.
Batch = tuple[Update, torch.device]
_DTYPES = (torch.float32, *NARROW_FORMATS)


class Settings(NamedTuple):
    """Holds all of a group that a plan depends on. Each tuple has an entry for each state."""

    formula: Formula
    number_count: int
    weights: str | None
    weight_rounding: str
    state: tuple[str | None, ...]
    state_rounding: tuple[str, ...]
    random_bits: int

    @staticmethod
    def of(group: Group, formula: Formula, number_count: int) -> "Settings":
        return Settings(
            formula,
            number_count,
            group["weights"],
            rounding_of(group["weight_rounding"]),
            tuple([by_name(group["state"], name) for name in formula.names]),
            tuple([rounding_of(group["state_rounding"], name) for name in formula.names]),
            group["random_bits"],
        )


class State(NamedTuple):
    name: str
    form: Form
    packing: Packing | None


class Plan:
    """Holds every decision for the parameters of one shape, dtype and device."""

    def __init__(
        self,
        settings: Settings,
        shape: torch.Size,
        weight: Form,
        states: tuple[State, ...],
        gradient: torch.dtype,
        device: torch.device,
    ) -> None:
        self.states = states
        self.results = (weight, *(state.form for state in states))
        self._settings, self._gradient, self._device = settings, Form(gradient), device
        self.batch = self.batch_from([state.form for state in states])
        has_rows = any(form.run for form in self.results) or any(
            state.packing.pads_rows for state in states if state.packing
        )
        self.rows = math.prod(shape[:-1]) if has_rows else 1
        self.length = shape[-1] if has_rows else math.prod(shape)

    def batch_from(self, states: list[Form]) -> Batch:
        """Returns the batch of a parameter whose state is read in those forms."""
        read = [form if form.is_packed else Form(form.dtype) for form in (self.results[0], *states)]
        texts = _texts_of(self._settings.formula, self._settings.number_count)
        return update_of(*texts, (*read, self._gradient), self.results), self._device


class Planner:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.plan = functools.lru_cache(maxsize=1024)(self._plan)

    def _plan(
        self, shape: torch.Size, dtype: torch.dtype, gradient: torch.dtype, device: torch.device
    ) -> Plan | None:
        if not eager.has_kernels(torch.empty(0, device=device)):
            return None
        if not shape or 0 in shape or dtype not in _DTYPES or gradient not in _DTYPES:
            return None
        outline = torch.empty(shape, dtype=dtype, device="meta")
        weight = self._weight(outline)
        found = [self._state(index, outline) for index in range(len(self._settings.state))]
        states = tuple(filter(None, found))
        if weight is None or len(states) < len(found):
            return None
        plan = Plan(self._settings, shape, weight, states, gradient, device)
        # A GPU counts the pieces of the padded rows in 31 bits.
        fits = plan.rows * math.ceil(plan.length / 8) < 2**31
        return plan if fits and any(form.recipe for form in plan.results) else None

    def _weight(self, p: torch.Tensor) -> Form | None:
        text, rounding = self._settings.weights, self._settings.weight_rounding
        if own := NARROW_FORMATS.get(p.dtype):
            rounds_once = text in (None, own)
            return self._form(p, parse(own), rounding, "special") if rounds_once else None
        if text is None:
            return Form(p.dtype)
        return self._form(p, weight_scheme(text, p, rounding), rounding, PROPAGATE)

    def _state(self, index: int, p: torch.Tensor) -> State | None:
        settings, names = self._settings, self._settings.formula.names
        name, text, rounding = names[index], settings.state[index], settings.state_rounding[index]
        if text is None:
            is_narrow = p.dtype == torch.bfloat16
            form = self._form(p, parse("bf16"), rounding) if is_narrow else Form(torch.float32)
            return form and State(name, form, None)
        scheme = state_scheme(text, dict.fromkeys(names, p), name, rounding)
        if (form := self._form(p, scheme, rounding, function="quantize")) is None:
            return None
        least = _least_positive(scheme) if name in SECOND_MOMENTS else 0.0
        form = form._replace(dtype=torch.float32, is_packed=True, least=least)
        return State(name, form, packing_of(scheme, p.shape, range(p.dim())))

    def _form(
        self,
        p: torch.Tensor,
        scheme: Scheme,
        rounding: str,
        overflow: str | None = None,
        function: str = "fake_quantize",
    ) -> Form | None:
        run = run_in(packing_of(scheme, p.shape, range(p.dim())))
        if run is None or rounding != "stochastic":
            return None
        bits = self._settings.random_bits
        recipe = checked_recipe(function, scheme, rounding, overflow, bits, has_scale=False)
        return None if recipe.element.needs_double else Form(p.dtype, recipe, run=run)


planner_of = functools.lru_cache(maxsize=256)(Planner)


@functools.cache
def _texts_of(formula: Formula, number_count: int) -> tuple[str, str]:
    coefficients = traced(formula.coefficients, 1 + number_count)
    count = len(formula.names) + 2 + len(compiled(coefficients).program.results)
    return traced(formula.step, count), coefficients


def _least_positive(scheme: Scheme) -> float:
    tiny = torch.ones(1, dtype=torch.int32, device="cpu").view(torch.float32)
    least = fake_quantize(tiny, Scheme(scheme.element), rounding="up", out_dtype=torch.float64)
    return least.item()
