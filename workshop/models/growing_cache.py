"""A cache that takes memory as its text grows, since most answers end long before their limit."""

from collections.abc import Callable

import torch

from model import Cache

HEADROOM = 256  # rows; one copy in so many tokens costs far less than attention, which reads every row for each token


def rows_for(length: int, capacity: int) -> int:
    """The most rows that a cache takes for a text of this length."""
    return min(capacity, length + HEADROOM)


class GrowingCache(Cache):
    """Holds an engine's own cache, and swaps it for a larger copy. A step takes the one that `with_room` returns."""

    def __init__(self, new_cache: Callable[[int], Cache], capacity: int, length: int = 0) -> None:
        """It starts with room for a text of `length` tokens, and never grows past `capacity`."""
        self.new_cache = new_cache
        self.capacity = capacity
        self.size = rows_for(length, capacity)  # which an engine may round up
        self.inner = new_cache(self.size)

    @property
    def rows(self) -> torch.Tensor:  # type: ignore[override]
        return self.inner.rows

    @property
    def length(self) -> int:
        return self.inner.length

    @length.setter
    def length(self, length: int) -> None:
        self.inner.length = length

    def with_room(self, count: int) -> Cache:
        """For `count` more tokens."""
        needed = self.inner.length + count
        if needed > self.size and needed > self.rows.shape[-2]:
            self.resize(rows_for(needed, self.capacity))
        return self.inner

    def shrink(self, size: int) -> None:
        """Give back any rows beyond these."""
        if size < self.size:
            self.resize(size)

    @torch.inference_mode()
    def resize(self, size: int) -> None:
        other = self.new_cache(size)
        other.length = min(self.length, size)
        other.rows[..., : other.length, :] = self.rows[..., : other.length, :]
        self.inner = other
        self.size = size
