"""What all the specialisations of one trace share."""

from __future__ import annotations

from dataclasses import dataclass

from torch import fx

from .._dynamo.saved_inputs import SavedInputs
from .._dynamo.stub import TraceSettings
from .._rewrite.layout import Layout
from .model import ModelFinder


@dataclass(frozen=True)
class SharedTrace:
    """One graph of Dynamo's, with all that is needed to compile it again."""

    gm: fx.GraphModule
    layout: Layout
    finder: ModelFinder
    settings: TraceSettings
    inputs: SavedInputs
    # The backend uses AOTAutograd. Any other may take a float input for a constant.
    takes_floats: bool
