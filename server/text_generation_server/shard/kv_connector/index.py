"""The index of the block files, which knows their total size and the least recently used one."""

import heapq

from text_generation_server.shard.kv_connector.files import BlockFile, FileStatus


class LruIndex:
    """A map from files to their status. A file's time of last use may only rise."""

    def __init__(self) -> None:
        self.total_bytes = 0
        self._files: dict[BlockFile, FileStatus] = {}
        # Each file has an entry here that is no later than its last use. Entries are corrected when they reach the top.
        self._heap: list[tuple[int, BlockFile]] = []

    def get(self, file: BlockFile) -> FileStatus | None:
        return self._files.get(file)

    def put(self, file: BlockFile, status: FileStatus) -> None:
        if earlier := self._files.get(file):
            self.total_bytes -= earlier.size
        else:
            heapq.heappush(self._heap, (status.last_used, file))
        self._files[file] = status
        self.total_bytes += status.size

    def remove(self, file: BlockFile) -> None:
        self.total_bytes -= self._files.pop(file).size
        # Otherwise a cache that never fills would keep the entries of its removed files for ever.
        if len(self._heap) > 2 * len(self._files):
            self._heap = [(status.last_used, kept) for kept, status in self._files.items()]
            heapq.heapify(self._heap)

    def oldest(self) -> tuple[int, BlockFile] | None:
        """Returns the least recently used file, after its time of last use."""
        while self._heap:
            last_used, file = self._heap[0]
            status = self._files.get(file)
            if status is None:
                heapq.heappop(self._heap)
            elif status.last_used != last_used:
                heapq.heapreplace(self._heap, (status.last_used, file))
            else:
                return last_used, file
        return None
