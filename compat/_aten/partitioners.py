"""Choose between 2.3's partitioners and this torch's, for one joint graph."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from torch import fx

from .._base.code import accepted_keywords
from .._dynamo.aten import aot_autograd
from .._dynamo.aten.aot_autograd import Partitioned
from .._dynamo.release import RELEASE
from . import joint as joint_graphs
from . import partition

Keywords = Mapping[str, Any]


def default(joint: fx.GraphModule, inputs: object, keywords: Keywords) -> Partitioned:
    """Split the joint graph so that nothing is computed twice, unless the user has asked for it."""
    count = keywords["num_fwd_outputs"]
    if aot_autograd.has_checkpoints(joint):
        return min_cut(joint, inputs, keywords)
    if RELEASE.is_reference or not partition.is_plain(joint, count):
        return _by_torch("default_partition", joint, inputs, keywords)
    return partition.split(joint, partition.saved_by_default(joint.graph, count), count)


def min_cut(joint: fx.GraphModule, inputs: object, keywords: Keywords) -> Partitioned:
    """Split the joint graph so that little is saved."""
    count = keywords["num_fwd_outputs"]
    if RELEASE.is_reference or not partition.is_plain(joint, count) or _needs_torchs_min_cut(joint):
        return _by_torch("min_cut_rematerialization_partition", joint, inputs, keywords)
    joint.graph.eliminate_dead_code()
    if aot_autograd.merges_equal_nodes():
        joint_graphs.merge_equal_nodes(joint, count)
    saved = partition.saved_by_min_cut(
        joint.graph, count, keywords["compiler"], keywords["recomputable_ops"]
    )
    return partition.split(joint, saved, count)


def _needs_torchs_min_cut(joint: fx.GraphModule) -> bool:
    """Tell whether a setting is for this torch's min-cut, or written inputs cannot be told."""
    is_described = aot_autograd.describes_outputs(joint.graph)
    hides_writes = joint.meta.get(joint_graphs.WRITES_ARGUMENTS, False) and not is_described
    return hides_writes or aot_autograd.has_later_settings(joint)


def _by_torch(name: str, joint: fx.GraphModule, inputs: object, keywords: Keywords) -> Partitioned:
    aot_autograd.convert_numeric_tags(joint)
    function: Callable[..., Partitioned] = aot_autograd.torch_function(name)
    return function(joint, inputs, **accepted_keywords(function, keywords))
