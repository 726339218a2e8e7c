"""The parts around the two loops in generate.py: probabilities, randomness, text, more rules and drafters."""
