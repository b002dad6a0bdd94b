"""A chat template for each family of models, written for tests, with what such a model says to call tools."""

import json
from dataclasses import dataclass

from scripted_shard import write_tokenizer

TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "dive",
            "description": "潜水",
            "parameters": {
                "type": "object",
                "properties": {
                    "sea": {"$ref": "#/$defs/sea"},
                    "metres": {"type": "integer", "minimum": 1, "maximum": 99},
                },
                "required": ["sea", "metres"],
                "$defs": {"sea": {"enum": ["red", "東海"]}},
            },
        },
    },
    {"type": "function", "function": {"name": "dive_home"}},
]
CALLS = [("dive", {"sea": "東海", "metres": 30}), ("dive_home", {})]


@dataclass
class Family:
    # None for a family whose prompts the router writes itself.
    template: str | None
    markers: tuple[str, ...]
    # The text of one call, with # for its number, what stands between two, and what surrounds them all.
    call: str
    separator: str
    frame: str = "%s"
    model_type: str | None = None

    @staticmethod
    def spell(arguments):
        return json.dumps(arguments, ensure_ascii=False)

    def write(self, calls):
        written = (
            self.call.replace("#", str(number)) % (name, self.spell(arguments))
            for number, (name, arguments) in enumerate(calls)
        )
        return self.frame % self.separator.join(written)

    def save(self, folder, markers_are="added"):
        """Markers may be `added` tokens, `special` ones, or `text`."""
        tokens = {} if markers_are == "text" else {markers_are: self.markers}
        write_tokenizer(folder, chat_template=self.template, **tokens)
        (folder / "config.json").write_text(json.dumps({"model_type": self.model_type}))
        return folder


class DsmlFamily(Family):
    """Has an element for each argument, in place of their JSON."""

    @staticmethod
    def spell(arguments):
        def element(name, value):
            is_string = isinstance(value, str)
            return _PARAMETER % (name, json.dumps(is_string), value if is_string else Family.spell(value))

        return "\n".join(element(*argument) for argument in arguments.items())


def _template(calls, *, opening="", result="", ending=""):
    """`calls` writes a turn that has some, and `result` a tool's turn. A role with no branch is skipped."""
    return (
        f"{opening}{{% for turn in messages %}}"
        f"{{% if turn.tool_calls and {calls[0]} %}}assistant: {calls[1]}"
        f"{{% elif turn.role == 'tool' %}}{result}"
        "{% elif turn.role in ('system', 'user', 'assistant') %}{{ turn.role + ': ' + turn.content }}"
        "{% endif %}{{ eos_token }}{% endfor %}"
        f"{{% if add_generation_prompt %}}assistant: {ending}{{% endif %}}"
    )


def _each(call, separator, arguments, name="call.function.name"):
    text = call % (f"{{{{ {name} }}}}", f"{{{{ {arguments} }}}}")
    return f"{{% for call in turn.tool_calls %}}{text}{{{{ {separator!r} if not loop.last }}}}{{% endfor %}}"


_LISTING = "{% if tools %}tools: {{ tools | tojson }}{% endif %}"
_RESULT = "result: {{ turn.content }}"
_AS_OBJECT, _AS_TEXT = "call.function.arguments | tojson", "'' + call.function.arguments"
_THINK = ("<think>", "</think>")
_DEEPSEEK = (*(f"<｜tool▁{name}｜>" for name in ("calls▁begin", "calls▁end", "call▁begin", "call▁end", "sep")), *_THINK)
_DEEPSEEK_FRAME = "<｜tool▁calls▁begin｜>%s<｜tool▁calls▁end｜>"
_V3_CALL = "<｜tool▁call▁begin｜>function<｜tool▁sep｜>%s\n```json\n%s\n```<｜tool▁call▁end｜>"
_V3_1_CALL = "<｜tool▁call▁begin｜>%s<｜tool▁sep｜>%s<｜tool▁call▁end｜>"
_DSML = ("｜DSML｜", "<｜User｜>", "<｜Assistant｜>", *_THINK)
_INVOKE = '<｜DSML｜invoke name="%s">\n%s\n</｜DSML｜invoke>'
_PARAMETER = '<｜DSML｜parameter name="%s" string="%s">%s</｜DSML｜parameter>'
_V3_2_FRAME, _V4_FRAME = (f"<｜DSML｜{name}>\n%s\n</｜DSML｜{name}>" for name in ("function_calls", "tool_calls"))
_PARAMETERS_MACRO = (
    "{% macro parameters(given) %}{% for name, value in ({'arguments': given} if given is string else given).items() %}"
    + _PARAMETER
    % ("{{ name }}", "{{ (value is string) | tojson }}", "{{ value if value is string else value | tojson }}")
    + "{{ '\\n' if not loop.last }}{% endfor %}{% endmacro %}"
)
# Jinja would drop a line end that followed a block.
_DSML_CALLS = _each(_INVOKE, "\n", "parameters(call.function.arguments)") + "{{ '' }}"
_KIMI = tuple(f"<|tool_{name}|>" for name in ("calls_section_begin", "calls_section_end", "call_begin", "call_end"))
_KIMI_FRAME = "<|tool_calls_section_begin|>%s<|tool_calls_section_end|>"
_KIMI_CALL = "<|tool_call_begin|>%s<|tool_call_argument_begin|>%s<|tool_call_end|>"
_HERMES_CALL = '<tool_call>\n{"name": "%s", "arguments": %s}\n</tool_call>'
_LLAMA_CALL = '{"name": "%s", "parameters": %s}'
_MISTRAL_CALL = '{"name": "%s", "arguments": %s}'

FAMILIES = {
    # Lists no tools, joins arguments as text, and writes calls only for a null content.
    "deepseek-v3": Family(
        _template(("turn.content is none", _DEEPSEEK_FRAME % _each(_V3_CALL, "\n", _AS_TEXT)), result=_RESULT),
        *(_DEEPSEEK, _V3_CALL, "\n", _DEEPSEEK_FRAME),
    ),
    "deepseek-v3.1": Family(
        _template(
            ("true", "{{ turn.content }}" + _DEEPSEEK_FRAME % _each(_V3_1_CALL, "", _AS_TEXT)),
            result=_RESULT,
            ending="{{ '<think>' if thinking else '</think>' }}",
        ),
        *(_DEEPSEEK, _V3_1_CALL, "", _DEEPSEEK_FRAME),
    ),
    "deepseek-v3.2": DsmlFamily(None, _DSML, _INVOKE, "\n", _V3_2_FRAME, "deepseek_v32"),
    "deepseek-v4": DsmlFamily(None, _DSML, _INVOKE, "\n", _V4_FRAME, "deepseek_v4"),
    # As a quantiser adds. It takes arguments that are given as text for a single one.
    "dsml-template": DsmlFamily(
        _template(
            ("true", "{{ turn.content }}" + _V4_FRAME % _DSML_CALLS),
            opening=_PARAMETERS_MACRO + _LISTING,
            result=_RESULT,
        ),
        *(_DSML, _INVOKE, "\n", _V4_FRAME, "deepseek_v4"),
    ),
    # Writes a call's id in place of its name.
    "kimi-k2": Family(
        _template(
            ("true", "{{ turn.content }}" + _KIMI_FRAME % _each(_KIMI_CALL, "", _AS_TEXT, name="call.id")),
            opening=_LISTING,
            result="{{ turn.tool_call_id }} gave {{ turn.content }}",
        ),
        *((*_KIMI, "<|tool_call_argument_begin|>"), _KIMI_CALL % ("functions.%s:#", "%s"), "", _KIMI_FRAME),
    ),
    # Opens its own reasoning, unless the prompt has closed it.
    "qwen": Family(
        _template(
            ("true", "{{ turn.reasoning_content }}|{{ turn.content }}" + _each(_HERMES_CALL, "\n", _AS_OBJECT)),
            opening=_LISTING,
            result=_RESULT,
            ending="{{ '<think></think>' if enable_thinking is false }}",
        ),
        *(("<tool_call>", "</tool_call>", *_THINK), _HERMES_CALL, "\n"),
    ),
    "llama": Family(
        _template(
            ("true", "{{ raise_exception('One call') if turn.tool_calls[1] }}" + _each(_LLAMA_CALL, "", _AS_OBJECT)),
            opening=_LISTING,
            result=_RESULT,
        ),
        *(("<|python_tag|>",), _LLAMA_CALL, "; "),
    ),
    "mistral": Family(
        _template(
            (
                "true",
                "{{ raise_exception('Long id') if turn.tool_calls[0].id | length != 9 }}"
                f"[TOOL_CALLS][{_each(_MISTRAL_CALL, ', ', _AS_OBJECT)}]",
            ),
            opening=_LISTING,
            result="{{ raise_exception('Long id') if turn.tool_call_id | length != 9 }}" + _RESULT,
        ),
        *(("[TOOL_CALLS]",), _MISTRAL_CALL, ", ", "[TOOL_CALLS][%s]"),
    ),
    # Knows nothing of tools or a system prompt, and demands that turns alternate.
    "plain": Family(
        "{% for turn in messages %}"
        "{{ raise_exception('Out of turn') if turn.role != ['user', 'assistant'][loop.index0 % 2] }}"
        "{{ turn.role }}: {{ turn.content }}{{ eos_token }}{% endfor %}assistant: ",
        *((), _HERMES_CALL, "\n"),
    ),
}
