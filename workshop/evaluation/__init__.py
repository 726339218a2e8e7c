"""The parts of evaluate.py: prompt sets, scoring and the report."""
