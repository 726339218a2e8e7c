"""Red until the function in targets.py pairs each state with the right token and the right target."""

import torch
from targets import line_up


def test_a_state_is_read_with_the_next_token_and_predicts_the_one_after():
    positions = torch.arange(6)[None]  # each state and each token is its own position, so that it can be told apart
    states, tokens, targets = (part.flatten().tolist() for part in line_up(positions[..., None], positions))
    assert len(states) == len(tokens) == len(targets), "each state needs one token and one target"
    for state, token, target in zip(states, tokens, targets, strict=True):
        found = f"state {state} is read with token {token}, to predict token {target}"
        assert token == state + 1, f"{found}; the module must read the token that the state predicted"
        assert target == token + 1, f"{found}; the module must predict the token after the one that it reads"
    assert states == [0, 1, 2, 3], f"of 6 tokens, the states 0 to 3 have a target, and you use {states}"
