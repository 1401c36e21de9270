"""All that is known about a graph before the options are looked at."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from torch import fx

from .._base.function import TracedFunction
from .._base.paths import AccessPath, Key
from .._dynamo.examples import Dimension
from .._dynamo.frame import Frame
from .._dynamo.inputs import GraphInput
from .._dynamo.modules import Modules
from .._dynamo.sources import Locator
from .._records import Input
from .declaration import Declaration
from .layers.matching import Matcher
from .layers.regions import Region
from .walk.result import WalkResult


@dataclass(frozen=True, eq=False)
class AnalysedInput(GraphInput):
    # The access path by which torch 2.3 first reached the value.
    path: AccessPath | None
    # 2.3 did not pass it, because it belongs to a module or has a static address.
    is_owned: bool
    # It belongs to a module, and the compiled code or FSDP replaces it at each call.
    is_replaced: bool
    record: Input
    # For a size, its name on 2.3.
    size_name: str | None


@dataclass(frozen=True)
class WalkedFrame:
    """Dynamo's frame, and what following its bytecode has shown."""

    frame: Frame
    walk: WalkResult
    modules: Modules
    # The nodes of each inlined layer. None if finding them has failed.
    regions: list[Region] | None
    matcher: Matcher


@dataclass(frozen=True)
class Analysis:
    gm: fx.GraphModule
    locate: Locator
    declaration: Declaration
    function: TracedFunction
    inputs: tuple[AnalysedInput, ...]
    # The last of those, which torch 2.3 passed and Dynamo does not. Their nodes are not in `gm`.
    restored: tuple[AnalysedInput, ...]
    # Further ones that 2.3 passed, and that compat cannot pass.
    missing: tuple[Key, ...]
    # Every value in the order in which torch 2.3 realised it, with its access path.
    reference_order: tuple[Key, ...]
    paths: Mapping[Key, AccessPath]
    # The symbols of each tensor and integer, and those of them that had none on 2.3.
    dimensions: Mapping[Key, list[Dimension]]
    static_keys: frozenset[Key]
    # None on torch 2.3, and where Dynamo is not the caller.
    walked: WalkedFrame | None

    @property
    def is_whole(self) -> bool:
        """Tell whether this is Dynamo's whole graph, and not a part or a copy of it."""
        return self.walked is not None and self.walked.frame.graph is self.gm.graph

    @property
    def guardable(self) -> WalkedFrame | None:
        """Return `walked` if guards can still be added, or None, as under `aot_compile`."""
        return self.walked if self.walked and self.walked.frame.output else None
