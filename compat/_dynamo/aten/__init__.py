"""The private API below Dynamo: ATen graphs, AOTAutograd and inductor."""
