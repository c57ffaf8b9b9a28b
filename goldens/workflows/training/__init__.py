"""Records and checks the cases that have a training loop."""
