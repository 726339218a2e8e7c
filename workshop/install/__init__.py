"""Building the `flashmini` package out of the checkout."""
