"""Find a layer's nodes, match them to a call of it, and prove that the two are the same."""
