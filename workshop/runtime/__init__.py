"""From prompts to text, around generate.py's loops: `Generator`, requests, the scheduler, prefix caches and chat."""
