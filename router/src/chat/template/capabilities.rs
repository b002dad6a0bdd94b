//! Finds out what a template can write, by rendering samples and looking for them in the result.
//!
//! Many templates skip tools, calls or results without a word, and each wants its own form of them.

use serde_json::{Value, json};

use super::call_ids::CallIdStyle;
use crate::chat::tools::{HERMES, SYNTAXES, ToolSyntax};
use crate::text::Tokenizer;

const SENTINEL: &str = "benthic_mark";
const NAME: &str = "benthic_function";
const ARGUMENTS: &str = r#"{"benthic_key": 1}"#;
const ID: &str = "call_123456789";

pub struct Capabilities {
    pub supports_system_role: bool,
    pub renders_tools: bool,
    pub calls: Option<CallSupport>,
    pub renders_tool_results: bool,
    pub syntax: &'static dyn ToolSyntax,
}

/// How a turn must be given for its calls to be written.
#[derive(Clone, Copy, Default)]
pub struct CallSupport {
    /// DeepSeek-V3's writes calls only if the content is null. Most would fail on that, or print it.
    pub needs_null_content: bool,
    pub id_style: CallIdStyle,
    /// Whether arguments come out right if given as JSON text, and if given as an object.
    pub accepts_string_arguments: bool,
    pub accepts_object_arguments: bool,
    pub supports_parallel_calls: bool,
}

impl Capabilities {
    /// `render` takes messages and tools, and gives nothing if the template fails.
    pub fn probe(source: &str, tokenizer: &Tokenizer, render: impl Fn(Value, Value) -> String) -> Self {
        let message = |role: &str, content: &str| json!({"role": role, "content": content});
        let question = message("user", "?");
        let tools = |name: &str| {
            let parameters = json!({"type": "object", "properties": {"a": {"type": "string", "description": "A"}}});
            json!([{"type": "function", "function": {"name": name, "description": "F", "parameters": parameters}}])
        };
        let with_turns = |turns: &[Value]| render([std::slice::from_ref(&question), turns].concat().into(), tools("f"));

        let forms = [
            (false, CallIdStyle::Any),
            (true, CallIdStyle::Any),
            (false, CallIdStyle::Short),
            (false, CallIdStyle::Numbered),
        ];
        let found = forms.into_iter().find_map(|(needs_null_content, id_style)| {
            probe_calls(CallSupport { needs_null_content, id_style, ..CallSupport::default() }, |turn| {
                with_turns(&[turn])
            })
        });
        let (calls, turn, sample) = match found {
            Some((support, turn)) => (Some(support), turn.clone(), with_turns(&[turn])),
            None => (None, message("assistant", "!"), String::new()),
        };
        let result = json!({"role": "tool", "content": SENTINEL, "tool_call_id": "123456789"});
        Self {
            supports_system_role: render(json!([message("system", SENTINEL), question]), Value::Null)
                .contains(SENTINEL),
            renders_tools: render(json!([question]), tools(SENTINEL)).contains(SENTINEL),
            calls,
            renders_tool_results: with_turns(&[turn, result]).contains(SENTINEL),
            syntax: detect_syntax(&sample, source, tokenizer),
        }
    }
}

/// Completes the form if the template writes calls in it, and returns a turn that it wrote.
fn probe_calls(support: CallSupport, render: impl Fn(Value) -> String) -> Option<(CallSupport, Value)> {
    let turn = |arguments: &Value, count| {
        let id = support.id_style.adapt(Some(ID), NAME, 0);
        let call = json!({"id": id, "type": "function", "function": {"name": NAME, "arguments": arguments}});
        json!({"role": "assistant", "content": (!support.needs_null_content).then_some(""), "tool_calls": vec![call; count]})
    };
    let (text, object) = (json!(ARGUMENTS), json!({"benthic_key": 1}));
    let [from_text, from_object] = [&text, &object].map(|arguments| render(turn(arguments, 1)));
    let prints_python = from_object.contains("'benthic_key'") && !from_object.contains(r#""benthic_key""#);
    let accepts_object_arguments = from_object.contains(NAME) && !prints_python;
    // One that takes an object apart, as for DSML, may write text as if it were a single argument.
    let copies_text = from_text.contains(ARGUMENTS) && from_object.contains(r#""benthic_key":"#);
    let accepts_string_arguments = from_text.contains(NAME) && (copies_text || !accepts_object_arguments);
    let arguments = if accepts_object_arguments { object } else { accepts_string_arguments.then_some(text)? };
    let supports_parallel_calls = render(turn(&arguments, 2)).matches(NAME).count() > 1;
    Some((
        CallSupport { accepts_string_arguments, accepts_object_arguments, supports_parallel_calls, ..support },
        turn(&arguments, 1),
    ))
}

/// The syntax in which the template wrote the sample, or else one that it or the tokenizer mentions.
fn detect_syntax(sample: &str, source: &str, tokenizer: &Tokenizer) -> &'static dyn ToolSyntax {
    let without_whitespace = |text: &str| text.split_whitespace().collect::<String>();
    let sample = without_whitespace(sample);
    let wrote = |syntax: &&dyn ToolSyntax| {
        let call = without_whitespace(&syntax.write(&[(NAME, ARGUMENTS)]));
        call.split_once("benthic_key").is_some_and(|(head, _)| sample.contains(head))
    };
    let marked = || SYNTAXES.into_iter().filter(|syntax| !syntax.is_plain_json());
    let mentioned = || marked().find(|syntax| source.contains(syntax.start_marker()));
    let known = || marked().find(|syntax| tokenizer.marker_id(syntax.start_marker()).is_some());
    SYNTAXES.into_iter().find(wrote).or_else(mentioned).or_else(known).unwrap_or(&HERMES)
}
