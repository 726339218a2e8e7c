"""Prefix caching among many requests: a new one starts from the rows of whichever other began most like it."""

from collections.abc import Hashable
from typing import NamedTuple

from decoding.engine import Engine
from workshop.runtime.completion import Completion
from workshop.runtime.prefix_cache import PrefixCache


class Entry(NamedTuple):
    prefix: PrefixCache
    completion: Completion  # its newest user
    kind: Hashable  # a cache also keeps states for a drafter, so only requests with the same drafter can share

    @property
    def is_idle(self) -> bool:
        return bool(self.completion.finish_reason)


class PrefixPool:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.entries: list[Entry] = []  # the oldest first

    def take(self, prompt: list[int], kind: Hashable = None) -> PrefixCache:
        """A finished request's caches if the prompt goes on from most of it, as a conversation's does. Else a copy."""
        alike = [entry for entry in self.entries if entry.kind == kind and not entry.completion.error]
        best = max(reversed(alike), key=lambda entry: entry.prefix.in_common(prompt), default=None)
        if best is None:
            return PrefixCache(self.engine)
        common = best.prefix.in_common(prompt)
        if best.is_idle and common >= 0.9 * len(best.completion.prompt_ids):
            self.entries = [entry for entry in self.entries if entry is not best]
            return best.prefix
        return best.prefix.copy(common)

    def keep(self, prefix: PrefixCache, completion: Completion, kind: Hashable = None) -> None:
        self.entries.append(Entry(prefix, completion, kind))

    def rows(self, idle: bool) -> int:
        """The tokens that the finished requests' caches have room for, or those of the running ones."""
        return sum(entry.prefix.cache.rows.shape[-2] for entry in self.entries if entry.is_idle == idle)

    def trim(self, most_entries: int, most_rows: float = float("inf")) -> None:
        """Forget the oldest finished requests, until the rest of them are within both limits."""
        while idle := [entry for entry in self.entries if entry.is_idle]:
            if len(idle) <= most_entries and self.rows(idle=True) <= most_rows:
                break
            self.entries = [entry for entry in self.entries if entry is not idle[0]]
