"""Live reports of what backends receive, for `watch`, `explain`, recordings and the logger."""
