"""Where a request's time goes."""

from dataclasses import dataclass

from workshop.runtime.record import Record


@dataclass
class Stopwatch:
    """Adds up a request's records. The first round is set apart whole, as a drafter reads the prompt during it."""

    first_token_seconds: float = 0.0
    draft_seconds: float = 0.0
    verify_seconds: float = 0.0

    def __post_init__(self) -> None:
        self.has_token = False

    def __call__(self, record: Record) -> None:
        if self.has_token:
            self.draft_seconds += record.draft_seconds
            self.verify_seconds += record.verify_seconds
        else:
            self.first_token_seconds += record.seconds
            self.has_token = len(record.logits) > 0
