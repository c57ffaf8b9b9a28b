"""The test classes that users derive from, and what they declare."""
