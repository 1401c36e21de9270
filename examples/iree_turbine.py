"""iree-turbine 2.3.0 bakes in the first value of a float that arrives as a tensor.

pip install 'numpy<2' iree-turbine==2.3.0 iree-compiler==20240410.859 iree-runtime==20240410.859
"""

import torch
from small_models import AttentionBlock, scale

from compat.backend import turbine_cpu

if __name__ == "__main__":
    scaled = torch.compile(scale, backend=turbine_cpu)
    print(f"1 * s = {[scaled(torch.ones(2), s)[0].item() for s in (1.5, 2.5, 3.5)]}")
    model, x = AttentionBlock().eval(), torch.randn(2, 4, 8)
    with torch.no_grad():
        error = (torch.compile(model, backend=turbine_cpu)(x) - model(x)).abs().max()
    print(f"attention block: largest error {error:.1e}")
