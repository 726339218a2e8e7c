"""Edits of model.py: chapter 9's exercises, and some that change no weight."""

import re

import model as model_py

from helpers.common import ROOT

CHAPTER = (ROOT / "docs/9-change-the-model.md").read_text("utf-8")
EXERCISES = dict(re.findall(r"## Exercise \d: (.*?)\n(.*?)(?=\n## )", CHAPTER, re.DOTALL))


def edits_of(exercise):
    def side(diff, marks):
        return "".join(line[1:] for line in diff.splitlines(keepends=True) if line[0] in marks)

    diffs = re.findall(r"```diff\n(.*?)```", EXERCISES[exercise], re.DOTALL)
    return [(side(diff, " -"), side(diff, " +")) for diff in diffs]


def edit_in_place(monkeypatch, *olds_and_news):
    """The same as editing the file, for edits of functions and methods. It spares starting Python again."""
    source = (ROOT / "model.py").read_text("utf-8")
    for old, new in zip(olds_and_news[::2], olds_and_news[1::2], strict=True):
        assert source.count(old) == 1, old
        source = source.replace(old, new)
    exec(source, edited := {"__name__": "edited"})
    for name, thing in edited.items():
        if getattr(thing, "__module__", None) == "edited":
            members = vars(thing).items() if isinstance(thing, type) else [(None, thing)]
            for member, function in members:
                original = getattr(model_py, name) if member is None else vars(getattr(model_py, name)).get(member)
                if hasattr(function, "__code__"):
                    monkeypatch.setattr(original, "__code__", function.__code__)


QUIET_EDITS = {
    "activation": ("F.silu(", "F.gelu("),
    "softmax router": (".float()).sigmoid()", ".float()).softmax(-1)"),
    "group score": ("groups.topk(2).values.sum(-1)", "groups.amax(-1)"),
    "attention scale": ("mask, self.scale)", "mask, 1.05 * self.scale)"),
    "naive path alone": ("keys, values, mask)\n\n    def absorbed", "keys, values.tanh(), mask)\n\n    def absorbed"),
    "window": edits_of("a sliding window")[0],
    "logit cap": ("self.head(last_states(hidden, n_logits))", "self.head(last_states(hidden, n_logits)).tanh()"),
    "MTP alone": ("self.hidden_norm(hidden)]", "hidden]"),
}
