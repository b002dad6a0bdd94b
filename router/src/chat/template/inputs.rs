//! Converts a conversation to a template's variables, in the form that the template supports.

use serde_json::{Map, Value, json};

use super::call_form::CallForm;
use super::call_texts::CallTexts;
use super::capabilities::Capabilities;
use super::quoted_tags::QuotedTags;
use super::tool_list;
use crate::chat::conversation::{Conversation, Message, THINKING_SWITCHES};
use crate::chat::normalize::normalize;

/// All that one rendering of a template takes.
pub struct TemplateInputs {
    pub messages: Vec<Value>,
    /// The other variables, such as `tools`.
    pub variables: Map<String, Value>,
    pub call_texts: CallTexts,
    pub quoted_tags: QuotedTags,
}

impl TemplateInputs {
    pub fn new(conversation: &Conversation, capabilities: &Capabilities) -> Self {
        let mut messages = conversation.messages.clone();
        let mut variables = conversation.variables.clone();
        // Templates know OpenAI's `developer` role by its older name.
        for message in messages.iter_mut().filter(|message| message.role == "developer") {
            message.role = "system".into();
        }
        if let Some(tools) = &conversation.tools {
            tool_list::add_instructions(&mut messages, tools, capabilities);
            variables.extend(tool_list::variable(tools, capabilities.tool_list).map(|tools| ("tools".into(), tools)));
        }
        if let Some(thinking) = conversation.reasoning_switch() {
            for name in THINKING_SWITCHES {
                variables.entry(name).or_insert(thinking.into());
            }
        }
        let form = capabilities.call_form;
        form.id_style.apply(&mut messages);
        let mut messages = normalize(messages, &capabilities.turns, capabilities.syntax);
        let call_texts =
            if capabilities.inserts_call_text { CallTexts::take(&mut messages) } else { CallTexts::default() };
        let quoted_tags = QuotedTags::hide(&mut messages, capabilities.syntax);
        Self {
            messages: messages.into_iter().map(|message| message_json(message, form)).collect(),
            variables,
            call_texts,
            quoted_tags,
        }
    }
}

fn message_json(message: Message, form: CallForm) -> Value {
    let Message { role, content, reasoning, calls, call_id, other, calls_text: _ } = message;
    let is_null = form.needs_null_content && content.is_empty() && !calls.is_empty();
    let content = if is_null { Value::Null } else { content.into() };
    let mut fields = Map::from_iter([("role".into(), role.into()), ("content".into(), content)]);
    if !calls.is_empty() {
        fields.insert("tool_calls".into(), calls.iter().map(|call| form.call_json(call)).collect());
    }
    if let Some(id) = call_id {
        fields.insert("tool_call_id".into(), json!(id));
    }
    if let Some(reasoning) = reasoning {
        // Templates differ in the name under which they read reasoning.
        fields.extend(["reasoning_content", "reasoning", "thinking"].map(|name| (name.into(), json!(reasoning))));
    }
    fields.extend(other);
    fields.into()
}
