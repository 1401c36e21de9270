"""Call the backend, and keep its code for each model that one of Dynamo's traces serves."""
