"""Facts about a graph of Dynamo's that its nodes and their examples show."""
