"""Ask about the state of CUDA without initialising it."""

from __future__ import annotations

import torch


def is_capturing_cuda_graph() -> bool:
    return bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())
