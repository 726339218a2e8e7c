"""Holding an answer to a JSON schema, a regular expression or any grammar, by way of llguidance."""
