"""What all the specialisations of one trace share."""

from __future__ import annotations

import functools
from dataclasses import dataclass

from torch import fx

from .._dynamo.saved_inputs import SavedInputs
from .._dynamo.stub import TraceSettings
from .._rewrite.layout import Layout
from .copies import GraphFacts
from .model import ModelFinder


@dataclass(frozen=True)
class SharedTrace:
    """One graph of Dynamo's, with all that is needed to compile it again. It holds no model."""

    gm: fx.GraphModule
    layout: Layout
    finder: ModelFinder
    settings: TraceSettings
    inputs: SavedInputs
    # The backend uses AOTAutograd. Any other may take a float input for a constant.
    takes_floats: bool

    @functools.cached_property
    def facts(self) -> GraphFacts:
        return GraphFacts.of(self.gm, self.layout)
