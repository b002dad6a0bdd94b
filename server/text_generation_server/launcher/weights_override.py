"""`--weights-cache-override`: a Hub model whose weights files are kept outside the cache."""

from dataclasses import dataclass
from pathlib import Path

from text_generation_server.checkpoint import METADATA_FILES, Checkpoint, local_checkpoint
from text_generation_server.errors import StartupError


@dataclass(frozen=True)
class WeightsOverride:
    weights: Path
    # A folder to create, of links to the files of both places, since the shards read a model from one.
    links: Path

    def join(self, name: str, snapshot: Path) -> Checkpoint:
        """`snapshot` is the cache's folder for a commit, and has the small files."""
        try:
            weights = [file for file in self.weights.absolute().iterdir() if file.suffix == ".safetensors"]
            self.links.mkdir()
            for file in (*weights, *(snapshot / small for small in METADATA_FILES)):
                if file.exists():
                    (self.links / file.name).symlink_to(file)
            return local_checkpoint(name, self.links, snapshot.name)
        except (OSError, StartupError) as error:
            raise StartupError(f"--weights-cache-override {self.weights} cannot be used: {error}") from None
