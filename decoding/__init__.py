"""What a round of generate.py touches: the engine, the history, probabilities, randomness, rules and the pace."""
