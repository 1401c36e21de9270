"""`verify` fails on what a backend can see and on nothing else, and says what to do."""

import json

import pytest
import torch
from support import Spy, check, since, tensors
from torch import nn

from compat.backend import wrap
from compat.errors import OptionError
from compat.testing import record, verify

SOURCE = """\
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale, self.shift = nn.Parameter(torch.randn(4)), nn.Parameter(torch.randn(4))

    def forward(self, x):
        y = self.scale * (x + self.shift)
        z = y.sin()
        return z.cos(), y
"""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "net.json"


@pytest.fixture
def run(tmp_path):
    """Runs the model, with each text in its source replaced by the next."""

    def run(*edit, backend=None, **options):
        folder = tmp_path / str(len(list(tmp_path.iterdir())))
        folder.mkdir()
        (file := folder / "model.py").write_text(SOURCE.replace(*edit) if edit else SOURCE)
        scope = {"torch": torch, "nn": nn, "__name__": __name__}
        exec(compile(file.read_text(), file, "exec"), scope)
        check(scope["Net"](), wrap(backend or Spy(), **options), *tensors(1))

    return run


@pytest.fixture
def recorded(path, run):
    with record(path):
        run()
    return path


def failure(path, work, **options):
    with pytest.raises(AssertionError) as caught, verify(path, **options):
        work()
    assert len(str(caught.value).splitlines()) < 20
    return str(caught.value)


def edit_file(path, change):
    document = json.loads(path.read_text())
    change(document, document["graphs"][0])
    path.write_text(json.dumps(document))


SWAP = "self.scale * (x + self.shift)", "(x + self.shift) * self.scale"
EDITS = {
    "new since the recording: .tanh, 1 use, first at model.py line 8": ("y.sin", "y.tanh"),
    "weights 0 and 1 changed places": SWAP,
    "output 1 came from operator.mul #1 and comes from .sin #1": (", y\n", ", z\n"),
    "there were 2 outputs and are 1": (", y\n", "\n"),
    "the same operators come in another order": (
        "sin()\n        return z.cos",
        "cos()\n        return z.sin",
    ),
}


@pytest.mark.parametrize("sentence", EDITS)
def test_a_change_to_the_code_is_named(recorded, run, sentence):
    message = failure(recorded, lambda: run(*EDITS[sentence]))
    assert f"Net.forward: {sentence}" in message
    assert "Your code has changed since the recording (Net.forward)" in message


def test_a_change_in_torch_is_told_apart(recorded, run):
    def as_if_older(document, graph):
        document["torch"] = "2.0.1"
        graph["operators"] = [one for one in graph["operators"] if one["name"] != ".sin"]

    edit_file(recorded, as_if_older)
    message = failure(recorded, run)
    assert "new since the recording: .sin" in message
    assert "the cause is torch" in message
    assert "record it again" not in message


def test_a_difference_can_be_accepted_and_the_others_still_count(recorded, run):
    with verify(recorded, accept=["weights"]):
        run(*SWAP)
    with verify(recorded, accept=[".tanh", ".sin"]):
        run("y.sin", "y.tanh")
    assert ".exp" in failure(recorded, lambda: run("y.sin", "y.exp"), accept=[".tanh", ".sin"])
    with pytest.raises(OptionError, match="must list names"), verify(recorded, accept=[3]):
        pass


def test_a_pin_replays_the_order_of_weights(recorded, run, spy):
    run(*SWAP, backend=spy, pins=recorded, strict=True)
    names = [name for name, _ in spy.graphs[0].named_parameters()]
    assert names == spy.targets("get_attr") == ["L__self___scale", "L__self___shift"]


def test_reading_a_size_is_no_difference(path):
    def step(ids, past):
        return torch.cat([past, ids + past.size(0)])

    def work():
        for length in (2, 3):
            check(step, wrap(Spy()), torch.ones(1), torch.ones(length))

    def as_the_first_release_wrote_it(document, _):
        document["version"] = 1
        for graph in document["graphs"]:
            graph["first_use"].reverse()

    with record(path):
        work()
    edit_file(path, as_the_first_release_wrote_it)
    with verify(path):
        work()


@pytest.mark.parametrize("spelling", [".logits", "['logits']"])
def test_both_spellings_of_a_field_in_an_old_file_match(path, spelling):
    def fn(output, x):
        return x - output["logits"]

    args = {"logits": torch.ones(2)}, torch.ones(2)
    with record(path):
        check(fn, wrap(Spy()), *args)
    path.write_text(path.read_text().replace("['logits']", spelling))
    with verify(path):
        check(fn, wrap(Spy(), pins=path, strict=True), *args)


def test_a_graph_with_one_input_has_no_stale_pin(recorded, run, spy):
    run("x", "renamed", backend=spy, pins=recorded, strict=True)
    assert spy.names == ["L_renamed_"]


@since(4)
@pytest.mark.slow
def test_a_deep_model_has_a_short_file_and_a_small_diff(path):
    def lines(activation):
        layers = [nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.ReLU()) for _ in range(24)]
        layers[10][2] = activation
        with record(path):
            check(nn.Sequential(*layers), wrap(Spy()), *tensors(1))
        return path.read_text().splitlines()

    before, after = lines(nn.ReLU()), lines(nn.Tanh())
    assert len(before) < 160
    assert sum(old != new for old, new in zip(before, after, strict=True)) == 1


def test_a_lost_number_is_named_by_its_position(recorded, run):
    edit_file(recorded, lambda _, graph: graph["outputs"].insert(1, "a number"))
    assert "lost outputs: a number (output 1, after .cos #1)" in failure(recorded, run)


def test_a_method_that_torch_has_moved_is_paired(path):
    def run():
        layer = nn.Linear(4, 4)
        optimizer = torch.optim.SGD(layer.parameters())
        layer(torch.ones(4)).sum().backward()
        torch.compile(lambda: optimizer.step(), backend=wrap("eager"))()

    with record(path):
        run()
    edit_file(path, lambda _, graph: graph.update(function="Old.step", module="torch.optim.old"))
    with verify(path):
        run()
    edit_file(path, lambda _, graph: graph["operators"].append({"name": ".tan", "uses": 1}))
    assert "SGD.step (recorded as Old.step): gone since the recording: .tan" in failure(path, run)
    with verify(path, accept=["graphs"]):
        run()


def test_a_renamed_class_of_the_users_is_not_paired(recorded, run):
    edit_file(recorded, lambda _, graph: graph.update(function="Old.forward"))
    assert "Old.forward: a graph is missing" in failure(recorded, run)
