"""The backend's code for each model and each float that one of Dynamo's traces serves."""
