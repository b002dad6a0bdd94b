//! A request's `tool_choice`, checked against its tools.

use std::collections::HashSet;

use super::{ToolName, ToolSet};
use crate::api::common::error::ApiError;
use crate::chat::ToolChoice;

/// `tool_choice` in no dialect's terms, but with the client's names for the tools.
pub enum RequestedChoice {
    None,
    Auto,
    Required,
    Named(ToolName),
    /// OpenAI's `allowed_tools`: the model is offered only these tools, and all those of these namespaces.
    Allowed {
        tools: Vec<ToolName>,
        namespaces: HashSet<String>,
        must_call: bool,
    },
}

impl RequestedChoice {
    /// The error for a choice that forces a tool which only its provider can run.
    pub fn hosted_tool_error(name: &str) -> ApiError {
        refusal(format!("asks for `{name:.40}`, a built-in tool that this server does not have"))
    }

    /// Withdraws the tools that are not allowed, and returns the choice among the rest. `None` forbids tool calls.
    pub(super) fn apply(self, set: &mut ToolSet) -> Result<Option<ToolChoice>, ApiError> {
        let must_call = match self {
            Self::None => return Ok(None),
            Self::Named(name) => return Ok(Some(ToolChoice::Named(set.function_name(&declared_name(set, &name)?)))),
            Self::Auto => false,
            Self::Required => true,
            Self::Allowed { tools, namespaces, must_call } => {
                let tools: HashSet<_> = HashSet::from_iter(tools);
                let tools = tools.iter().map(|name| declared_name(set, name)).collect::<Result<HashSet<_>, _>>()?;
                let is_in_namespace = |name: &ToolName| name.namespace.as_ref().is_some_and(|n| namespaces.contains(n));
                set.withdraw_where(|name| !tools.contains(name) && !is_in_namespace(name));
                must_call
            }
        };
        if must_call && set.declared.iter().all(|declared| declared.is_withdrawn) {
            return Err(refusal("asks for a call, but there are no `tools` that the client runs".into()));
        }
        Ok(Some(if must_call { ToolChoice::Required } else { ToolChoice::Auto }))
    }
}

/// Finds the tool that a choice names. The choice may leave out the tool's namespace, as OpenAI's types do.
fn declared_name(set: &ToolSet, name: &ToolName) -> Result<ToolName, ApiError> {
    let in_any_namespace = || {
        let mut declared = set.declared.iter().filter(|_| name.namespace.is_none());
        declared.find(|declared| declared.client.name.name == name.name || declared.tool.name == name.name)
    };
    match set.find(name).or_else(in_any_namespace).filter(|declared| !declared.is_withdrawn) {
        Some(declared) => Ok(declared.client.name.clone()),
        None => Err(refusal(format!("names `{:.40}`, which is not among the `tools` that the client runs", name.name))),
    }
}

fn refusal(rule: String) -> ApiError {
    ApiError::invalid("tool_choice", rule).with_type("tool_error")
}
