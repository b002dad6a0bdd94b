//! Converts a conversation to the `messages` and `tools` variables, in the form that a template supports.
//!
//! What the template cannot render itself is written into the messages' text, so that tools work on any model.

use serde_json::{Map, Value, json};

use super::capabilities::{CallSupport, Capabilities};
use crate::chat::conversation::{Conversation, Message, Tool, ToolCall, Tools};
use crate::chat::tojson::dumps;

const DEFAULT_PREAMBLE: &str = "You can call these tools:";

/// The values of a template's `messages` and `tools` variables.
pub struct TemplateInputs {
    pub messages: Vec<Value>,
    /// `None` if there are no tools, or if the template would not render them.
    pub tools: Option<Vec<Value>>,
}

impl TemplateInputs {
    pub fn new(conversation: &Conversation, capabilities: &Capabilities) -> Self {
        let mut messages = conversation.messages.clone();
        // Templates know OpenAI's `developer` role by its older name.
        for message in messages.iter_mut().filter(|message| message.role == "developer") {
            message.role = "system".into();
        }
        capabilities.calls.unwrap_or_default().id_style.apply(&mut messages);
        let tools = conversation.tools.as_ref();
        if let Some(text) = tools.and_then(|tools| tool_instructions(tools, capabilities)) {
            add_instructions(&mut messages, text, capabilities.supports_system_role);
        }
        if !capabilities.renders_tool_results {
            messages = tool_results_as_user_messages(messages);
        }
        let rendered_tools = tools.filter(|_| capabilities.renders_tools);
        Self {
            messages: messages.into_iter().map(|message| message_json(message, capabilities)).collect(),
            tools: rendered_tools.map(|tools| tools.offered.iter().map(tool_json).collect()),
        }
    }
}

fn tool_json(tool: &Tool) -> Value {
    json!({"type": "function", "function": tool.function})
}

/// The text about the tools that the prompt needs beyond what the template writes, if any.
fn tool_instructions(tools: &Tools, capabilities: &Capabilities) -> Option<String> {
    if capabilities.renders_tools {
        return tools.preamble.clone();
    }
    let preamble = tools.preamble.as_deref().unwrap_or(DEFAULT_PREAMBLE);
    let listed: Vec<_> = tools.offered.iter().map(|tool| dumps(&tool.function.clone().into())).collect();
    let example = capabilities.syntax.write(&[("tool_name", r#"{"parameter": "value"}"#)]);
    Some(format!("{preamble}\n{}\n\nTo call a tool, answer in exactly this form:\n{example}", listed.join("\n")))
}

/// Adds `text` to the system prompt, or to the first user message if the template has no system role.
fn add_instructions(messages: &mut Vec<Message>, text: String, supports_system_role: bool) {
    // This is the last of the leading system messages, since some templates keep no other.
    let system = messages.iter_mut().take_while(|message| message.role == "system").last();
    if let Some(system) = system {
        system.content = format!("{}\n\n{text}", system.content);
    } else if let Some(user) = messages.iter_mut().find(|message| !supports_system_role && message.role == "user") {
        user.content = format!("{text}\n\n{}", user.content);
    } else {
        messages.insert(0, Message::new("system", text));
    }
}

/// Turns tool results into user messages. Consecutive results, and a user message after them, become one message,
/// because a template may require roles to alternate.
fn tool_results_as_user_messages(messages: Vec<Message>) -> Vec<Message> {
    let mut turns: Vec<Message> = Vec::new();
    let mut follows_result = false;
    for mut message in messages {
        let is_result = message.role == "tool";
        if is_result {
            message = Message::new("user", format!("<tool_response>\n{}\n</tool_response>", message.content));
        }
        match turns.last_mut() {
            Some(last) if follows_result && message.role == "user" => last.content += &format!("\n{}", message.content),
            _ => turns.push(message),
        }
        follows_result = is_result;
    }
    turns
}

/// Converts a message. Tool calls that the template cannot render are appended to the content as text.
fn message_json(message: Message, capabilities: &Capabilities) -> Value {
    let Message { role, content, reasoning, calls, call_id, other } = message;
    let can_render = |support: &CallSupport| {
        (support.supports_parallel_calls || calls.len() == 1) && (!support.needs_null_content || content.is_empty())
    };
    let mut fields = Map::from_iter([("role".into(), json!(role)), ("content".into(), json!(content))]);
    match capabilities.calls.filter(can_render) {
        _ if calls.is_empty() => {}
        Some(support) => {
            if support.needs_null_content {
                fields["content"] = Value::Null;
            }
            fields.insert("tool_calls".into(), calls.iter().map(|call| call_json(call, support)).collect());
        }
        None => {
            let gap = if content.is_empty() { "" } else { "\n" };
            fields["content"] = json!(format!("{content}{gap}{}", capabilities.syntax.write_history(&calls)));
        }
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

/// Converts a tool call, with its arguments as text or as an object, whichever the template accepts.
fn call_json(call: &ToolCall, support: CallSupport) -> Value {
    let arguments = match &call.arguments {
        Value::String(_) if !support.accepts_string_arguments => {
            serde_json::from_str(&call.arguments_text()).unwrap_or_else(|_| call.arguments.clone())
        }
        _ if !support.accepts_object_arguments => json!(call.arguments_text()),
        given => given.clone(),
    };
    let mut fields = Map::new();
    if let Some(id) = &call.id {
        fields.insert("id".into(), json!(id));
    }
    fields.insert("type".into(), json!("function"));
    fields.insert("function".into(), json!({"name": call.name, "arguments": arguments}));
    fields.into()
}
