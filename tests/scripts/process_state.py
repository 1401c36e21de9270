"""Print which process-wide state each use of compat has changed, beyond what torch itself does."""

import gc
import json
import logging
import os
import signal
import sys
import threading
import warnings

import torch
import torch._dynamo


def state():
    dynamo = torch._dynamo
    floats = getattr(dynamo.symbolic_convert, "TensorifyState", None)
    logger = logging.getLogger("torch._dynamo.convert_frame")
    allowed = dynamo.trace_rules._allowed_callable_ids
    return {
        "gc.callbacks": list(gc.callbacks),
        "collector": (gc.isenabled(), gc.get_threshold()),
        "sys.meta_path": list(sys.meta_path),
        "sys.path": list(sys.path),
        "sys.excepthook": sys.excepthook,
        "os.environ": dict(os.environ),
        "recursion limit": sys.getrecursionlimit(),
        "tracing": (sys.gettrace(), sys.getprofile()),
        "signals": [signal.getsignal(number) for number in signal.valid_signals()],
        "threads": threading.active_count(),
        "warnings": list(warnings.filters),
        "random numbers": torch.get_rng_state().tolist(),
        "allow_in_graph": set(allowed() or allowed.function_ids),
        "bytecode hook": list(dynamo.convert_frame._bytecode_hooks.values()),
        "registry": dict(dynamo.backends.registry._COMPILER_FNS),
        "floats": floats and set(floats.force_specializations),
        "logger": (logger.level, list(logger.filters)),
    }


def work(backend):
    torch.compiler.reset()
    for model in MODELS:
        for _ in range(3):
            torch.compile(model, backend=backend, dynamic=True)(torch.ones(3, 4))


def importing():
    import compat.aot
    import compat.backend
    import compat.testing  # noqa: F401


def wrapping():
    from compat.backend import wrap

    work(wrap("aot_eager"))
    work(wrap(lambda gm, examples: lambda *args: gm(*args)))


def watching():
    import compat

    with compat.watch():
        wrapping()


def redirecting():
    import compat

    compat.redirect_imports("hypothesis")


MODELS = [torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.LeakyReLU(0.5)) for _ in range(2)]
work("aot_eager")
work("eager")
changes = {}
for use in (importing, wrapping, watching, redirecting):
    before = state()
    use()
    changes[use.__name__] = sorted(name for name, value in state().items() if value != before[name])
print(json.dumps(changes))
