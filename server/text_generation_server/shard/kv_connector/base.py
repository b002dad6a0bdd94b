"""The interface of the shard's half of a KV connector. The scheduler's half is in router/src/scheduler/connector."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator

from text_generation_server.shard.kv_connector.reports import ConnectorReport
from text_generation_server.shard.step import StepInput


class KVConnector(ABC):
    """Keeps copies of KV cache blocks outside the cache, and loads them back, while the steps go on."""

    @abstractmethod
    def start_step(self, step: StepInput) -> None:
        """Starts a step's transfers, and frees the blocks that it will overwrite. It never waits for a disk."""

    @abstractmethod
    def reports(self, is_wanted: Callable[[], bool]) -> Iterator[ConnectorReport]:
        """Yields a report with every key, and then the changes, for as long as they are wanted."""

    @abstractmethod
    def release_all(self) -> None:
        """Ends all loads, since the router that asked for them has gone."""

    @abstractmethod
    def flush(self) -> None:
        """Waits for the pending stores, unless they stop making progress."""
