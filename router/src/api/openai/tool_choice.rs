//! `tool_choice`, as chat completions, responses and TGI spell it.

use std::collections::HashSet;

use serde::Deserialize;
use utoipa::ToSchema;

use crate::api::common::error::ApiError;
use crate::api::common::request::content::{ObjectReader, TypedObject};
use crate::api::common::request::tools::{RequestedChoice, ToolName};

// The `tool_choice` field. Chat completions nest a tool's name, responses do not, and TGI takes the bare name.
#[derive(Deserialize, ToSchema)]
#[serde(untagged, expecting = "expected `auto`, `none`, `required`, or a function")]
pub enum WireToolChoice {
    /// `auto`, `none`, `required`, or a function's name.
    Word(String),
    /// A `function` or a `custom` tool by its name, or a list of `allowed_tools`.
    Object(TypedObject),
}

impl WireToolChoice {
    /// Converts the field, whose default is `auto`.
    pub fn resolve(given: Option<Self>) -> Result<RequestedChoice, ApiError> {
        let mut choice = match given {
            None => return Ok(RequestedChoice::Auto),
            Some(Self::Word(word)) => return Ok(mode(&word).unwrap_or(RequestedChoice::Named(ToolName::plain(word)))),
            Some(Self::Object(object)) => ObjectReader::new(object, "tool_choice".into()),
        };
        if choice.r#type == "allowed_tools" {
            return allowed_tools(choice.object("allowed_tools")?.unwrap_or(choice));
        }
        // Clients that also speak Anthropic's dialect send `{"type": "auto"}`.
        match (mode(&choice.r#type), tool_reference(&mut choice)?) {
            (_, Some(name)) => Ok(RequestedChoice::Named(name)),
            (Some(mode), None) => Ok(mode),
            (None, None) => Err(RequestedChoice::hosted_tool_error(&choice.r#type)),
        }
    }
}

fn mode(word: &str) -> Option<RequestedChoice> {
    match word.to_ascii_lowercase().as_str() {
        "none" => Some(RequestedChoice::None),
        "auto" => Some(RequestedChoice::Auto),
        "required" => Some(RequestedChoice::Required),
        _ => None,
    }
}

/// Reads a reference to one tool. Returns `None` unless the tool is of a type that the client runs.
pub fn tool_reference(reference: &mut ObjectReader) -> Result<Option<ToolName>, ApiError> {
    for nesting in ["function", "custom"] {
        if let Some(mut nested) = reference.object(nesting)? {
            return Ok(Some(ToolName::plain(nested.required::<String>("name")?)));
        }
    }
    Ok(match reference.r#type.as_str() {
        "" | "function" | "custom" | "tool" => Some(ToolName::read(reference)?),
        "tool_search" => Some(ToolName::plain("tool_search")),
        _ => None,
    })
}

fn allowed_tools(mut allowed: ObjectReader) -> Result<RequestedChoice, ApiError> {
    let must_call = match allowed.optional::<String>("mode")?.as_deref() {
        None | Some("auto") => false,
        Some("required") => true,
        Some(_) => return Err(ApiError::invalid(&allowed.path_of("mode"), "must be `auto` or `required`")),
    };
    let (mut tools, mut namespaces) = (Vec::new(), HashSet::new());
    for mut reference in allowed.objects("tools")? {
        if reference.r#type == "namespace" {
            namespaces.insert(reference.required("name")?);
        } else {
            tools.extend(tool_reference(&mut reference)?);
        }
    }
    Ok(RequestedChoice::Allowed { tools, namespaces, must_call })
}
