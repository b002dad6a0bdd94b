"""The tests' external references: one real model on the Hub, and the optional reference files beside the clone."""

from pathlib import Path

import pytest

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
# This folder holds checkpoints with results from DeepSeek's own code and from real quantisers, published configs and
# TGI's schema. It is not in the repository: tests that need it are skipped without it, and .ci/run requires it.
SHARED = Path(__file__).parents[2] / "shared"
ABSENT = "needs the reference files in ../shared"
needs_shared = pytest.mark.skipif(not SHARED.exists(), reason=ABSENT)
