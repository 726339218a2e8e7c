"""generate.py's command line: its flags, its output, --compare and the chat prompt."""
