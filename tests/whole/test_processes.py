"""What takes a process of its own: distributed training, saved code, and crashes."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import ROOT, TORCH, python, since

pytestmark = pytest.mark.slow
SCRIPTS = ROOT / "tests" / "scripts"
STORED = ROOT / "tests" / "stored"


def both_ranks(kind, tmp_path):
    def run(rank):
        output = python(
            SCRIPTS / "distributed.py", kind, rank, tmp_path / "store", GLOO_SOCKET_IFNAME="lo"
        )
        return json.loads(output.splitlines()[-1])

    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(run, range(2)))


def test_ddp_with_its_graph_splitter(tmp_path):
    # Three parts, each with two inputs and three layers, as on 2.3.1.
    assert both_ranks("ddp", tmp_path) == [[[2, 3]] * 3] * 2


@since(7)
def test_fsdp2(tmp_path):
    first, second = both_ranks("fsdp", tmp_path)
    # FSDP's hooks break the graph around each block, whose weight and bias are inputs.
    assert first == second
    assert {tuple(graph) for graph in first} == {(3, 0)}


@since(4)  # 2.3 itself overlooks the replaced layer.
def test_deleting_models_does_not_corrupt_memory():
    # With this setting, glibc overwrites freed memory, so that a later use crashes.
    assert python(SCRIPTS / "many_instances.py", MALLOC_PERTURB_="165").strip() == "survived"


@since(9)
def test_precompile_caching(tmp_path):
    for _ in range(2):
        output = python(
            SCRIPTS / "precompile.py", "cache", "-", TORCHINDUCTOR_CACHE_DIR=str(tmp_path)
        )
        assert output.splitlines()[-1] == "right"


@since(10)
def test_aot_compile(tmp_path):
    saving, loading = (
        python(SCRIPTS / "precompile.py", a, tmp_path / "code") for a in ("save", "load")
    )
    assert saving.splitlines()[0] == "['L_y_', 'L_x_']"
    assert saving.splitlines()[-1] == loading.strip() == "right"


@pytest.mark.parametrize(
    "folder",
    [STORED, STORED / "1.1.0", STORED / "1.3.0", STORED / "1.4.0"],
    ids=["1.0.0", "1.1.0", "1.3.0", "1.4.0"],
)
def test_code_that_an_earlier_release_saved_still_runs(folder):
    if not (folder / f"aot-compile-torch-2.{TORCH[1]}.bin").exists():
        pytest.skip("that release saved no code on this torch")
    assert python(SCRIPTS / "stored.py", "load", folder).strip() == "right"
