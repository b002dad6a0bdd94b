"""Reading a checkpoint's JSON files, as editors and other tools save them."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from text_generation_server.errors import StartupError

# The router has the same limit. The largest published configs have about 2 MB.
MOST_CONFIG_BYTES = 16_000_000


def read_json(path: Path, most_bytes: int = MOST_CONFIG_BYTES) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            data = file.read(most_bytes + 1)
        if len(data) > most_bytes:
            raise StartupError(f"{path} is over {most_bytes // 10**6} MB, the limit for such a file")
        # Given bytes, `json` detects UTF-8, UTF-16 and byte-order marks by itself.
        content = json.loads(data)
    except FileNotFoundError:
        raise StartupError(f"{path} is missing") from None
    except OSError as error:
        raise StartupError(f"{path} cannot be read: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise StartupError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise StartupError(f"{path} must hold a JSON object")
    return content


def stored_dtype(config: Mapping[str, Any]) -> str:
    """transformers 5 renamed the setting. Empty if the config does not say."""
    return str(config.get("dtype") or config.get("torch_dtype") or "")
