"""Give the compilers behind AOTAutograd the ATen graphs that torch 2.3 gave them."""
