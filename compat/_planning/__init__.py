"""From a graph and the options to a layout."""
