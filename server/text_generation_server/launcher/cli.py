"""The launcher's command line: it parses the flags, launches the server, and turns errors into an exit status."""

from dataclasses import fields
from typing import Any

import typer
from loguru import logger

from text_generation_server.launcher.args.declare import build_command
from text_generation_server.launcher.args.flags import Flags
from text_generation_server.launcher.args.secrets import drop_secret_variables
from text_generation_server.launcher.args.settings import Settings
from text_generation_server.launcher.args.tgi_compat import TgiFlags
from text_generation_server.launcher.args.vllm_compat import VllmFlags
from text_generation_server.launcher.hostname import default_hostname
from text_generation_server.launcher.output import write_in_background
from text_generation_server.launcher.variables import drop_service_links
from text_generation_server.system.errors import StartupError
from text_generation_server.system.logs import configure_logging


def run() -> None:
    write_in_background()
    app = build_app()
    app()


def build_app() -> typer.Typer:
    # Service links are dropped before the flags are parsed, but logged after, when the log's format is known.
    service_links = drop_service_links()

    def launcher(context: typer.Context, **flag_values: Any) -> None:
        """Serve a model over TGI's and OpenAI's HTTP APIs.

        A flag wins over its variable. An empty variable counts as unset, but is refused for a key, a secret or a TLS
        file. A switch's variable is true or false. vLLM's flags have no variables.
        """
        configure_logging("launcher", json_output=flag_values["json_output"])
        for name, link in service_links.items():
            logger.warning("Ignoring {}={}: it is a service link, not a port", name, link)
        try:
            settings = _build_settings(context, flag_values)
            drop_secret_variables()
            # This import is late, so that --help and a wrong flag do not wait for the Hub client.
            from text_generation_server.launcher.launch import launch

            launch(settings)
        except StartupError as error:
            logger.error("{}", error)
            raise typer.Exit(1) from None
        except KeyboardInterrupt:
            pass
        logger.info("Stopped")

    return build_command([Flags, TgiFlags, VllmFlags], launcher)


def _build_settings(context: typer.Context, flag_values: dict[str, Any]) -> Settings:
    def values_of(flags_class: type) -> dict[str, Any]:
        return {field.name: flag_values[field.name] for field in fields(flags_class)}

    tgi_flags = TgiFlags(**values_of(TgiFlags))
    tgi_flags.refuse_unsupported()
    vllm_flags = VllmFlags(**values_of(VllmFlags))
    own_values = vllm_flags.apply(values_of(Flags), _sources(context))
    if own_values["model_id"] is None:
        context.fail("Missing option '--model-id' (MODEL_ID).")
    if own_values["hostname"] is None:
        own_values["hostname"] = default_hostname()
    settings = Settings(**own_values)
    tgi_flags.warn_about_ignored()
    vllm_flags.log_effects()
    return settings


def _sources(context: typer.Context) -> dict[str, str]:
    """Returns where each flag's value came from: COMMANDLINE, ENVIRONMENT or DEFAULT."""
    return {name: source.name for name in context.params if (source := context.get_parameter_source(name))}
