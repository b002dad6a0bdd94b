//! The form in which a template expects an assistant's tool calls, and how that is found.

use serde_json::{Map, Value, json};

use super::call_ids::CallIdStyle;
use crate::chat::conversation::ToolCall;
use crate::chat::tools::{SAMPLE_ARGUMENTS, SAMPLE_NAME};

/// How a message must be given to a template for it to render the message's calls.
#[derive(Clone, Copy, Default)]
pub struct CallForm {
    /// DeepSeek-V3's template renders calls only if the content is null. Most others would fail on null, or print it.
    pub needs_null_content: bool,
    pub id_style: CallIdStyle,
    /// Whether arguments render correctly when they are given as JSON text.
    pub accepts_string_arguments: bool,
    /// Whether arguments render correctly when they are given as an object.
    pub accepts_object_arguments: bool,
}

impl CallForm {
    /// Finds the form, and returns it with a prompt that holds the sample call. That prompt is empty if the template
    /// renders no calls. `render` takes an assistant's message, and returns an empty string if the template fails.
    pub fn probe(render: impl Fn(Value) -> String) -> (Self, String) {
        let plain = Self::default();
        let candidates = [
            plain,
            Self { needs_null_content: true, ..plain },
            Self { id_style: CallIdStyle::Short, ..plain },
            Self { id_style: CallIdStyle::Numbered, ..plain },
        ];
        candidates.into_iter().find_map(|candidate| candidate.probe_arguments(&render)).unwrap_or_default()
    }

    pub fn renders_calls(self) -> bool {
        self.accepts_string_arguments || self.accepts_object_arguments
    }

    /// Parses a call's arguments, if the template takes only an object.
    pub fn adapt_arguments(self, call: &mut ToolCall) {
        if self.accepts_object_arguments
            && !self.accepts_string_arguments
            && let Some(object) = call.arguments_object()
        {
            call.arguments = object.into();
        }
    }

    /// Converts a call that has been through `adapt_arguments`.
    pub fn call_json(self, call: &ToolCall) -> Value {
        let arguments = match &call.arguments {
            Value::Object(_) if self.accepts_object_arguments => call.arguments.clone(),
            _ => json!(call.arguments_text()),
        };
        let mut fields = Map::new();
        if let Some(id) = &call.id {
            fields.insert("id".into(), json!(id));
        }
        fields.insert("type".into(), json!("function"));
        fields.insert("function".into(), json!({"name": call.name, "arguments": arguments}));
        fields.into()
    }

    /// Tries this form's null content and id style, with both kinds of arguments.
    fn probe_arguments(self, render: impl Fn(Value) -> String) -> Option<(Self, String)> {
        let render_call = |arguments: Value| {
            let id = self.id_style.adapt(Some("call_123456789"), SAMPLE_NAME, 0);
            let call = json!({"id": id, "type": "function", "function": {"name": SAMPLE_NAME, "arguments": arguments}});
            let content = if self.needs_null_content { Value::Null } else { json!("") };
            render(json!({"role": "assistant", "content": content, "tool_calls": [call]}))
        };
        let from_text = render_call(json!(SAMPLE_ARGUMENTS));
        let from_object = render_call(json!({"benthic_key": 1}));
        let prints_python = from_object.contains("'benthic_key'") && !from_object.contains(r#""benthic_key""#);
        let accepts_object_arguments = from_object.contains(SAMPLE_NAME) && !prints_python;
        // A template that takes an object apart, as DSML's do, may render text as if it were a single argument.
        let copies_text = from_text.contains(SAMPLE_ARGUMENTS) && from_object.contains(r#""benthic_key":"#);
        let accepts_string_arguments = from_text.contains(SAMPLE_NAME) && (copies_text || !accepts_object_arguments);
        let form = Self { accepts_string_arguments, accepts_object_arguments, ..self };
        form.renders_calls().then_some((form, if accepts_object_arguments { from_object } else { from_text }))
    }
}
