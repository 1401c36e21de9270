"""What all the specialisations of one trace share."""

from __future__ import annotations

from dataclasses import dataclass

from torch import fx

from .._base.changes import ChangeHistory
from .._dynamo.stub.function import TraceSettings
from .._dynamo.stub.saved_inputs import SavedInputs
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
    # That of the traced function, which its other traces share.
    history: ChangeHistory
