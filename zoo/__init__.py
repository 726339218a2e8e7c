"""Other people's architectures and weight layouts."""
