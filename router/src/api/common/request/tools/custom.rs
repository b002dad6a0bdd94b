//! OpenAI's `custom` tool, whose input is free text. The model is offered a function with that text as its one
//! parameter.

use serde_json::{Map, Value, json};

use super::function;
use crate::api::common::error::ApiError;
use crate::api::common::request::content::{ObjectReader, append_paragraph};

/// The name of the one parameter, as in DeepSeek's library.
pub const CUSTOM_INPUT: &str = "input";

/// Converts a custom tool's `name`, `description` and `format` to OpenAI's `function` object.
pub fn custom_function(mut tool: ObjectReader) -> Result<Map<String, Value>, ApiError> {
    let mut description: String = tool.optional("description")?.unwrap_or_default();
    // Codex's descriptions forbid JSON, which would otherwise read as a ban on the call's own syntax.
    let usage = format!("Call this tool like any other, with its whole free-form text as `{CUSTOM_INPUT}`.");
    append_paragraph(&mut description, &usage);
    if let Some(mut format) = tool.object("format")?.filter(|format| format.r#type == "grammar") {
        // Chat completions nest the grammar, and responses do not.
        let mut grammar = format.object("grammar")?.unwrap_or(format);
        let syntax: String = grammar.required("syntax")?;
        let definition: String = grammar.required("definition")?;
        append_paragraph(&mut description, &format!("The text must match this {syntax} grammar:\n{definition}"));
    }
    let parameters = json!({
        "type": "object",
        "additionalProperties": false,
        "properties": {CUSTOM_INPUT: {"type": "string"}},
        "required": [CUSTOM_INPUT],
    });
    Ok(function(tool.optional("name")?.unwrap_or_default(), Some(description), parameters, false))
}

/// The arguments that the model wrote for an earlier call to a custom tool.
pub fn custom_arguments(input: String) -> Value {
    json!({CUSTOM_INPUT: input})
}
