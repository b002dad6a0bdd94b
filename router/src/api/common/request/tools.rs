//! Validation of a request's tools, which all chat dialects share.

use serde_json::{Map, Value};

use crate::api::common::error::ApiError;
use crate::chat::{Tool, ToolChoice, Tools};
use crate::limits::{MAX_TOOL_NAME_BYTES, MAX_TOOLS};

/// A request's tools, once its dialect has put them in OpenAI's form.
pub struct RequestedTools {
    /// Each function has a `name`, and may have a `description`, `parameters` and `strict`.
    pub functions: Vec<Map<String, Value>>,
    /// `None` forbids tool calls.
    pub choice: Option<ToolChoice>,
    /// Whether one answer may make several calls.
    pub parallel: bool,
    /// The client's own text with which to introduce the tools.
    pub preamble: Option<String>,
}

impl RequestedTools {
    /// Validates the tools. Returns `None` if there are none, or if the model may call none.
    pub fn resolve(self) -> Result<Option<Tools>, ApiError> {
        let Self { functions, choice, parallel, preamble } = self;
        if functions.len() > MAX_TOOLS {
            let rule = format!("supports up to {MAX_TOOLS} entries. Given: {}", functions.len());
            return Err(ApiError::invalid("tools", rule));
        }
        let offered = functions.into_iter().enumerate().map(validate_tool).collect::<Result<Vec<_>, _>>()?;
        let Some(choice) = choice else { return Ok(None) };
        check_choice(&choice, &offered)?;
        if offered.is_empty() {
            return Ok(None);
        }
        let preamble = preamble.filter(|preamble| !preamble.is_empty());
        Ok(Some(Tools { offered, choice, parallel, preamble }))
    }
}

fn check_choice(choice: &ToolChoice, offered: &[Tool]) -> Result<(), ApiError> {
    let rule = match choice {
        ToolChoice::Required if offered.is_empty() => "asks for a call, but there are no `tools`".to_owned(),
        ToolChoice::Named(name) if offered.iter().all(|tool| tool.name != *name) => {
            format!("names `{name:.40}`, which is not among the `tools`")
        }
        _ => return Ok(()),
    };
    Err(ApiError::invalid("tool_choice", rule).with_type("tool_error"))
}

fn validate_tool((index, mut function): (usize, Map<String, Value>)) -> Result<Tool, ApiError> {
    let invalid = |rule: &str| ApiError::invalid(&format!("tools[{index}]"), rule);
    function.retain(|_, value| !value.is_null());
    let Some(name) = function.get("name").and_then(Value::as_str).filter(|name| is_valid_name(name)) else {
        let rule = format!("needs a `name` of 1 to {MAX_TOOL_NAME_BYTES} bytes, on one line and without \" \\ < or `");
        return Err(invalid(&rule));
    };
    if function.get("parameters").is_some_and(|parameters| !parameters.is_object()) {
        return Err(invalid("has parameters that are not a JSON schema object"));
    }
    Ok(Tool { name: name.into(), function })
}

/// True if every tool-call syntax can hold the name without escaping.
fn is_valid_name(name: &str) -> bool {
    let is_markup = |character: char| character.is_control() || "\"\\<`".contains(character);
    (1..=MAX_TOOL_NAME_BYTES).contains(&name.len()) && name.trim() == name && !name.contains(is_markup)
}

/// Refuses the tools that a provider runs itself, such as web search.
pub fn check_tool_type(index: usize, given: Option<&str>, expected: &str) -> Result<(), ApiError> {
    let Some(given) = given.filter(|&given| given != expected) else {
        return Ok(());
    };
    let rule = format!("is `{given:.40}`: only `{expected}` is supported");
    Err(ApiError::invalid(&format!("tools[{index}].type"), rule))
}
