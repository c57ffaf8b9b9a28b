"""The test frameworks: the TestCase, discovery and fixtures."""
