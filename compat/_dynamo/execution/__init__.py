"""Run torch code on fake or meta tensors, and see which operators it dispatches."""
