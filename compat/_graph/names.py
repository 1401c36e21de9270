"""torch 2.3's names for placeholders, layers and attributes."""

from __future__ import annotations

import itertools
import re
from collections.abc import Container
from typing import Any

from torch import fx

from .._dynamo.regions import module_id
from .._paths import Path
from .layout import Layout


def placeholder_name(path: Path) -> str:
    """`L['xs'][0]` gives `L_xs_0_`."""
    return re.sub("[^a-zA-Z0-9]+", "_", path.source())


def member_name(path: Path) -> str:
    """`L['self'].blocks[0].fc` gives `L__self___blocks_0_fc`, and `L['model']` gives `model`."""
    if path.base and path.step in ("child", "entry"):
        text = f"{member_name(path.base)}_{path.key}"
    else:
        text = str(path.key[0]) if path.step == "sliced" else path.source()
        text = text.removesuffix("._orig_mod")
        if text[:2] in ("L[", "G[") and text.endswith("]"):
            text = text[2:-1].removeprefix("'").removesuffix("'")
    text = re.sub("[^a-zA-Z0-9]", "_", re.sub(r"\[([0-9]+)]", r"_\1", text))
    return text if text[:1].isalpha() else f"sub{text}"


def unused(name: str, taken: Container[str]) -> str:
    candidates = itertools.chain([name], (f"{name}_{n}" for n in itertools.count()))
    return next(candidate for candidate in candidates if candidate not in taken)


class Members:
    """The layers and tensors that the new module gains, each under one name."""

    def __init__(self, gm: fx.GraphModule) -> None:
        self.added: dict[str, tuple[Any, Any]] = {}
        self._names: dict[int, str] = {}
        # A variable may be called `graph` or `forward`.
        self._taken = set(dir(gm))
        self._gm = gm

    def existing(self, node: fx.Node) -> Any:
        """What a `get_attr` node of the old module reads."""
        return getattr(self._gm, str(node.target), None) if node.op == "get_attr" else None

    def replace(self, node: fx.Node, value: Any) -> None:
        """Point a `get_attr` node at a new value. Other nodes may still read the old one."""
        readers = [n for n in node.graph.nodes if n.op == "get_attr" and n.target == node.target]
        if len(readers) > 1:
            node.target = unused(str(node.target), self._taken)
            self._taken.add(node.target)
        self.added[str(node.target)] = value, None

    def add(self, identity: int, value: Any, source: Any, path: Path) -> str:
        if identity not in self._names:
            name = self._names[identity] = unused(member_name(path), self._taken)
            self._taken.add(name)
            self.added[name] = value, source
        return self._names[identity]


def restore_module_stacks(graph: fx.Graph, layout: Layout) -> None:
    """Key `nn_module_stack` by the modules' names again, where it is keyed by their ids."""
    spelled: dict[str, tuple[str, str]] = {}
    for node in graph.nodes if layout.modules else ():
        stack = {}
        for key, (source, cls) in node.meta.get("nn_module_stack", {}).items():
            if key not in spelled:
                path = layout.modules.get(module_id(key))
                spelled[key] = (member_name(path), path.source()) if path else (key, source)
            stack[spelled[key][0]] = spelled[key][1], cls
        if stack:
            node.meta["nn_module_stack"] = stack
