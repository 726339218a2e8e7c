"""Red until the function in rollback.py leaves no trace of the rejected drafts."""

import torch
from rollback import roll_back

from config import ModelConfig
from model import DeepSeekFlashMini


@torch.no_grad()
def test_the_next_pass_gives_what_it_would_have_given_with_no_rejected_draft():
    torch.manual_seed(0)
    model = DeepSeekFlashMini(ModelConfig(vocab_size=20, n_layers=1)).eval()
    text, drafts, following = [1, 2, 3], [4, 5, 6], [7]
    for accepted in range(len(drafts) + 1):
        cache = model.new_cache(16)
        model.forward_trunk(torch.tensor([text + drafts]), cache)
        roll_back(cache, len(drafts), accepted)
        found = model.forward_trunk(torch.tensor([following]), cache)[1][0, -1]
        kept = text + drafts[:accepted]
        expected = model(torch.tensor([kept + following]))[0, -1]
        where = f"the next token belongs at position {len(kept)}, and was read at {cache.length - 1}"
        assert torch.allclose(found, expected, atol=1e-4), f"with {accepted} of 3 accepted, the logits differ: {where}"
