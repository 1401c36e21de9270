"""What the shim gains: a six-layer conv-bn net on OpenVINO, here and on torch 2.3.1.

    python benchmarks/openvino_gain.py PYTHON_WITH_TORCH_2_3_1

Both interpreters need openvino==2024.2.0 and numpy<2. The three workers take turns.
"""

import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

ROUNDS, CALLS = 60, 30


def work(wrapped):
    """Time CALLS calls for each line on standard input."""
    import openvino.torch  # noqa: F401
    import torch

    sys.path.insert(0, str(Path(__file__).parent.parent / "examples"))
    from nets import conv_bn

    backend = "openvino"
    if wrapped:
        from openvino_backend import backend
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    compiled, x = torch.compile(conv_bn(6, 32), backend=backend), torch.randn(1, 3, 56, 56)
    for _ in range(CALLS):
        compiled(x)
    print(torch.__version__, flush=True)
    for _ in sys.stdin:
        start = time.perf_counter()
        for _ in range(CALLS):
            compiled(x)
        print((time.perf_counter() - start) / CALLS * 1e3, flush=True)


def main(reference):
    def start(python, how):
        env = os.environ | {"OPENVINO_TELEMETRY_OPTOUT": "1"}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        worker = subprocess.Popen([python, __file__, "--work", how], env=env, text=True, **pipes)
        return f"torch {worker.stdout.readline().strip()}, {how}", worker

    def measure(worker):
        time.sleep(0.05)  # The last worker's threads spin for a while.
        print(file=worker.stdin, flush=True)
        return float(worker.stdout.readline())

    workers = [
        start(reference, "bare"),
        *(start(sys.executable, how) for how in ("bare", "wrapped")),
    ]
    rounds = [[measure(worker) for _, worker in workers] for _ in range(ROUNDS)]
    for column, (name, worker) in enumerate(workers):
        worker.communicate()
        milliseconds = statistics.median(times[column] for times in rounds)
        ratio = statistics.median(times[column] / times[0] for times in rounds)
        print(f"{name:32}{milliseconds:7.2f} ms{ratio:7.2f} of the reference")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--work"]:
        work(sys.argv[2] == "wrapped")
    elif len(sys.argv) == 2:
        main(sys.argv[1])
    else:
        sys.exit(__doc__)
