"""What train.py and distill.py share, and what would crowd them: optimiser, processes, saving, logs."""
