"""What the shim gains: a six-layer conv-bn net on OpenVINO, here and on torch 2.3.1.

    python benchmarks/openvino_gain.py PYTHON_WITH_TORCH_2_3_1 [BATCH]

Both interpreters need openvino==2024.2.0 and numpy<2. The workers take turns.
"""

import os
import sys
from pathlib import Path

from turns import serve, take_turns

ROUNDS, CALLS = 150, 20
# Shows how much of the time goes to Dynamo's checks of the layers, which 2.3 did not make.
UNGUARDED = "wrapped, no module guards"
HOWS = ("bare", "wrapped", UNGUARDED)


def work(how, batch):
    os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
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
    serve(lambda: compiled(x), CALLS)


def main(reference, batch="1"):
    workers = [(reference, "bare"), *((sys.executable, how) for how in HOWS)]
    commands = [[python, __file__, "--work", how, batch] for python, how in workers]
    # The last worker's threads spin for a while, hence the pause.
    figures = take_turns(commands, ROUNDS, pause=0.05)
    for name, (seconds, ratio) in zip(["torch 2.3.1", *HOWS], figures, strict=True):
        print(f"{name:30}{seconds * 1e3:7.2f} ms{ratio:7.2f} of the reference")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--work"]:
        work(sys.argv[2], int(sys.argv[3]))
    elif len(sys.argv) in (2, 3):
        main(*sys.argv[1:])
    else:
        sys.exit(__doc__)
