"""Runs a large model without holding its weights or their gradients in fp64. docs/checkpoints.md has the method."""
