"""Work out what torch 2.3 would have made of a frame, above all the order of its inputs."""
