"""Cases whose subject is a training loop."""
