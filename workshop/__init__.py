"""All that a reader of model.py, generate.py and train.py never needs: other models, fast engines and the tools."""
