"""From an analysis and the options to a plan: the layout, the guards and the problems."""
