//! The tools of a Messages request, and its `tool_choice`.

use serde::Deserialize;
use serde_json::Value;
use utoipa::ToSchema;

use super::built_in_tools;
use crate::api::common::error::{ApiError, required};
use crate::api::common::request::content::ObjectReader;
use crate::api::common::request::tools::{RequestedChoice, ToolKind, ToolName, ToolSet, function};
use crate::chat::Tools;

#[derive(Default, Deserialize, ToSchema)]
#[serde(expecting = "an object")]
pub struct InputToolChoice {
    r#type: InputToolMode,
    name: Option<String>,
    disable_parallel_tool_use: Option<bool>,
}

#[derive(Default, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
enum InputToolMode {
    #[default]
    Auto,
    Any,
    Tool,
    None,
}

impl InputToolChoice {
    /// Returns the tools that the model may call, if there are any.
    pub fn resolve(self, tools: ToolSet) -> Result<Option<Tools>, ApiError> {
        let choice = match self.r#type {
            InputToolMode::Auto => RequestedChoice::Auto,
            InputToolMode::Any => RequestedChoice::Required,
            InputToolMode::Tool => RequestedChoice::Named(ToolName::plain(required("tool_choice.name", self.name)?)),
            InputToolMode::None => RequestedChoice::None,
        };
        tools.resolve(choice, self.disable_parallel_tool_use != Some(true), None)
    }
}

/// Adds a tool to `set`, whatever its `defer_loading`. A server tool, such as web search, is left out.
pub fn declare(set: &mut ToolSet, mut tool: ObjectReader) -> Result<(), ApiError> {
    let is_clients_own =
        matches!(tool.r#type.as_str(), "" | "custom" | "function") || tool.peek("input_schema").is_some();
    let (description, parameters) = if is_clients_own {
        (tool.optional("description")?, tool.optional::<Value>("input_schema")?.unwrap_or_default())
    } else if let Some((description, parameters)) = built_in_tools::definition(&tool.r#type) {
        (Some(description.into()), parameters)
    } else {
        return Ok(());
    };
    let name = tool.optional("name")?.unwrap_or_default();
    let function = function(name, description, parameters, tool.optional("strict")? == Some(true));
    set.add(&tool.path, ToolKind::Function, None, function)?;
    Ok(())
}

/// Applies a `tool_addition` or a `tool_removal` block.
pub fn update(set: &mut ToolSet, mut block: ObjectReader) -> Result<(), ApiError> {
    let mut tool = required(&block.path_of("tool"), block.object("tool")?)?;
    if let Some(definition) = tool.object("definition")? {
        return declare(set, definition);
    }
    if tool.r#type == "tool_reference" {
        set.set_withdrawn(&ToolName::read(&mut tool)?, block.r#type == "tool_removal");
    }
    Ok(())
}
