"""Have Dynamo call a backend again, for a graph that it has already traced."""
