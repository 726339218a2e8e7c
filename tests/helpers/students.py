"""Rules and drafters that a student might write, from their one line of interest."""

import numpy as np


def rule_with(
    keeps=lambda p, q, rng: rng.flip(p / q),
    corrects=lambda p, q, draft, rng: rng.choose(np.maximum(p - q, 0), 0),
    extra_row=-1,
):
    def rule(drafts, q, p, rng, position):
        for i, draft in enumerate(drafts):
            if not keeps(p[i][draft], q[i][draft], rng):
                return i, corrects(p[i], q[i], draft, rng)
        return len(drafts), rng.choose(p[extra_row], 0)

    return rule


def drafter_with(draft):
    """`draft(q, rng)` gives a token and the q to report, from a q that depends on the newest token. None stops."""

    class Mine:
        def __init__(self, target, capacity):
            pass

        def observe(self, hidden):
            pass

        def propose(self, history, rng):
            while True:
                weights = np.random.default_rng(history.tokens[-1]).random(history.vocab_size) ** 3
                if not (pair := draft(weights / weights.sum(), rng)):
                    return
                yield pair

    return Mine
