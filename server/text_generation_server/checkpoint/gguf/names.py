"""The conventions in the names of GGUF files: the parts of a split, and files that were cut into pieces."""

import re
import shlex
from typing import NamedTuple, Self

from text_generation_server.system.errors import StartupError

_SPLIT_NAME = re.compile(r"(.*)-([0-9]{5})(-of-([0-9]{5})\.gguf)", re.IGNORECASE | re.DOTALL)
# Before GGUF had splits, and in some repositories still, a large file was cut into ranges of bytes.
_PIECE_NAME = re.compile(r"(?P<whole>.*\.gguf)(?P<marker>\.part|-split-)([0-9]+of[0-9]+|[a-z]{1,2})", re.I | re.DOTALL)


class SplitName(NamedTuple):
    """The name of a part of a split, such as NAME-00002-of-00003.gguf."""

    prefix: str
    # The first part is number 1.
    number: int
    num_parts: int
    # This is all that follows the number, in the name's own case.
    suffix: str

    @classmethod
    def parse(cls, name: str) -> Self | None:
        match = _SPLIT_NAME.fullmatch(name)
        return cls(match[1], int(match[2]), int(match[4]), match[3]) if match else None

    def part(self, number: int) -> str:
        return f"{self.prefix}-{number:05}{self.suffix}"

    def parts(self) -> list[str]:
        return [self.part(number) for number in range(1, self.num_parts + 1)]


def has_gguf_name(name: str) -> bool:
    """Tells whether `name` is that of a GGUF file, or of a piece of one."""
    return name.lower().endswith(".gguf") or _PIECE_NAME.fullmatch(name) is not None


def whole_name(name: str) -> str:
    """Returns the name of the file that `name` is a piece of, or else `name` itself."""
    piece = _PIECE_NAME.fullmatch(name)
    return piece["whole"] if piece else name


def check_is_not_piece(path: str) -> None:
    """Refuses a piece of a file that was cut into ranges of bytes."""
    if piece := _PIECE_NAME.fullmatch(path):
        whole, pieces = shlex.quote(piece["whole"]), shlex.quote(piece["whole"] + piece["marker"])
        raise StartupError(
            f"{path} is one piece of a file, and has no use alone. Join the pieces in order, and give the result: "
            f"cat {pieces}* > {whole}"
        )
