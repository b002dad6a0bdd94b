"""The model families' published chat templates, of which trl ships copies."""

from importlib.metadata import distribution


def published_template(name):
    return distribution("trl").locate_file(f"trl/chat_templates/{name}.jinja").read_text()
