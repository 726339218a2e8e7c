"""distill.py: training a drafter against a frozen model."""
