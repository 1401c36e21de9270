"""Import timm 1.0.7, diffusers, MONAI and kornia on every torch, at the versions in tox.ini."""

import importlib.util
import sys
import types

import torch

import compat


class Absent(types.ModuleType):
    """Stands in for torchvision, whose builds are each tied to one torch. No program uses it."""

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        if name == "InterpolationMode":
            modes = ["NEAREST", "BILINEAR", "BICUBIC", "BOX", "HAMMING", "LANCZOS"]
            return types.SimpleNamespace(**{mode: mode for mode in modes})
        return type(name, (torch.nn.Module,), {})


def _import_timm():
    parts = ["ops", "ops.misc", "transforms", "transforms.functional", "datasets", "models"]
    names = ["torchvision", *(f"torchvision.{p}" for p in [*parts, "models.feature_extraction"])]
    for name in names:
        sys.modules[name] = Absent(name)
        parent, _, child = name.rpartition(".")
        if parent:
            setattr(sys.modules[parent], child, sys.modules[name])
    try:
        return importlib.import_module("timm")
    finally:
        for name in names:
            del sys.modules[name]


if not hasattr(torch.jit, "interface"):  # These decorate classes with it.
    compat.redirect_imports(*filter(importlib.util.find_spec, ("timm", "monai")))
timm = _import_timm()
diffusers, kornia, monai = map(importlib.import_module, ("diffusers", "kornia", "monai"))
