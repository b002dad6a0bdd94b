"""Reading a checkpoint's JSON files, as editors and other tools save them."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from text_generation_server.errors import StartupError


def read_json(path: Path) -> dict[str, Any]:
    try:
        # Given bytes, `json` detects UTF-8, UTF-16 and byte-order marks by itself.
        content = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise StartupError(f"{path} is missing") from None
    except OSError as error:
        raise StartupError(f"{path} cannot be read: {error.strerror}") from None
    except ValueError as error:
        raise StartupError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise StartupError(f"{path} must hold a JSON object")
    return content


def stored_dtype(config: Mapping[str, Any]) -> str:
    """transformers 5 renamed the setting. Empty if the config does not say."""
    return str(config.get("dtype") or config.get("torch_dtype") or "")
