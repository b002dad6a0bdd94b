"""Sharing a step's attention among programs. The host knows every span's length, so it can do so evenly.

A span is cut into pieces of as many tokens as a program takes. Where the pieces are too few to fill the GPU, or one has
far more keys than the rest, its keys are split among several tasks, whose results are then merged.
"""

from array import array
from collections.abc import Sequence
from typing import NamedTuple

from text_generation_kernels.backend import Chunk
from text_generation_kernels.gpu.device import blocks_of

# A task's fields: its first row, its tokens, the first one's position, where its block table starts, its first key,
# the end of its keys, and which partial result it writes, or -1 if it has all of its piece's keys. One more pads it.
TASK_FIELDS = 8
# A merge's: its first row, its tokens, its first partial result and their number.
MERGE_FIELDS = 4

# Splits fall between tiles of keys.
_KEY_STEP = 64
# With fewer keys than these, a task would mostly read its queries and write its result.
_LEAST_KEYS_OF_LONE_TOKENS, _LEAST_KEYS = 128, 512


class Division(NamedTuple):
    """What a plan depends on, beside the spans."""

    # Spans of one token have a launch of their own, with a tile that suits them.
    lone: bool
    piece_tokens: int
    # How many tasks fill the GPU.
    tasks: int
    window: int | None
    block_size: int
    # If not, each span's blocks are a range, and a task has the first of them in place of a table.
    paged: bool


class Room(NamedTuple):
    """How many of each thing a plan has, or may have."""

    tasks: int
    merges: int
    partials: int
    blocks: int

    @property
    def first_merge(self) -> int:
        return self.tasks * TASK_FIELDS

    @property
    def first_block(self) -> int:
        return self.first_merge + self.merges * MERGE_FIELDS

    @classmethod
    def for_replays(cls, spans: Sequence[Chunk], division: Division) -> "Room":
        """Enough for as many lone tokens, whatever their positions."""
        blocks = sum(len(span.block_table) for span in spans)
        return cls(len(spans) + division.tasks, min(len(spans), division.tasks), division.tasks, blocks)


def plan(spans: Sequence[Chunk], division: Division, room: Room | None = None) -> tuple["array[int]", Room]:
    """The tasks, the merges and the block tables, end to end. To fill a `room`, the first two are padded with zeros.

    A span with no blocks is padding: it has no keys, and its result is zero.
    """
    tables, pieces = _pieces(spans, division)
    total = sum(piece[0] for piece in pieces) or 1
    least = _LEAST_KEYS_OF_LONE_TOKENS if division.lone else _LEAST_KEYS
    tasks, merges, partials = list[int](), list[int](), 0
    # The longest first, so that the last programs to start are the quickest.
    for keys, row, tokens, position, table, begin in sorted(pieces, reverse=True):
        end, parts = begin + keys, min(keys * division.tasks // total, keys // least)
        if parts < 2:
            tasks += row, tokens, position, table, begin, end, -1, 0
            continue
        starts = range(begin, end, _KEY_STEP * blocks_of(keys, _KEY_STEP * parts))
        merges += row, tokens, partials, len(starts)
        for start in starts:
            tasks += row, tokens, position, table, start, min(start + starts.step, end), partials, 0
            partials += 1
    room = room or Room(len(tasks) // TASK_FIELDS, len(merges) // MERGE_FIELDS, partials, len(tables))
    tasks += [0] * (room.first_merge - len(tasks))
    merges += [0] * (room.merges * MERGE_FIELDS - len(merges))
    return array("i", tasks + merges) + tables, room


def _pieces(spans: Sequence[Chunk], division: Division) -> tuple["array[int]", list[tuple[int, ...]]]:
    tables, pieces, row = array("i"), list[tuple[int, ...]](), 0
    for start, length, blocks, _ in spans:
        if (length == 1) == division.lone:
            table = len(tables) if division.paged else blocks[0]
            if division.paged:
                tables.fromlist(list(blocks[: blocks_of(start + length, division.block_size)]))
            for first in range(0, length, division.piece_tokens):
                position, tokens = start + first, min(length - first, division.piece_tokens)
                begin = max(position + 1 - division.window, 0) if division.window else 0
                keys = position + tokens - begin if blocks else 0
                pieces.append((keys, row + first, tokens, position, table, begin))
        row += length
    return tables, pieces
