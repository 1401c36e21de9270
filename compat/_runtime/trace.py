"""What all the specialisations of one trace share."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from torch import fx

from .._base.changes import ChangeHistory
from .._dynamo.stub.function import TraceSettings
from .._dynamo.stub.saved_inputs import SavedInputs
from .._rewrite.layout import Layout
from .model import ModelFinder
from .weights.facts import GraphFacts


class SharedTrace:
    """One graph of Dynamo's, with all that is needed to compile it again."""

    def __init__(
        self,
        gm: fx.GraphModule,
        layout: Layout,
        examples: Sequence[object],
        finder: ModelFinder,
        settings: TraceSettings,
        history: ChangeHistory,
    ) -> None:
        """Take the graph while Dynamo is compiling it. The `history` is that of its function."""
        self.gm = gm
        self.layout = layout
        self.inputs = SavedInputs(layout.all_placeholders(gm), examples)
        self.finder = finder
        self.settings = settings
        self.history = history

    @functools.cached_property
    def facts(self) -> GraphFacts:
        """Return what the graph does with its weights and arguments."""
        return GraphFacts(self.gm, self.layout)
