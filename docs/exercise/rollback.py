"""The exercise of chapter 2: roll a cache back. Then run `python -m pytest docs/exercise/test_rollback.py`."""

from model import Cache


def roll_back(cache: Cache, drafts: int, accepted: int) -> None:
    """The verify pass has just read the newest token and then `drafts` drafts. The first `accepted` of those stay.

    Leave the cache so that the next pass can go on with the token that follows them.
    """
    # This first attempt blanks the rows of the rejected drafts. Attention still sees that they are there.
    cache.rows[..., cache.length - (drafts - accepted) : cache.length, :] = 0
