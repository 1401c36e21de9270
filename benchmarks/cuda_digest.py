"""The time to compare a model's weights on a GPU, over that of reading as many bytes once."""

import statistics
import time

import torch

from compat._runtime.weights.digest import Snapshot

# The width and the number of a transformer's blocks.
MODELS = {
    "MiniLM": (384, 6),
    "GPT-2": (768, 12),
    "1.2 billion": (2048, 24),
    "6 billion": (4096, 32),
}


def seconds_of(work):
    times = []
    for _ in range(50):
        torch.cuda.synchronize()
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def measure(width, blocks):
    """Return the weights' bytes, and the seconds to compare them and to add up one such tensor."""
    block = [(3 * width, width), (width, width), (4 * width, width), (width, 4 * width)]
    shapes = [(30_000, width), *[*block, *[(width,)] * 8] * blocks]
    weights = {str(n): torch.randn(shape, device="cuda").half() for n, shape in enumerate(shapes)}
    size = sum(weight.nbytes for weight in weights.values())
    snapshot = Snapshot(weights)
    whole = torch.zeros(size // 4, device="cuda")
    assert not snapshot.updated()
    return size, seconds_of(snapshot.updated), seconds_of(lambda: whole.sum().item())


if __name__ == "__main__":
    print(torch.cuda.get_device_name(), torch.__version__)
    for name, sizes in MODELS.items():
        size, comparing, reading = measure(*sizes)
        times = f"{comparing * 1e3:7.3f} ms, one read {reading * 1e3:7.3f} ms"
        print(f"{name:12}{size / 2**20:7.0f} MiB{times}{comparing / reading:6.2f}")
