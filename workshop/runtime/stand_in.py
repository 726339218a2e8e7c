"""The base of those that watch or steer a loop from the place of its engine."""

from typing import Any

from decoding.engine import Engine


class StandIn:
    """Takes an engine's place before a loop, to do more at each step. What it does not define is the engine's."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine

    def __getattr__(self, name: str) -> Any:
        return getattr(self.engine, name)
