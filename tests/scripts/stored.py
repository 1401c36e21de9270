"""`stored.py save|load FOLDER`: compiled code that one release saves and another loads.

The files in tests/stored were saved by earlier releases. Never save them again.
"""

import sys
from pathlib import Path

import torch

from compat.backend import wrap


def fn(x, y):
    kept = y
    return x.sin() - kept


action, folder = sys.argv[1:]
args = torch.tensor([5.0]), torch.tensor([1.0])
file = Path(folder, f"aot-compile-torch-{torch.__version__.rpartition('.')[0]}.bin")
torch._dynamo.config.enable_aot_compile = True
if action == "save":
    compiled = torch.compile(fn, backend=wrap("aot_eager"), fullgraph=True)
    compiled.aot_compile((args, {})).save_compiled_function(str(file))
with file.open("rb") as saved:
    torch.testing.assert_close(torch.compiler.load_compiled_function(saved)(*args), fn(*args))
print("right")
