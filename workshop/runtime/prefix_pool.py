"""Prefix caching among many requests: a new one starts from the rows of whichever other began most like it."""

import math
from collections.abc import Hashable
from typing import NamedTuple

from config import MAX_DRAFTS
from decoding.engine import Engine
from workshop.models.growing_cache import rows_for
from workshop.runtime.completion import Completion
from workshop.runtime.prefix_cache import PrefixCache


class Entry(NamedTuple):
    prefix: PrefixCache
    completion: Completion  # its newest user
    kind: Hashable  # a cache also keeps states for a drafter, so only requests with the same drafter can share

    @property
    def is_idle(self) -> bool:
        return bool(self.completion.finish_reason)

    @property
    def rows(self) -> int:
        """The most that the target's cache or the drafter's has grown to, or what the engine rounded that up to."""
        cache = self.prefix.cache
        return max(cache.rows.shape[-2], rows_for(len(self.prefix.tokens) + MAX_DRAFTS, cache.capacity))


class PrefixPool:
    def __init__(self, engine: Engine, most_idle: int) -> None:
        """It keeps the caches of `most_idle` finished requests, so long as they are within `spare_rows`."""
        self.engine = engine
        self.most_idle = most_idle
        self.spare_rows = math.inf
        self.entries: list[Entry] = []  # the oldest first

    def take(self, prompt: list[int], kind: Hashable = None) -> PrefixCache:
        """A finished request's caches if the prompt goes on from most of it, as a conversation's does. Else a copy."""
        alike = [entry for entry in self.entries if entry.kind == kind and not entry.completion.error]
        best = max(reversed(alike), key=lambda entry: entry.prefix.in_common(prompt), default=None)
        common = best.prefix.in_common(prompt) if best else 0
        goes_on = best and best.is_idle and common >= 0.9 * len(best.completion.prompt_ids)
        if goes_on:
            self.entries = [entry for entry in self.entries if entry is not best]
        self.trim()  # only now, or the new request could push out the very caches that it goes on from
        if best is None:
            return PrefixCache(self.engine)
        return best.prefix if goes_on else best.prefix.copy(common)

    def keep(self, prefix: PrefixCache, completion: Completion, kind: Hashable = None) -> None:
        self.entries.append(Entry(prefix, completion, kind))

    def trim(self) -> None:
        """Forget the oldest finished requests, until the rest of them are within both limits."""
        while idle := [entry for entry in self.entries if entry.is_idle]:
            if len(idle) <= self.most_idle and sum(entry.rows for entry in idle) <= self.spare_rows:
                break
            self.entries = [entry for entry in self.entries if entry is not idle[0]]
