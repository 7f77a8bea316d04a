"""Says which layers share an input.

Inference engines such as vLLM join those layers into one matrix, which has one global scale.
"""

import re
from collections.abc import Callable, Iterable, Mapping

import torch

from ..._formats import Scheme
from .._layers import kinds
from .patterns import layer_name
from .weights import Weight

# The last parts of the names of layers that one parent calls with the same input.
_FAMILIES = (
    ("q_proj", "k_proj", "v_proj"),
    ("query", "key", "value"),
    ("wq", "wk", "wv"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("wi_0", "wi_1"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("wq_a", "wkv_a_with_mqa"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
)
_FAMILY_OF = {member: family for family in _FAMILIES for member in family}
# The queries of cross-attention come from another sequence than its keys and values.
_CROSS_QUERY = re.compile(r"(cross_?att[^.]*|encoder_attn|attn2)\.(self\.)?(q_proj|query|wq)$")


def sibling_groups(names: Iterable[str]) -> list[list[str]]:
    """Returns the groups of two or more of `names`, of layers or weights, that share an input."""
    groups: dict[tuple[str, tuple[str, ...]], list[str]] = {}
    for name in names:
        parent, _, member = layer_name(name).rpartition(".")
        if member in _FAMILY_OF and not _CROSS_QUERY.search(layer_name(name)):
            groups.setdefault((parent, _FAMILY_OF[member]), []).append(name)
    return [group for group in groups.values() if len(group) > 1]


def free_to_share(chosen: Iterable[tuple[Weight, Scheme]]) -> dict[str, Scheme]:
    """Leaves out each weight that has trained in its scheme, and so keeps its own global scale."""

    def has_trained(weight: Weight, scheme: Scheme) -> bool:
        settings = (site.training_settings for site in weight.sites)
        return any(each and each.keywords["weights"] == str(scheme) for each in settings)

    return {weight.name: scheme for weight, scheme in chosen if not has_trained(weight, scheme)}


def sharing_global_scales(schemes: Mapping[str, Scheme]) -> dict[str, list[str]]:
    """Returns the group of each weight that shares its global scale.

    A shared scale comes from the weights' ends, which a rotation changes, so those do not share.
    """
    return {
        name: group
        for scheme in dict.fromkeys(schemes.values())
        if scheme.global_scale and not scheme.rotation
        for group in sibling_groups(name for name in schemes if schemes[name] == scheme)
        for name in group
    }


def global_scales(
    schemes: Mapping[str, Scheme], ends_of: Callable[[str], torch.Tensor]
) -> Callable[[str], torch.Tensor | None]:
    """Returns a function for the global scale that a weight shares with its siblings, if any."""
    group_of = sharing_global_scales(schemes)

    def scale_of(name: str) -> torch.Tensor | None:
        if name not in group_of:
            return None
        return kinds.shared_global_scale([ends_of(each) for each in group_of[name]], schemes[name])

    return scale_of
