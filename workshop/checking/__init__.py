"""What check.py does: a model's invariants, walking every random branch, and the statistical test."""
