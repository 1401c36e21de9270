"""Which memory a graph changes in place, and which of it the caller can reach."""

from __future__ import annotations

import operator
from collections.abc import Iterator

from torch import fx

from . import release
from .examples import example_of, storages, was_written
from .operators import OUT_OF_PLACE, SET_GRAD_ENABLED, qualified_name, written_operands

_RESHAPING = {"unsqueeze_", "squeeze_", "t_", "transpose_", "swapaxes_", "swapdims_"}
_RESHAPING |= {"resize_", "resize_as_", "as_strided_", "set_", "shallow_copy_data_"}
_ASSIGNMENTS = (operator.setitem, *OUT_OF_PLACE)
_ACTING = (".register_hook", ".print", "._print")
_PURE_MODULES = ("torch.", "operator.", "math.", "getattr", "builtins.")
_TORCHS_OPERATORS = ("torch.ops.aten.", "torch.ops.prims.", "torch.ops.higher_order.")


class Effects:
    def __init__(self, graph: fx.Graph) -> None:
        # The ids of the storages that the graph writes into, and of its inputs' and outputs'.
        self.written: set[int] = set()
        self.shared: set[int] = set()
        # The ids of the examples whose shape changes. Such an example has only the last one.
        self.reshaped: set[int] = set()
        for node in graph.nodes:
            if was_written(example_of(node)):
                self.written |= storages(example_of(node))
            if node.op in ("placeholder", "get_attr"):
                self.shared |= storages(example_of(node))
            elif node.op == "output":
                self.shared |= storages([example_of(output) for output in node.all_input_nodes])
            else:
                self._note_call(node)

    def _note_call(self, node: fx.Node) -> None:
        """Note what the call changes. A version counter misses some, as `.data` has its own."""
        name = qualified_name(node).removesuffix(".default").rpartition(".")[2]
        changed: list[fx.Node] = []
        out = node.kwargs.get("out")
        fx.map_arg(out, changed.append)
        # From torch 2.8, Dynamo breaks the graph at a call that resizes its only `out`.
        reshaped = [] if isinstance(out, fx.Node) and release.since(8) else list(changed)
        if name in _RESHAPING:
            changed += node.all_input_nodes[:1]
            reshaped += node.all_input_nodes[:1]
        self.reshaped.update(id(example_of(operand)) for operand in reshaped)
        is_in_place = name.endswith("_") and not name.endswith("__") and name not in ("and_", "or_")
        is_assignment = node.op == "call_function" and node.target in _ASSIGNMENTS
        changed += written_operands(node)
        if is_in_place or is_assignment or name == "__setitem__" or node.kwargs.get("inplace"):
            fx.map_arg(node.args[:1], changed.append)
        elif name in ("batch_norm", "instance_norm") and _updates_statistics(node):
            fx.map_arg((node.args[1:3], node.kwargs.get("running_mean")), changed.append)
            fx.map_arg(node.kwargs.get("running_var"), changed.append)
        self.written |= storages([example_of(operand) for operand in changed])


def _updates_statistics(node: fx.Node) -> bool:
    flags = [node.kwargs.get("training"), node.kwargs.get("use_input_stats"), *node.args[5:6]]
    return any(flag is True for flag in flags)


def has_hidden_effects(gm: fx.GraphModule) -> bool:
    """Tell whether the graph prints, adds a hook, or calls code that is not torch's."""
    if any(qualified_name(node).removesuffix(".default").endswith(_ACTING) for node in _calls(gm)):
        return True
    names = (qualified_name(node) for node in _calls(gm) if node.op == "call_function")
    return any(
        not name.startswith(_PURE_MODULES)
        or (name.startswith("torch.ops.") and not name.startswith(_TORCHS_OPERATORS))
        for name in names
    )


def enables_gradients(gm: fx.GraphModule) -> bool:
    """Tell whether the graph records gradients even if it is called under `no_grad`."""
    switches = (node for node in _calls(gm) if qualified_name(node) == SET_GRAD_ENABLED)
    return any(node.args != (False,) for node in switches)


def _calls(gm: fx.GraphModule) -> Iterator[fx.Node]:
    """Yield the calls of functions and methods in the graph and its subgraphs."""
    for part in gm.modules():
        nodes = part.graph.nodes if isinstance(part, fx.GraphModule) else ()
        yield from (node for node in nodes if node.op in ("call_function", "call_method"))
