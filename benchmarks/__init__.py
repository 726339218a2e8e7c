"""Measurements. Run each from the project's folder, as `python -m benchmarks.NAME`, on an idle machine."""
