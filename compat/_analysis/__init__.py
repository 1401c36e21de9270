"""From Dynamo's graph and frame to an `Analysis`: what each input was to torch 2.3."""
