"""What the shim gains: a six-layer conv-bn net on OpenVINO, here and on torch 2.3.1.

    python benchmarks/openvino_gain.py PYTHON_WITH_TORCH_2_3_1

Both interpreters need openvino==2024.2.0 and numpy<2. The workers take turns.
"""

import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

ROUNDS, CALLS, BATCHES = 150, 20, (1, 8)
# Shows how much of the time goes to Dynamo's checks of the layers, which 2.3 did not make.
UNGUARDED = "wrapped, no module guards"


def work(how, batch):
    """Time CALLS calls for each line on standard input."""
    import openvino.torch  # noqa: F401
    import torch

    sys.path.insert(0, str(Path(__file__).parent.parent / "examples"))
    from small_models import conv_bn

    backend, options = "openvino", None
    if how != "bare":
        from openvino_backend import backend
    if how == UNGUARDED:
        options = {"guard_filter_fn": torch.compiler.skip_guard_on_all_nn_modules_unsafe}
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    compiled = torch.compile(conv_bn(6, 32), backend=backend, options=options)
    x = torch.randn(batch, 3, 56, 56)
    for _ in range(CALLS):
        compiled(x)
    print(torch.__version__, flush=True)
    for _ in sys.stdin:
        start = time.perf_counter()
        for _ in range(CALLS):
            compiled(x)
        print((time.perf_counter() - start) / CALLS * 1e3, flush=True)


def main(reference, batch):
    def start(python, how):
        env = os.environ | {"OPENVINO_TELEMETRY_OPTOUT": "1"}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        command = [python, __file__, "--work", how, str(batch)]
        worker = subprocess.Popen(command, env=env, text=True, **pipes)
        return f"torch {worker.stdout.readline().strip()}, {how}", worker

    def measure(worker):
        time.sleep(0.05)  # The last worker's threads spin for a while.
        print(file=worker.stdin, flush=True)
        return float(worker.stdout.readline())

    workers = [
        start(reference, "bare"),
        *(start(sys.executable, how) for how in ("bare", "wrapped", UNGUARDED)),
    ]
    rounds = [[measure(worker) for _, worker in workers] for _ in range(ROUNDS)]
    for column, (name, worker) in enumerate(workers):
        worker.communicate()
        milliseconds = statistics.median(times[column] for times in rounds)
        ratio = statistics.median(times[column] / times[0] for times in rounds)
        print(f"{name:48}{milliseconds:7.2f} ms{ratio:7.2f} of the reference")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--work"]:
        work(sys.argv[2], int(sys.argv[3]))
    elif len(sys.argv) == 2:
        for batch in BATCHES:
            print(f"batch of {batch}")
            main(sys.argv[1], batch)
    else:
        sys.exit(__doc__)
