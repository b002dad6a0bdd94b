"""A KV connector in the test's own process, driven as the router would drive it."""

from itertools import count

from text_generation_server.shard.step import Admission, KeyedBlock, KVTransfers, Load, StepInput, Store


def keyed_blocks(name, block_ids, is_sliding_window=False):
    """Returns the blocks of the prefix called `name`, at the given ids."""
    return [
        KeyedBlock(f"{name} {is_sliding_window} {index}".encode().ljust(32), is_sliding_window, block_id, index)
        for index, block_id in enumerate(block_ids)
    ]


class LocalConnector:
    """A connector, with what its reports have said so far."""

    def __init__(self, connector):
        self.connector = connector
        self._ids = count()
        self._reports = connector.reports(lambda: True)
        self.keys = set()
        self.results = {}
        self._receive()

    def store(self, blocks, is_new=True):
        """Stores the blocks for a new sequence, and does not wait."""
        id = next(self._ids)
        self._step(id, KVTransfers(stores=[Store(id, block, is_new) for block in blocks]))

    def start_load(self, blocks):
        """Returns the load's id, which is also its sequence's."""
        id = next(self._ids)
        self._step(id, KVTransfers(loads=[Load(id, id, blocks)]))
        return id

    def finish_load(self, id):
        """Returns the number of blocks that the load filled."""
        while id not in self.results:
            self._receive()
        return self.results[id]

    def load(self, blocks):
        return self.finish_load(self.start_load(blocks))

    def flush(self):
        """Waits for the writes, and for an empty load, whose report brings `keys` and `stats` up to date."""
        self.connector.flush()
        self.load([])

    def has(self, blocks):
        return [block.key in self.keys for block in blocks]

    def _step(self, id, transfers):
        self.connector.start_step(StepInput(admitted=[Admission(id, [], 0)], transfers=transfers))

    def _receive(self):
        report = next(self._reports)
        assert self.keys.isdisjoint(report.added)
        assert self.keys.issuperset(report.removed)
        self.keys = self.keys.union(report.added).difference(report.removed)
        self.results |= dict(report.loads)
        self.stats = report.stats
