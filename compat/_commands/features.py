"""Try each of compat's features on the installed torch. A function raises if its feature fails."""

from __future__ import annotations

import copy
import importlib
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor, fx, nn

from .. import aot, redirect_imports, testing, watch
from .._base.code import Code
from .._dynamo.release import RELEASE
from ..backend import wrap


class Gated(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.fc = nn.Linear(4, 4)

    def forward(self, x: Tensor, y: Tensor, gate: Tensor) -> Tensor:
        scale = gate
        result: Tensor = self.fc(torch.sub(x, y)) * scale
        return result


def _arguments(rows: int = 2) -> list[Tensor]:
    return [torch.randn(rows, 4), torch.randn(1, 4), torch.randn(4)]


def _expect(found: object, expected: object) -> None:
    if found != expected:
        raise AssertionError(f"expected {expected}, and got {found}")


def _graphs(*calls: tuple[Code, Sequence[object]], dynamic: bool | None = None) -> list[fx.Graph]:
    """Make these calls on one wrapped backend, check their results, and return its graphs."""
    graphs = []

    @wrap(strict=True)
    def backend(gm: fx.GraphModule, example_inputs: object) -> Code:
        graphs.append(gm.graph)
        return gm.forward

    for function, args in calls:
        compiled = torch.compile(function, backend=backend, dynamic=dynamic)
        torch.testing.assert_close(compiled(*args), function(*args))
    return graphs


def _targets(graph: fx.Graph, op: str) -> list[object]:
    return [node.target for node in graph.nodes if node.op == op]


def _order_of_inputs() -> None:
    def reordered(x: Tensor, y: Tensor, gate: Tensor) -> Tensor:
        scale = gate
        return torch.sub(x, y) * scale

    (graph,) = _graphs((reordered, _arguments()))
    _expect(_targets(graph, "placeholder"), ["L_gate_", "L_x_", "L_y_"])


def _order_of_outputs() -> None:
    def stores(x: Tensor, log: dict[str, Tensor]) -> Tensor:
        log["sine"] = x.sin()
        return x.cos()

    (graph,) = _graphs((stores, [torch.ones(2), {}]))
    _expect([node.target for node in list(graph.nodes)[-1].all_input_nodes], ["cos", "sin"])


def _layers() -> None:
    (graph,) = _graphs((Gated(), _arguments()))
    _expect(_targets(graph, "call_module"), ["L__self___fc"])
    _expect(len(_targets(graph, "placeholder")), 3)


def _further_models() -> None:
    _expect(len(_graphs((Gated(), _arguments()), (Gated(), _arguments()))), 2)


def _floats() -> None:
    def scaled(x: Tensor, scale: float) -> Tensor:
        return x * scale

    graphs = _graphs(*((scaled, [torch.ones(2), scale]) for scale in (1.5, 2.5, 3.5)))
    _expect([_targets(graph, "placeholder") for graph in graphs], [["L_x_"]] * 3)


def _dynamic_sizes() -> None:
    def mean(x: Tensor) -> Tensor:
        return x.sum() / x.size(0)

    (graph,) = _graphs((mean, [torch.ones(3)]), (mean, [torch.ones(5)]), dynamic=True)
    _expect(_targets(graph, "call_method"), ["sum", "size"])


def _updated_weights() -> None:
    model = Gated()
    args = _arguments()
    backend = wrap(lambda gm, example_inputs: copy.deepcopy(gm).forward, strict=True)
    compiled = torch.compile(model, backend=backend)
    for _ in range(2):
        torch.testing.assert_close(compiled(*args), model(*args))
        model.load_state_dict(Gated().state_dict())


def _aten_graphs() -> None:
    operators: set[object] = set()

    def compiler(gm: fx.GraphModule, example_inputs: object) -> Code:
        operators.update(map(str, _targets(gm.graph, "call_function")))
        boxed: Code = aot.make_boxed_func(gm.forward)
        return boxed

    def program(x: Tensor) -> Tensor:
        return nn.functional.silu(x @ x[0]).sum()

    x = torch.randn(2, 4, 4, requires_grad=True)
    for partition in (aot.default_partition, aot.min_cut_rematerialization_partition):
        backend = wrap(aot.aot_autograd(fw_compiler=compiler, partition_fn=partition), strict=True)
        results = torch.compile(program, backend=backend)(x), program(x)
        torch.testing.assert_close(*(torch.autograd.grad(result, x) for result in results))
    _expect(operators & {"aten.silu_backward.default", "aten._unsafe_view.default"}, set())


def _recordings() -> None:
    with tempfile.TemporaryDirectory() as folder:
        for block in (testing.record, testing.verify):
            with block(Path(folder, "recording.json")), watch() as report:
                _graphs((Gated(), _arguments()))
            _expect([graph.order for graph in report.graphs], ["derived"])


def _redirected_imports() -> None:
    name = "compat_probe_of_redirected_imports"
    with tempfile.TemporaryDirectory() as folder:
        source = "from torch._decomp import get_decompositions\n"
        Path(folder, f"{name}.py").write_text(source, "utf-8")
        sys.path.append(folder)
        try:
            redirect_imports(name)
            table = importlib.import_module(name).get_decompositions(
                [torch.ops.aten.select_scatter]
            )
        finally:
            sys.path.remove(folder)
    _expect(table, {})  # torch 2.3 had no decomposition of it.


FEATURES: dict[str, Callable[[], None]] = {
    "the order of inputs": _order_of_inputs,
    "the order of outputs": _order_of_outputs,
    "layers and weights": _layers,
    "further models": _further_models,
    "floats as constants": _floats,
    "dynamic sizes": _dynamic_sizes,
    "updates of copied weights": _updated_weights,
    "compat.aot": _aten_graphs,
    "watch, record and verify": _recordings,
    "redirect_imports": _redirected_imports,
}
if RELEASE.is_reference:  # There compat passes the backend's code on as it is.
    del FEATURES["updates of copied weights"]
