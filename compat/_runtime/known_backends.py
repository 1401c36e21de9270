"""What is known of published backends, from reading their source."""

from __future__ import annotations

from typing import NamedTuple

from .._dynamo import registry


class Vendor(NamedTuple):
    """The defaults of `wrap` for one package's backends."""

    reads_graph: bool = False
    isolate: bool = False
    # It lowers with AOTAutograd, and still computes wrong numbers from Dynamo's float inputs.
    misreads_floats: bool = False
    # With this option of `torch.compile`, it is right only for this torch's own graphs.
    bare_option: str = ""
    # It comes with torch, and so neither runs the graph on real tensors nor caches by its text.
    is_torchs_own: bool = False


# By the name under which each is imported, which only turbine has changed in its later releases.
# The comment has the release that was read.
VENDORS = {
    "hidet": Vendor(reads_graph=True),  # 0.4.1
    "iree.turbine": Vendor(reads_graph=True, misreads_floats=True),  # iree-turbine 2.9.0
    "intel_npu_acceleration_library": Vendor(reads_graph=True),  # 1.3.0
    # 2024.2. It traces in a FakeTensorMode of its own, which clashes with Dynamo's.
    "openvino": Vendor(reads_graph=True, isolate=True, bare_option="model_caching"),
    "shark_turbine": Vendor(reads_graph=True, misreads_floats=True),  # iree-turbine 2.3.0
    "torch_migraphx": Vendor(reads_graph=True),  # 1.1
    "torch_tensorrt": Vendor(reads_graph=True),  # 2.3.0
    "torch_ttnn": Vendor(reads_graph=True),  # 0.5.6
    "zentorch": Vendor(reads_graph=True),  # 4.2.0
}


def vendor_of(backend: object) -> Vendor:
    """Return what is known of a backend, by the package that defines it or its compilers."""
    if compilers := registry.compilers_of(backend):
        first, *others = map(vendor_of, compilers)
        return first if all(other.reads_graph for other in others) else Vendor()
    if registry.is_torchs_own(backend):
        return Vendor(reads_graph=True, is_torchs_own=True)
    return _listed(backend)


def _listed(backend: object) -> Vendor:
    module = registry.defining_modules(backend)[0]
    packages = (name for name in VENDORS if f"{module}.".startswith(f"{name}."))
    return VENDORS.get(next(packages, ""), Vendor())
