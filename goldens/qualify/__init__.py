"""Tests goldens itself on a device."""
