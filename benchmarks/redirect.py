"""What `redirect_imports` adds to the time that a vendor's package takes to import.

    python benchmarks/redirect.py openvino openvino.torch

Each import is in a new process, after Dynamo and `compat.backend`, which both sides need.
"""

import subprocess
import sys

from overhead import alternate

SCRIPT = """
import time, torch._dynamo, compat, compat.backend
start = time.perf_counter()
if {redirects}:
    compat.redirect_imports({package!r})
import {module}
print(time.perf_counter() - start)
"""


def main(package, module):
    def measure(redirects):
        script = SCRIPT.format(redirects=redirects, package=package, module=module)
        done = subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)
        return float(done.stdout.splitlines()[-1])

    seconds, ratio = alternate(measure, rounds=11)
    print(f"{module}: {seconds:.2f} s, redirected over plain {ratio:.3f}")


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) == 3 else sys.exit(__doc__)
