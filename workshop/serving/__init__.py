"""What serve.py does: the OpenAI protocol, over the scheduler of workshop/runtime/."""
