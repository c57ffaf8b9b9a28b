"""Judges a training loop, one optimiser step after another."""
