"""Computes a layer of experts: it gathers rows, runs both products, and takes the weighted sum.

An eager call is limited by the host, so `fused` makes the fewest launches. `composed` has torch's
operators around bare products. Autograd follows those without repeating a product, and a compiler
fuses them itself.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F

from ...._ops import multiply
from ...._tensor import QuantizedTensor, structure
from ..inputs import InputQuantizer
from ..policy import Policy
from .gates import Columns, Gate
from .projection import Projection
from .routing import MANY_TOKENS, Routing


class Update(NamedTuple):
    """An adapter's addition to a stacked weight, which is `scaling * left @ right`."""

    left: torch.Tensor
    right: torch.Tensor
    scaling: float

    def product(
        self, rows: torch.Tensor, offsets: torch.Tensor, is_transposed: bool
    ) -> torch.Tensor:
        """Multiplies the rows by one factor at a time, so that no whole weight is made."""
        for factor in (self.left, self.right) if is_transposed else (self.right, self.left):
            weight = (factor.mT if is_transposed else factor).to(rows.dtype).contiguous()
            rows = multiply(*Projection(weight, None, False, None).whole(rows, offsets))
        return rows * self.scaling


class Stage(NamedTuple):
    """One of the two products, with the policy that must see its rows first, if any."""

    projection: Projection
    policy: Policy | None
    updates: Sequence[Update] = ()  # Only `composed` adds these.

    def rows(self, rows: torch.Tensor, routing: Routing) -> torch.Tensor:
        """Returns sorted rows as the product takes them."""
        policy = self.policy
        if policy is None:
            return rows
        if policy.observer is None:
            return policy.input(rows, None)
        # Calibration finds the padding by each token's place.
        for slot in routing.by_token(rows).unbind(1):
            policy.observer(slot, None)
        return rows


class Parts(NamedTuple):
    """What one call reads of its layer."""

    experts: int
    up: Stage
    down: Stage
    activation: Callable[[torch.Tensor], torch.Tensor]  # It takes the whole first product.
    norm: Callable[[torch.Tensor, torch.Tensor], torch.Tensor] | None


def fused(
    parts: Parts, gate: Gate | None, x: torch.Tensor, routing: Routing, weights: torch.Tensor
) -> torch.Tensor:
    """Serves a call that needs no derivative, and that nothing traces."""
    up, down = parts.up.projection, parts.down.projection
    rows = parts.up.rows(_gathered(x, routing, up.quantizer), routing)
    if gate and takes_pairs(x) and up.can_pair(x, gate):
        offsets, of_halves = routing.offsets_with_halves(parts.experts)
        hidden = multiply(*up.paired(rows, of_halves, gate.text))
    else:
        offsets = routing.offsets(parts.experts)
        if gate and gate.columns is Columns.WHOLE:
            hidden = multiply(*up.whole(rows, offsets, gate.text))
        else:
            hidden = (gate.applied if gate else parts.activation)(
                multiply(*up.whole(rows, offsets))
            )
    hidden = parts.down.rows(hidden, routing)
    if parts.norm is not None:
        return _combined(parts, multiply(*down.whole(hidden, offsets)), routing, weights, x.dtype)
    factors = weights.take(routing.order).unsqueeze(1)
    return routing.summed(multiply(*down.weighted(hidden, offsets, factors)), x.dtype)


def takes_pairs(x: torch.Tensor) -> bool:
    """Says whether x's device has kernels for two weights at once."""
    return x.is_cuda


def _gathered(x: torch.Tensor, routing: Routing, quantizer: InputQuantizer | None) -> torch.Tensor:
    """Quantizes many tokens first, so that each is rounded once and fewer bytes are moved."""
    if quantizer is None or routing.tokens < MANY_TOKENS or not _rounds_rows_alike(quantizer):
        return routing.gathered(x)
    codes = quantizer.quantized(x.contiguous(), None, as_codes=True)
    assert isinstance(codes, QuantizedTensor)
    return structure.take_indices(codes, 0, routing.sources())


def _rounds_rows_alike(quantizer: InputQuantizer) -> bool:
    """Says whether a row's codes stay the same if the rows are repeated and reordered."""
    scheme = quantizer.scheme
    if not scheme._is_simple or scheme.along != -1:
        return False
    if scheme.block == "tensor":
        return scheme.rule != "mse"
    return scheme.block in (None, "row") or isinstance(scheme.block, int)


def composed(
    parts: Parts, x: torch.Tensor, routing: Routing, weights: torch.Tensor
) -> torch.Tensor:
    """Serves any call."""
    offsets = routing.offsets(parts.experts)

    def product(stage: Stage, rows: torch.Tensor) -> torch.Tensor:
        # A grouped product's own bias has no derivative.
        bare = stage.projection._replace(bias=None)
        y, bias = multiply(*bare.whole(stage.rows(rows, routing), offsets)), stage.projection.bias
        for update in stage.updates:
            y = y + update.product(rows, offsets, bare.is_transposed)
        return y if bias is None else biased(y, bias, routing.experts)

    hidden = parts.activation(product(parts.up, routing.permuted(x)))
    return _combined(parts, product(parts.down, hidden), routing, weights, x.dtype)


def _combined(
    parts: Parts, y: torch.Tensor, routing: Routing, weights: torch.Tensor, dtype: torch.dtype
) -> torch.Tensor:
    """Returns the weighted sum of each token's results, after any norm of them."""
    if parts.norm is not None:
        y = within_groups(parts.norm, y, routing.experts, parts.experts)
    if routing.tokens == 1:
        # Its sum may take the sorted rows, which spares the kernels that put them back.
        return (y * weights.t().index_select(0, routing.order)).sum(0, keepdim=True).to(dtype)
    return (routing.by_token(y) * weights.unsqueeze(2)).sum(1).to(dtype)


def biased(y: torch.Tensor, bias: torch.Tensor, experts: torch.Tensor) -> torch.Tensor:
    # Unlike that of indexing, an embedding's gradient is added in a fixed order.
    return within_groups(
        lambda y, ids: (y + F.embedding(ids, bias)).to(y.dtype), y, experts, bias.shape[0]
    )


def within_groups(
    function: Callable[[torch.Tensor, torch.Tensor], torch.Tensor],
    y: torch.Tensor,
    experts: torch.Tensor,
    count: int,
) -> torch.Tensor:
    """Applies a function of the rows and their experts' ids. Rows after all groups become zeros."""
    y = function(y, experts.clamp(max=count - 1))
    return y.masked_fill((experts >= count).unsqueeze(1), 0)
