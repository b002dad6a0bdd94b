"""The instruction set that the shards' CPU kernels will use."""

from text_generation_kernels import _native
from text_generation_server.system.errors import StartupError


def detect_instruction_set() -> str:
    """Returns the widest instruction set that this CPU has and BENTHIC_MAX_ISA allows. Refuses a wrong value there."""
    try:
        return _native.instruction_sets()[-1]
    except ValueError as error:
        raise StartupError(str(error)) from None
