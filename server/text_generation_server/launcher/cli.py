"""The `text-generation-launcher` command."""

from typing import Any

import typer
from loguru import logger

from text_generation_server.launcher.args.declare import command_with
from text_generation_server.launcher.args.secrets import drop_secret_variables
from text_generation_server.launcher.args.settings import Settings
from text_generation_server.launcher.hostname import default_hostname
from text_generation_server.launcher.output import write_in_background
from text_generation_server.launcher.variables import drop_service_links
from text_generation_server.system.errors import StartupError
from text_generation_server.system.logs import configure_logging


def run() -> None:
    write_in_background()
    build_app()()


def build_app() -> typer.Typer:
    # Dropped before the flags are parsed, but logged after, when the log's format is known.
    service_links = drop_service_links()

    def launcher(**flags: Any) -> None:
        """Serve a model over TGI's and OpenAI's HTTP APIs.

        A flag wins over its variable. An empty variable counts as unset, but is refused for a key, a secret or a TLS
        file. A switch's variable is true or false.
        """
        configure_logging("launcher", json_output=flags["json_output"])
        for name, link in service_links.items():
            logger.warning("Ignoring {}={}: it is a service link, not a port", name, link)
        if flags["hostname"] is None:
            flags["hostname"] = default_hostname()
        try:
            settings = Settings(**flags)
            drop_secret_variables()
            settings.give_notices()
            # Imported late, so that --help and a wrong flag do not wait for the Hub client.
            from text_generation_server.launcher.launch import launch

            launch(settings)
        except StartupError as error:
            logger.error("{}", error)
            raise typer.Exit(1) from None
        except KeyboardInterrupt:
            pass
        logger.info("Stopped")

    return command_with(Settings.__bases__, launcher)
