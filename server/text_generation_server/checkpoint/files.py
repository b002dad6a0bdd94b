"""Which of a model's files the server reads."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

from text_generation_server.checkpoint.config import read_json
from text_generation_server.system.errors import StartupError

_INDEX = "model.safetensors.index.json"
# For the index and the tokenizer, of which the largest published have about 35 MB.
MOST_METADATA_BYTES = 200_000_000
_ADAPTER_CONFIG = "adapter_config.json"
# The router writes these models' prompts itself if they have no template.
_BUILT_IN_CHAT = ("deepseek_v32", "deepseek_v4")
# Some tools keep their settings beside config.json. Each file's name tells the method, which old ones do not state.
QUANTIZATION_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq", "hf_quant_config.json": "modelopt"}
METADATA_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    _INDEX,
    *QUANTIZATION_FILES,
)


@dataclass(frozen=True)
class Checkpoint:
    # The Hub id, or the folder as the user wrote it.
    name: str
    folder: Path
    # Bytes of each weights file, including those that are still to be downloaded.
    weights: Mapping[str, int]
    commit: str | None = None

    def can_chat(self) -> bool:
        if read_json(self.folder / "config.json").get("model_type") in _BUILT_IN_CHAT:
            return True
        tokenizer_config = self.folder / "tokenizer_config.json"
        return any(self.folder.glob("chat_template.*")) or (
            tokenizer_config.exists() and bool(read_json(tokenizer_config).get("chat_template"))
        )


def local_checkpoint(name: str, folder: Path, commit: str | None = None) -> Checkpoint:
    try:
        sizes = {file.name: file.stat().st_size for file in folder.iterdir() if file.is_file()}
    except OSError as error:
        raise StartupError(f"{folder} cannot be read: {error.strerror}") from None
    check_is_model(str(folder), sizes)
    return Checkpoint(name, folder, {file: sizes[file] for file in weight_files(name, folder, sizes)}, commit)


def check_is_model(name: str, files: Collection[str]) -> None:
    # transformers applies an adapter that lies beside the weights, so the base model's answers would be wrong ones.
    if _ADAPTER_CONFIG in files:
        raise StartupError(
            f"{name} has {_ADAPTER_CONFIG}, and LoRA adapters are not supported: merge the adapter into its model "
            "(PEFT's merge_and_unload), or remove that file to use the base model alone"
        )
    if "config.json" not in files:
        raise StartupError(f"{name} has no config.json")


def weight_files(name: str, folder: Path, files: Collection[str]) -> list[str]:
    """The one set of weights among `files`, which may hold copies in other layouts. `folder` has the index, if any."""
    # macOS copies a file's attributes to other file systems as "._" and its name.
    stored = {file for file in files if file.endswith(".safetensors") and not file.startswith(".")}
    if not stored:
        raise StartupError(f"{name} has no .safetensors weights, and no other format is read")
    indexed = _indexed_files(folder / _INDEX) if _INDEX in files else set()
    # Converters copy the index of their source, which then names none of their files.
    if indexed & stored:
        if missing := sorted(indexed - stored):
            others = f" and {len(missing) - 1} more" if len(missing) > 1 else ""
            raise StartupError(f"{name} is missing {missing[0]}{others}, which {_INDEX} lists")
        return sorted(indexed)
    if "model.safetensors" in stored:
        return ["model.safetensors"]
    return sorted({file for file in stored if not file.startswith("consolidated")} or stored)


def _indexed_files(index: Path) -> set[str]:
    weight_map = read_json(index, MOST_METADATA_BYTES).get("weight_map")
    if not isinstance(weight_map, dict):
        raise StartupError(f"{index} has no weight_map")
    return {str(file) for file in weight_map.values()}
