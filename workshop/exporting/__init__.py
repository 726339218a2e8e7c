"""export.py: writing models and drafters for other runtimes."""
