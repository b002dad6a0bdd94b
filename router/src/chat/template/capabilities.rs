//! Detects what a chat template supports, by rendering sample conversations and searching the result.
//!
//! Many templates silently skip tools, calls or results, and each expects its own form of them.

use serde_json::{Value, json};

use super::call_ids::CallIdStyle;
use crate::chat::tools::{SAMPLE_ARGUMENTS as ARGUMENTS, SAMPLE_NAME as NAME, ToolSyntax, detect_syntax};
use crate::text::Tokenizer;

// The texts that the samples carry, and that are then searched for.
const SENTINEL: &str = "benthic_mark";
const ID: &str = "call_123456789";

/// The features of a conversation that a template renders by itself. `inputs` makes up for the others.
pub struct Capabilities {
    pub supports_system_role: bool,
    pub renders_tools: bool,
    /// `None` if the template does not render the assistant's earlier tool calls.
    pub calls: Option<CallSupport>,
    pub renders_tool_results: bool,
    /// The syntax in which the model writes tool calls.
    pub syntax: &'static dyn ToolSyntax,
}

/// The form in which a template must be given a message for it to render the message's tool calls.
#[derive(Clone, Copy, Default)]
pub struct CallSupport {
    /// DeepSeek-V3's template renders calls only if the content is null. Most others would fail on null, or print it.
    pub needs_null_content: bool,
    pub id_style: CallIdStyle,
    /// Whether arguments render correctly when they are given as JSON text.
    pub accepts_string_arguments: bool,
    /// Whether arguments render correctly when they are given as an object.
    pub accepts_object_arguments: bool,
    /// Whether every call of a message is rendered, and not only the first.
    pub supports_parallel_calls: bool,
}

impl Capabilities {
    /// Probes the template whose text is `source`. `render` takes `messages` and `tools`, and returns an empty string
    /// if the template fails.
    pub fn probe(source: &str, tokenizer: &Tokenizer, render: impl Fn(Value, Value) -> String) -> Self {
        let message = |role: &str, content: &str| json!({"role": role, "content": content});
        let question = message("user", "?");
        let tools = |name: &str| {
            let parameters = json!({"type": "object", "properties": {"a": {"type": "string", "description": "A"}}});
            json!([{"type": "function", "function": {"name": name, "description": "F", "parameters": parameters}}])
        };
        let after_question = |turns: &[Value]| {
            let messages = [std::slice::from_ref(&question), turns].concat();
            render(messages.into(), tools("f"))
        };

        let plain = CallSupport::default();
        let candidates = [
            plain,
            CallSupport { needs_null_content: true, ..plain },
            CallSupport { id_style: CallIdStyle::Short, ..plain },
            CallSupport { id_style: CallIdStyle::Numbered, ..plain },
        ];
        let found = candidates.into_iter().find_map(|candidate| probe_calls(candidate, |turn| after_question(&[turn])));
        let (calls, turn, sample) = match found {
            Some((support, turn)) => (Some(support), turn.clone(), after_question(&[turn])),
            None => (None, message("assistant", "!"), String::new()),
        };
        let result = json!({"role": "tool", "content": SENTINEL, "tool_call_id": "123456789"});
        let with_system = render(json!([message("system", SENTINEL), question]), Value::Null);
        Self {
            supports_system_role: with_system.contains(SENTINEL),
            renders_tools: render(json!([question]), tools(SENTINEL)).contains(SENTINEL),
            calls,
            renders_tool_results: after_question(&[turn, result]).contains(SENTINEL),
            syntax: detect_syntax(&sample, source, tokenizer),
        }
    }
}

/// Tries the null content and id style of `support`. If the template renders a call in that form, returns `support`
/// with its other fields filled in, and a message that worked.
fn probe_calls(support: CallSupport, render: impl Fn(Value) -> String) -> Option<(CallSupport, Value)> {
    let turn = |arguments: &Value, count| {
        let id = support.id_style.adapt(Some(ID), NAME, 0);
        let call = json!({"id": id, "type": "function", "function": {"name": NAME, "arguments": arguments}});
        let content = if support.needs_null_content { Value::Null } else { json!("") };
        json!({"role": "assistant", "content": content, "tool_calls": vec![call; count]})
    };
    let text = json!(ARGUMENTS);
    let object = json!({"benthic_key": 1});
    let from_text = render(turn(&text, 1));
    let from_object = render(turn(&object, 1));
    let prints_python = from_object.contains("'benthic_key'") && !from_object.contains(r#""benthic_key""#);
    let accepts_object_arguments = from_object.contains(NAME) && !prints_python;
    // A template that takes an object apart, as DSML's do, may render text as if it were a single argument.
    let copies_text = from_text.contains(ARGUMENTS) && from_object.contains(r#""benthic_key":"#);
    let accepts_string_arguments = from_text.contains(NAME) && (copies_text || !accepts_object_arguments);
    if !accepts_object_arguments && !accepts_string_arguments {
        return None;
    }
    let arguments = if accepts_object_arguments { object } else { text };
    let supports_parallel_calls = render(turn(&arguments, 2)).matches(NAME).count() > 1;
    let support =
        CallSupport { accepts_string_arguments, accepts_object_arguments, supports_parallel_calls, ..support };
    Some((support, turn(&arguments, 1)))
}
