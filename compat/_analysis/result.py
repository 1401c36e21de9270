"""All that is known about a graph before the options are looked at."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from torch import fx

from .._base.paths import AccessPath, Key
from .._dynamo.examples import Dimension
from .._dynamo.frame import Frame
from .._dynamo.inputs import GraphInput
from .._dynamo.modules import Modules
from .._dynamo.sources import Locator
from .._layers.matching import Matcher
from .._layers.regions import Region
from .._records import Input
from .._walk.result import WalkResult
from .declaration import Declaration
from .function import TracedFunction


@dataclass(frozen=True, eq=False)
class AnalysedInput(GraphInput):
    # The way by which 2.3 first reached it.
    path: AccessPath | None
    # 2.3 did not pass it, because it belongs to a module or has a static address.
    owned: bool
    record: Input
    # For a size, its name on 2.3.
    size_name: str | None


@dataclass(frozen=True)
class Layers:
    """The inlined layers of a graph, and the means to find their calls."""

    modules: Modules
    regions: list[Region]
    matcher: Matcher


@dataclass(frozen=True)
class Analysis:
    gm: fx.GraphModule
    frame: Frame | None
    locate: Locator
    declaration: Declaration
    function: TracedFunction
    inputs: tuple[AnalysedInput, ...]
    # Every value in the order that 2.3 met it, and the way by which it did.
    sequence: tuple[Key, ...]
    paths: Mapping[Key, AccessPath]
    # The symbols of each tensor and integer, and those of them that had none on 2.3.
    dimensions: Mapping[Key, list[Dimension]]
    static: frozenset[Key]
    # Both are None where Dynamo's own graph is 2.3's, or there is no frame to walk.
    walk: WalkResult | None
    layers: Layers | None

    @property
    def is_whole(self) -> bool:
        """It is the graph that the walk followed, not a part or a copy of that."""
        return self.frame is not None and self.frame.graph is self.gm.graph

    @property
    def can_guard(self) -> bool:
        return bool(self.frame and self.frame.output and self.walk)
