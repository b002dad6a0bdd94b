"""Which of the CPU kernels the shards will run."""

from text_generation_kernels import _native
from text_generation_server.system.errors import StartupError


def instruction_set() -> str:
    """The widest that this CPU has and BENTHIC_MAX_ISA allows. A wrong value of the variable is refused."""
    try:
        return _native.instruction_sets()[-1]
    except ValueError as error:
        raise StartupError(str(error)) from None
