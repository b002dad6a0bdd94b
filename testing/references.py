"""What the tests compare with, other than the models that they build."""

from pathlib import Path

import pytest

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Checkpoints with results from DeepSeek's own code, published configs and TGI's schema. A plain clone has none.
SHARED = Path(__file__).parents[2] / "shared"
ABSENT = "needs the reference files in ../shared"
needs_shared = pytest.mark.skipif(not SHARED.exists(), reason=ABSENT)
