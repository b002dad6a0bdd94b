//! Gives a conversation to a template in the form that it takes. What the template cannot write
//! itself goes into the messages' text, so that tools work on any model.

use serde_json::{Map, Value, json};

use super::capabilities::{CallSupport, Capabilities};
use crate::chat::conversation::{Conversation, Message, Tool, ToolCall, Tools};
use crate::chat::tojson::dumps;

const PREAMBLE: &str = "You can call these tools:";

/// The template's `messages` and `tools`.
pub fn template_inputs(conversation: &Conversation, capabilities: &Capabilities) -> (Vec<Value>, Option<Vec<Value>>) {
    let mut messages = conversation.messages.clone();
    // Templates know OpenAI's `developer` by its older name.
    messages
        .iter_mut()
        .filter(|message| message.role == "developer")
        .for_each(|message| message.role = "system".into());
    capabilities.calls.unwrap_or_default().id_style.apply(&mut messages);
    let tools = conversation.tools.as_ref();
    if let Some(text) = tools.and_then(|tools| tool_instructions(tools, capabilities)) {
        add_instructions(&mut messages, text, capabilities.supports_system_role);
    }
    if !capabilities.renders_tool_results {
        messages = tool_results_as_user_messages(messages);
    }
    let listed =
        tools.filter(|_| capabilities.renders_tools).map(|tools| tools.offered.iter().map(tool_json).collect());
    (messages.into_iter().map(|message| message_json(message, capabilities)).collect(), listed)
}

fn tool_json(tool: &Tool) -> Value {
    json!({"type": "function", "function": tool.function})
}

/// What the model must be told of the tools, beyond what the template says.
fn tool_instructions(tools: &Tools, capabilities: &Capabilities) -> Option<String> {
    if capabilities.renders_tools {
        return tools.preamble.clone();
    }
    let preamble = tools.preamble.as_deref().unwrap_or(PREAMBLE);
    let listed: Vec<_> = tools.offered.iter().map(|tool| dumps(&tool.function.clone().into())).collect();
    let example = capabilities.syntax.write(&[("tool_name", r#"{"parameter": "value"}"#)]);
    Some(format!("{preamble}\n{}\n\nTo call a tool, answer in exactly this form:\n{example}", listed.join("\n")))
}

fn add_instructions(messages: &mut Vec<Message>, text: String, supports_system_role: bool) {
    // The last of the opening ones, as some templates keep no other.
    let system = messages.iter_mut().take_while(|message| message.role == "system").last();
    if let Some(system) = system {
        system.content = format!("{}\n\n{text}", system.content);
    } else if let Some(user) = messages.iter_mut().find(|message| !supports_system_role && message.role == "user") {
        user.content = format!("{text}\n\n{}", user.content);
    } else {
        messages.insert(0, Message::new("system", text));
    }
}

/// A run of results, and a user's message after it, make one turn: templates may demand that turns alternate.
fn tool_results_as_user_messages(messages: Vec<Message>) -> Vec<Message> {
    let (mut turns, mut follows_result) = (Vec::<Message>::new(), false);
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

fn message_json(message: Message, capabilities: &Capabilities) -> Value {
    let Message { role, content, reasoning, calls, call_id, other } = message;
    let fits = |support: &CallSupport| {
        (support.supports_parallel_calls || calls.len() == 1) && (!support.needs_null_content || content.is_empty())
    };
    let mut fields = Map::from_iter([("role".into(), json!(role)), ("content".into(), json!(content))]);
    match capabilities.calls.filter(fits) {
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
        fields.extend(["reasoning_content", "reasoning", "thinking"].map(|name| (name.into(), json!(reasoning))));
    }
    fields.extend(other);
    fields.into()
}

fn call_json(call: &ToolCall, support: CallSupport) -> Value {
    let arguments = match &call.arguments {
        Value::String(_) if !support.accepts_string_arguments => {
            serde_json::from_str(&call.arguments_text()).unwrap_or_else(|_| call.arguments.clone())
        }
        _ if !support.accepts_object_arguments => json!(call.arguments_text()),
        given => given.clone(),
    };
    let id = call.id.iter().map(|id| ("id".into(), json!(id)));
    let function = json!({"name": call.name, "arguments": arguments});
    Map::from_iter(id.chain([("type".into(), json!("function")), ("function".into(), function)])).into()
}
