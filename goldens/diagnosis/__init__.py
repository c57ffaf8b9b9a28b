"""Explains a failure: math or precision, in which module, and on which line."""
