"""`verify`, `watch`, `record` and `stats` do not say that all is well where it is not."""

import copy
import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import since
from torch import nn

import compat
from compat.backend import wrap
from compat.errors import CompatError, CompatWarning
from compat.testing import record, verify


def refuses(gm, examples):
    raise NotImplementedError("an operator is not in the table")


def run_net(backend):
    torch.compile(nn.Sequential(nn.Linear(4, 4)), backend=wrap(backend))(torch.ones(4))


def test_verify_fails_if_the_backend_refused_the_graph_under_suppress_errors(tmp_path):
    with record(tmp_path / "net.json"):
        run_net("eager")
    with (
        torch._dynamo.config.patch(suppress_errors=True),
        pytest.raises(AssertionError, match="not in the table"),
        verify(tmp_path / "net.json"),
    ):
        run_net(refuses)


def test_watch_tells_of_a_graph_that_the_backend_refused():
    with torch._dynamo.config.patch(suppress_errors=True), compat.watch() as report:
        run_net(refuses)
    assert "NotImplementedError" in str(report)


def test_watch_tells_of_a_function_that_dynamo_has_given_up():
    compiled = torch.compile(lambda x: x.sin(), backend=wrap("eager"), dynamic=False)
    with compat.watch() as report:
        for rows in range(1, 13):
            compiled(torch.ones(rows))
    assert "limit" in str(report)


@since(4)
def test_a_newer_torch_does_not_record_over_2_3s_file(tmp_path):
    file = tmp_path / "net.json"
    with record(file):
        run_net("eager")
    file.write_text(json.dumps({**json.loads(file.read_text()), "torch": "2.3.1"}))
    with pytest.raises(CompatError, match="delete the file"), record(file):
        run_net("eager")
    assert json.loads(file.read_text())["torch"] == "2.3.1"


@since(4)
@torch.no_grad()
def test_stats_count_without_a_reset():
    model, x = nn.Sequential(nn.Linear(4, 4)), torch.ones(4)
    compiled = torch.compile(model, backend=wrap(lambda gm, examples: copy.deepcopy(gm).forward))
    before = compat.stats()
    for _ in range(3):
        compiled(x)
    assert compat.stats().compilations == before.compilations + 1
    assert compat.stats().calls_without_backend == before.calls_without_backend
    with pytest.warns(CompatWarning, match="keeps being updated"):
        for _ in range(10):
            model[0].bias.add_(1)
            compiled(x)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(torch.no_grad()(compiled), [x] * 8))
    counts = [
        stats.calls_without_backend.get("changing-weights", 0) for stats in (before, compat.stats())
    ]
    assert counts[1] - counts[0] == 16
