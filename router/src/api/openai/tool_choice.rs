//! `tool_choice`, as chat completions, responses and TGI spell it.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::chat::ToolChoice;

// The `tool_choice` field. Chat completions nest a function's name, responses do not, and TGI takes the bare name.
#[derive(Deserialize, Serialize, ToSchema)]
#[serde(untagged, expecting = "expected `auto`, `none`, `required`, or a function")]
pub enum WireToolChoice {
    /// `auto`, `none`, `required`, or a function's name.
    Word(String),
    Nested {
        function: FunctionName,
    },
    Flat(FunctionName),
}

// The function that the model must call.
#[derive(Deserialize, Serialize, ToSchema)]
pub struct FunctionName {
    name: String,
}

impl WireToolChoice {
    /// Converts the field, whose default is `auto`. Returns `None` if it forbids tool calls.
    pub fn resolve(given: Option<Self>) -> Option<ToolChoice> {
        match given {
            None => Some(ToolChoice::Auto),
            Some(Self::Word(word)) => match word.as_str() {
                "none" => None,
                "auto" => Some(ToolChoice::Auto),
                "required" => Some(ToolChoice::Required),
                _ => Some(ToolChoice::Named(word)),
            },
            Some(Self::Nested { function } | Self::Flat(function)) => Some(ToolChoice::Named(function.name)),
        }
    }
}
