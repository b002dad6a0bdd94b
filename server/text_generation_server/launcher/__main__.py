"""The entry point of `text-generation-launcher`, which does what cannot wait for the slow imports."""

import contextlib

from text_generation_server.launcher.args.secrets import hide_from_command_line
from text_generation_server.system.signals import interrupt_on_stop_signals


def main() -> None:
    hide_from_command_line()
    # Until the supervisor takes the signals over, each raises KeyboardInterrupt as Ctrl-C does. The handlers are set
    # first, because process 1 of a container never sees a signal that it has no handler for.
    interrupt_on_stop_signals()
    with contextlib.suppress(KeyboardInterrupt):
        from text_generation_server.launcher.cli import run

        run()


if __name__ == "__main__":
    main()
