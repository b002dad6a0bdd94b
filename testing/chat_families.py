"""Model families for the API tests: each has a small chat template, and the syntax of its tool calls."""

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
    """A family of models that share a chat template and a tool-call syntax."""

    # This is None for a family whose prompts the router builds itself.
    template: str | None
    # These strings are single tokens in the family's real tokenizer.
    markers: tuple[str, ...]
    # One call is `call % (name, arguments)`, with the call's index in place of any "#".
    call: str
    # All the calls of a turn are `frame % separator.join(calls)`.
    separator: str
    frame: str = "%s"
    model_type: str | None = None

    @staticmethod
    def format_arguments(arguments):
        return json.dumps(arguments, ensure_ascii=False)

    def write(self, calls):
        """Returns the text that a model of this family generates to make `calls`, which are (name, arguments) pairs."""
        texts = []
        for index, (name, arguments) in enumerate(calls):
            pattern = self.call.replace("#", str(index))
            texts.append(pattern % (name, self.format_arguments(arguments)))
        return self.frame % self.separator.join(texts)

    def save(self, folder, markers_are="added"):
        """Writes the tokenizer and the config. The markers are "added" tokens, "special" tokens, or plain "text"."""
        tokens = {} if markers_are == "text" else {markers_are: self.markers}
        write_tokenizer(folder, chat_template=self.template, **tokens)
        (folder / "config.json").write_text(json.dumps({"model_type": self.model_type}))
        return folder


class DsmlFamily(Family):
    """A family that calls tools in DeepSeek's DSML, where each argument is an XML-like element."""

    @staticmethod
    def format_arguments(arguments):
        elements = []
        for name, value in arguments.items():
            is_string = isinstance(value, str)
            text = value if is_string else Family.format_arguments(value)
            elements.append(_PARAMETER % (name, json.dumps(is_string), text))
        return "\n".join(elements)

    def write(self, calls):
        text = super().write(calls)
        # V3.2 gives a call with no arguments a blank line, and V4 does not.
        return (
            text.replace('">\n\n</｜DSML｜invoke>', '">\n</｜DSML｜invoke>')
            if self.template is None and self.model_type == "deepseek_v4"
            else text
        )


@dataclass(kw_only=True)
class ElementFamily(Family):
    """A family that writes each argument as `element % (name, value)`, with a string as it is and any other as JSON."""

    element: str

    def format_arguments(self, arguments):
        def spell(value):
            return value if isinstance(value, str) else Family.format_arguments(value)

        return "".join(self.element % (name, spell(value)) for name, value in arguments.items())


class PythonicFamily(Family):
    """A family that writes arguments as Python's keyword arguments."""

    @staticmethod
    def format_arguments(arguments):
        return ", ".join(f"{name}={Family.format_arguments(value)}" for name, value in arguments.items())


def _template(calls, *, calls_if="true", opening="", result="", ending=""):
    """Builds a chat template from pieces of Jinja. The template skips a message whose role it does not know.

    `calls` renders an assistant's message that has tool calls, if the condition `calls_if` holds. `result` renders a
    tool's message. `opening` comes before the messages, and `ending` ends the generation prompt.
    """
    return (
        f"{opening}{{% for turn in messages %}}"
        f"{{% if turn.tool_calls and {calls_if} %}}assistant: {calls}"
        f"{{% elif turn.role == 'tool' %}}{result}"
        "{% elif turn.role in ('system', 'user', 'assistant') %}{{ turn.role + ': ' + turn.content }}"
        "{% endif %}{{ eos_token }}{% endfor %}"
        f"{{% if add_generation_prompt %}}assistant: {ending}{{% endif %}}"
    )


def _call_loop(call, separator, arguments, name="call.function.name"):
    """Returns a Jinja loop over a message's tool calls. `arguments` and `name` are Jinja expressions."""
    text = call % (f"{{{{ {name} }}}}", f"{{{{ {arguments} }}}}")
    return f"{{% for call in turn.tool_calls %}}{text}{{{{ {separator!r} if not loop.last }}}}{{% endfor %}}"


_TOOL_LIST = "{% if tools %}tools: {{ tools | tojson }}{% endif %}"
_RESULT = "result: {{ turn.content }}"
# Some templates expect a call's arguments as an object, and others as a JSON string.
_AS_OBJECT = "call.function.arguments | tojson"
_AS_TEXT = "'' + call.function.arguments"
_THINK = ("<think>", "</think>")

_DEEPSEEK_MARKERS = (
    "<｜tool▁calls▁begin｜>",
    "<｜tool▁calls▁end｜>",
    "<｜tool▁call▁begin｜>",
    "<｜tool▁call▁end｜>",
    "<｜tool▁sep｜>",
    *_THINK,
)
_DEEPSEEK_FRAME = "<｜tool▁calls▁begin｜>%s<｜tool▁calls▁end｜>"
_V3_CALL = "<｜tool▁call▁begin｜>function<｜tool▁sep｜>%s\n```json\n%s\n```<｜tool▁call▁end｜>"
_V3_1_CALL = "<｜tool▁call▁begin｜>%s<｜tool▁sep｜>%s<｜tool▁call▁end｜>"

_DSML_MARKERS = ("｜DSML｜", "<｜User｜>", "<｜Assistant｜>", *_THINK)
_INVOKE = '<｜DSML｜invoke name="%s">\n%s\n</｜DSML｜invoke>'
_PARAMETER = '<｜DSML｜parameter name="%s" string="%s">%s</｜DSML｜parameter>'
_V3_2_FRAME = "<｜DSML｜function_calls>\n%s\n</｜DSML｜function_calls>"
_V4_FRAME = "<｜DSML｜tool_calls>\n%s\n</｜DSML｜tool_calls>"
_PARAMETERS_MACRO = (
    "{% macro parameters(given) %}{% for name, value in ({'arguments': given} if given is string else given).items() %}"
    + _PARAMETER
    % ("{{ name }}", "{{ (value is string) | tojson }}", "{{ value if value is string else value | tojson }}")
    + "{{ '\\n' if not loop.last }}{% endfor %}{% endmacro %}"
)
# Jinja drops a newline that directly follows a block tag, so an empty expression comes between them.
_DSML_CALLS = _call_loop(_INVOKE, "\n", "parameters(call.function.arguments)") + "{{ '' }}"

_KIMI_MARKERS = (
    "<|tool_calls_section_begin|>",
    "<|tool_calls_section_end|>",
    "<|tool_call_begin|>",
    "<|tool_call_end|>",
    "<|tool_call_argument_begin|>",
)
_KIMI_FRAME = "<|tool_calls_section_begin|>%s<|tool_calls_section_end|>"
_KIMI_CALL = "<|tool_call_begin|>%s<|tool_call_argument_begin|>%s<|tool_call_end|>"

_HERMES_CALL = '<tool_call>\n{"name": "%s", "arguments": %s}\n</tool_call>'
_LLAMA_CALL = '{"name": "%s", "parameters": %s}'
_MISTRAL_CALL = '{"name": "%s", "arguments": %s}'


def _json_family(call, separator="", frame="%s", markers=()):
    """Returns a family whose template renders tools, text and calls, with the arguments as JSON."""
    calls = "{{ turn.content }}" + frame % (_call_loop(call, separator, _AS_OBJECT) + "{{ '' }}")
    return Family(_template(calls, opening=_TOOL_LIST, result=_RESULT), markers, call, separator, frame)


def _argument_loop(element, value, separator=""):
    """Returns the Jinja macro `arguments`, which writes `element` for each. `value` is a Jinja expression."""
    text = element % ("{{ name }}", f"{{{{ {value} }}}}")
    loop = f"{{% for name, value in given.items() %}}{text}{{{{ {separator!r} if not loop.last }}}}{{% endfor %}}"
    return f"{{% macro arguments(given) %}}{loop}{{% endmacro %}}"


def _element_family(call, element, separator, markers):
    opening = _argument_loop(element, "value if value is string else value | tojson") + _TOOL_LIST
    calls = "{{ turn.content }}" + _call_loop(call, separator, "arguments(call.function.arguments)")
    template = _template(calls, opening=opening, result=_RESULT)
    return ElementFamily(template, markers, call, separator, element=element)


FAMILIES = {
    # This template lists no tools, takes arguments as text, and renders calls only if the content is null.
    "deepseek-v3": Family(
        template=_template(
            _DEEPSEEK_FRAME % _call_loop(_V3_CALL, "\n", _AS_TEXT), calls_if="turn.content is none", result=_RESULT
        ),
        markers=_DEEPSEEK_MARKERS,
        call=_V3_CALL,
        separator="\n",
        frame=_DEEPSEEK_FRAME,
    ),
    "deepseek-v3.1": Family(
        template=_template(
            "{{ turn.content }}" + _DEEPSEEK_FRAME % _call_loop(_V3_1_CALL, "", _AS_TEXT),
            result=_RESULT,
            ending="{{ '<think>' if thinking else '</think>' }}",
        ),
        markers=_DEEPSEEK_MARKERS,
        call=_V3_1_CALL,
        separator="",
        frame=_DEEPSEEK_FRAME,
    ),
    "deepseek-v3.2": DsmlFamily(
        template=None, markers=_DSML_MARKERS, call=_INVOKE, separator="\n", frame=_V3_2_FRAME, model_type="deepseek_v32"
    ),
    "deepseek-v4": DsmlFamily(
        template=None, markers=_DSML_MARKERS, call=_INVOKE, separator="\n", frame=_V4_FRAME, model_type="deepseek_v4"
    ),
    # Quantisers add such a template to V4. Given the arguments as text, it renders them as a single argument.
    "dsml-template": DsmlFamily(
        template=_template(
            "{{ turn.content }}" + _V4_FRAME % _DSML_CALLS, opening=_PARAMETERS_MACRO + _TOOL_LIST, result=_RESULT
        ),
        markers=_DSML_MARKERS,
        call=_INVOKE,
        separator="\n",
        frame=_V4_FRAME,
        model_type="deepseek_v4",
    ),
    # This template renders a call's id in place of its name.
    "kimi-k2": Family(
        template=_template(
            "{{ turn.content }}" + _KIMI_FRAME % _call_loop(_KIMI_CALL, "", _AS_TEXT, name="call.id"),
            opening=_TOOL_LIST,
            result="{{ turn.tool_call_id }} gave {{ turn.content }}",
        ),
        markers=_KIMI_MARKERS,
        call=_KIMI_CALL % ("functions.%s:#", "%s"),
        separator="",
        frame=_KIMI_FRAME,
    ),
    # The model opens its reasoning itself, unless the prompt has already closed it.
    "qwen": Family(
        template=_template(
            "{{ turn.reasoning_content }}|{{ turn.content }}" + _call_loop(_HERMES_CALL, "\n", _AS_OBJECT),
            opening=_TOOL_LIST,
            result=_RESULT,
            ending="{{ '<think></think>' if enable_thinking is false }}",
        ),
        markers=("<tool_call>", "</tool_call>", *_THINK),
        call=_HERMES_CALL,
        separator="\n",
    ),
    # This template refuses a message with more than one call.
    "llama": Family(
        template=_template(
            "{{ raise_exception('One call') if turn.tool_calls[1] }}" + _call_loop(_LLAMA_CALL, "", _AS_OBJECT),
            opening=_TOOL_LIST,
            result=_RESULT,
        ),
        markers=("<|python_tag|>",),
        call=_LLAMA_CALL,
        separator="; ",
    ),
    # This template refuses a call id that does not have nine characters.
    "mistral": Family(
        template=_template(
            "{{ raise_exception('Long id') if turn.tool_calls[0].id | length != 9 }}"
            f"[TOOL_CALLS][{_call_loop(_MISTRAL_CALL, ', ', _AS_OBJECT)}]",
            opening=_TOOL_LIST,
            result="{{ raise_exception('Long id') if turn.tool_call_id | length != 9 }}" + _RESULT,
        ),
        markers=("[TOOL_CALLS]",),
        call=_MISTRAL_CALL,
        separator=", ",
        frame="[TOOL_CALLS][%s]",
    ),
    "devstral": _json_family("[TOOL_CALLS]%s[ARGS]%s", markers=("[TOOL_CALLS]", "[ARGS]")),
    "mistral-small-3.2": _json_family(
        "[TOOL_CALLS]%s[CALL_ID]123456789[ARGS]%s", markers=("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]")
    ),
    "nemotron": _json_family(_MISTRAL_CALL, ", ", "<TOOLCALL>[%s]</TOOLCALL>"),
    "functionary": _json_family("<function=%s>%s</function>"),
    "xlam": _json_family(_MISTRAL_CALL, ", ", "[%s]"),
    # The router has no definition of these two syntaxes, and infers them from the template.
    "gigachat": _json_family(f"<|function_call|>{_MISTRAL_CALL}", markers=("<|function_call|>",)),
    "apriel": _json_family(_MISTRAL_CALL, ", ", "<tool_calls>[%s]</tool_calls>", ("<tool_calls>", "</tool_calls>")),
    "qwen3-coder": _element_family(
        "<tool_call>\n<function=%s>\n%s</function>\n</tool_call>",
        "<parameter=%s>\n%s\n</parameter>\n",
        separator="\n",
        markers=("<tool_call>", "</tool_call>"),
    ),
    "glm-4.7": _element_family(
        "<tool_call>%s%s</tool_call>",
        "<arg_key>%s</arg_key><arg_value>%s</arg_value>",
        separator="",
        markers=("<tool_call>", "</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>", *_THINK),
    ),
    "minicpm": _element_family(
        '<function name="%s">%s</function>',
        '<param name="%s">%s</param>',
        separator="\n",
        markers=("<function", "</function>", "<param", "</param>"),
    ),
    "pythonic": PythonicFamily(
        template=_template(
            f"[{_call_loop('%s(%s)', ', ', 'arguments(call.function.arguments)')}]",
            opening=_argument_loop("%s=%s", "value | tojson", ", ") + _TOOL_LIST,
            result=_RESULT,
        ),
        markers=("<|python_tag|>",),
        call="%s(%s)",
        separator=", ",
        frame="[%s]",
    ),
    # This template supports neither tools nor a system prompt, and requires the roles to alternate.
    "plain": Family(
        template="{% for turn in messages %}"
        "{{ raise_exception('Out of turn') if turn.role != ['user', 'assistant'][loop.index0 % 2] }}"
        "{{ turn.role }}: {{ turn.content }}{{ eos_token }}{% endfor %}assistant: ",
        markers=(),
        call=_HERMES_CALL,
        separator="\n",
    ),
}
