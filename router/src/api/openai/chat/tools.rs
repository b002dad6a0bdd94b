//! The tools of a chat completion request, and the calls in its earlier messages.

use serde::Deserialize;
use serde_json::{Map, Value, json};
use utoipa::ToSchema;

use crate::api::common::error::{ApiError, required};
use crate::api::common::request::content::{ObjectReader, TypedObject};
use crate::api::common::request::tools::{ToolKind, ToolSet, custom_arguments, custom_function};
use crate::chat::ToolCall;

// A tool of the type `function` or `custom`. Hosted tools are left out.
#[derive(Deserialize, ToSchema)]
#[serde(expecting = "a tool object")]
pub struct ChatTool {
    #[schema(example = "function")]
    r#type: Option<String>,
    /// A `name`, and perhaps a `description`, `parameters` and `strict`.
    #[schema(example = json!({"name": "dive", "parameters": {"properties": {"metres": {"type": "integer"}}}}))]
    function: Option<Map<String, Value>>,
    /// A `name`, and perhaps a `description` and a `format`.
    custom: Option<TypedObject>,
}

// A call that the assistant made earlier, to a function or to a custom tool.
#[derive(Deserialize, ToSchema)]
#[serde(expecting = "a tool call object")]
pub struct PastCall {
    id: Option<String>,
    function: Option<PastFunction>,
    custom: Option<PastCustomCall>,
}

#[derive(Deserialize, ToSchema)]
#[serde(expecting = "an object")]
pub struct PastFunction {
    /// A client that missed the start of a streamed call has no name for it.
    name: Option<String>,
    /// JSON text, or an object.
    arguments: Option<Value>,
}

#[derive(Deserialize, ToSchema)]
#[serde(expecting = "an object")]
struct PastCustomCall {
    name: String,
    input: Option<String>,
}

impl PastFunction {
    pub fn into_call(self, id: Option<String>) -> ToolCall {
        ToolCall { id, name: self.name.unwrap_or_default(), arguments: self.arguments.unwrap_or_else(|| json!({})) }
    }
}

impl PastCall {
    /// `path` names the call in errors.
    pub fn convert(self, path: &str) -> Result<ToolCall, ApiError> {
        match (self.custom, self.function) {
            (Some(PastCustomCall { name, input }), _) => {
                Ok(ToolCall { id: self.id, name, arguments: custom_arguments(input.unwrap_or_default()) })
            }
            (None, Some(function)) => Ok(function.into_call(self.id)),
            (None, None) => Err(ApiError::invalid(path, "needs `function`")),
        }
    }
}

/// Collects the tools that the client runs.
pub fn declare(tools: Vec<ChatTool>) -> Result<ToolSet, ApiError> {
    let mut set = ToolSet::for_entries(tools.len())?;
    for (index, tool) in tools.into_iter().enumerate() {
        let path = format!("tools[{index}]");
        match (tool.r#type.as_deref().unwrap_or("function"), tool.custom, tool.function) {
            ("custom", Some(custom), _) => {
                let function = custom_function(ObjectReader::new(custom, format!("{path}.custom")))?;
                set.add(&path, ToolKind::Custom, None, function)?;
            }
            ("custom", None, _) => {
                return Err(ApiError::invalid(&format!("{path}.type"), "is `custom`, which needs a `custom` object"));
            }
            ("function", _, function) | (_, _, function @ Some(_)) => {
                let function = required(&format!("{path}.function"), function)?;
                set.add(&path, ToolKind::Function, None, with_parameters(function))?;
            }
            _ => {}
        }
    }
    Ok(set)
}

/// TGI also accepts a function's `parameters` under the name `arguments`.
fn with_parameters(mut function: Map<String, Value>) -> Map<String, Value> {
    if let Some(arguments) = function.shift_remove("arguments")
        && function.get("parameters").is_none_or(Value::is_null)
    {
        function.insert("parameters".into(), arguments);
    }
    function
}
