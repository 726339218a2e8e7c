"""Faster ways to run a model than decoding/engine.py, and choosing among them."""
