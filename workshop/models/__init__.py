"""The Llama family, block drafters' networks, and opening whatever --ckpt and --draft name."""
