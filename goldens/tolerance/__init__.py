"""Every tolerance: one formula, and one table of its constants."""
