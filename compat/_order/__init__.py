"""From a graph's inputs to their order: the bytecode walk, signature order and pins."""
