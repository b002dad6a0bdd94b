//! A request's tools, as a template's `tools` variable or as text for the system prompt.

use serde_json::{Value, json};

use super::capabilities::{Capabilities, ToolList};
use crate::chat::conversation::{Message, Tool, Tools};
use crate::chat::tojson::dumps;
use crate::chat::tools::{DEEPSEEK_V3_1, ToolSyntax};

const DEFAULT_PREAMBLE: &str = "You can call these tools:";

// DeepSeek-V3.1's template lists no tools. The model was trained on the wording of its model card, which this matches.
const V3_1_PREAMBLE: &str = "You have access to the following tools:";
const V3_1_RULES: &str = "IMPORTANT: ALWAYS adhere to this exact format for tool use:
<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>tool_call_name<｜tool▁sep｜>tool_call_arguments<｜tool▁call▁end｜>\
{additional_tool_calls}<｜tool▁calls▁end｜>

Where:
- `tool_call_name` must be an exact match to one of the available tools
- `tool_call_arguments` must be valid JSON that strictly follows the tool's Parameters Schema
- For multiple tool calls, chain them directly without separators or spaces";

/// The value of the `tools` variable, or `None` if the template is not to list them.
pub fn variable(tools: &Tools, list: ToolList) -> Option<Value> {
    let tool_json = |tool: &Tool| {
        let mut function = tool.function.clone();
        if list == ToolList::Completed {
            function.entry("description").or_insert(json!(""));
            function.entry("parameters").or_insert_with(no_parameters);
        }
        json!({"type": "function", "function": function})
    };
    (list != ToolList::InSystemPrompt).then(|| tools.offered.iter().map(tool_json).collect())
}

/// Adds to the system prompt whatever the template does not write about the tools.
pub fn add_instructions(messages: &mut Vec<Message>, tools: &Tools, capabilities: &Capabilities) {
    let is_v3_1 = std::ptr::addr_eq(capabilities.syntax, &DEEPSEEK_V3_1);
    let text = match capabilities.tool_list {
        ToolList::InSystemPrompt if is_v3_1 => Some(describe_for_v3_1(tools)),
        ToolList::InSystemPrompt => Some(describe(tools, capabilities.syntax)),
        ToolList::AsGiven | ToolList::Completed => tools.preamble.clone(),
    };
    let Some(text) = text else { return };
    match messages.iter_mut().take_while(|message| message.role == "system").last() {
        Some(system) => system.content.extend(["\n\n", &text]),
        None if is_v3_1 => messages.insert(0, Message::new("system", format!("\n\n{text}"))),
        None => messages.insert(0, Message::new("system", text)),
    }
}

fn describe(tools: &Tools, syntax: &dyn ToolSyntax) -> String {
    let preamble = tools.preamble.as_deref().unwrap_or(DEFAULT_PREAMBLE);
    let listed: Vec<_> = tools.offered.iter().map(|tool| dumps(&tool.function.clone().into())).collect();
    let example = syntax.write(&[("tool_name", r#"{"parameter": "value"}"#)]);
    format!("{preamble}\n{}\n\nTo call a tool, answer in exactly this form:\n{example}", listed.join("\n"))
}

fn describe_for_v3_1(tools: &Tools) -> String {
    let section = |Tool { function, .. }: &Tool| {
        let text = |key| function.get(key).and_then(Value::as_str).unwrap_or_default();
        let parameters = dumps(&function.get("parameters").cloned().unwrap_or_else(no_parameters));
        format!("### {}\nDescription: {}\n\nParameters: {parameters}\n\n", text("name"), text("description"))
    };
    let preamble = tools.preamble.as_deref().unwrap_or(V3_1_PREAMBLE);
    format!("## Tools\n{preamble}\n\n{}{V3_1_RULES}", String::from_iter(tools.offered.iter().map(section)))
}

fn no_parameters() -> Value {
    json!({"type": "object", "properties": {}})
}
