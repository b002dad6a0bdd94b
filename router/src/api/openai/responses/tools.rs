//! The tools of a Responses request, which come in `tools` and in some input items.

use serde_json::{Map, Value};

use crate::api::common::error::ApiError;
use crate::api::common::request::content::ObjectReader;
use crate::api::common::request::tools::{ToolKind, ToolName, ToolSet, custom_function, function};
use crate::api::openai::tool_choice::tool_reference;
use crate::limits::MAX_TOOL_NAME_BYTES;

/// The function's name for a `tool_search` tool, which has no name of its own.
pub const TOOL_SEARCH: &str = "tool_search";

/// Adds a list of tools to `set`. Hosted tools, such as web search, are left out. Returns the functions' names.
pub fn declare(set: &mut ToolSet, tools: Vec<ObjectReader>) -> Result<Vec<String>, ApiError> {
    for tool in tools.iter().filter(|tool| tool.r#type != "namespace") {
        if let Some(name) = tool.peek("name").and_then(Value::as_str) {
            set.reserve_name(name);
        }
    }
    let mut names = Vec::new();
    for tool in tools {
        let (namespace, members) = expand_namespace(tool)?;
        for member in members {
            names.extend(declare_one(set, namespace.as_deref(), member)?);
        }
    }
    Ok(names)
}

/// Applies the `tools` of a `configuration_update` item, which has `replace`, or `add` and `remove`.
pub fn update(set: &mut ToolSet, mut update: ObjectReader) -> Result<(), ApiError> {
    if update.peek("replace").is_some() {
        set.withdraw_where(|_| true);
    }
    for mut reference in update.objects("remove")? {
        if reference.r#type == "namespace" {
            let namespace = Some(reference.required("name")?);
            set.withdraw_where(|name| name.namespace == namespace);
        } else if let Some(name) = tool_reference(&mut reference)? {
            set.set_withdrawn(&name, true);
        }
    }
    for entry in update.objects("replace")?.into_iter().chain(update.objects("add")?) {
        let (namespace, members) = expand_namespace(entry)?;
        for member in members {
            let text = |field| member.peek(field).and_then(Value::as_str).map(String::from);
            let name = ToolName {
                namespace: namespace.clone().or_else(|| text("namespace")),
                name: text("name").unwrap_or_default(),
            };
            let is_reference = ["description", "parameters", "format"].iter().all(|field| member.peek(field).is_none());
            if is_reference && set.contains(&name) {
                set.set_withdrawn(&name, false);
            } else {
                declare_one(set, name.namespace.as_deref(), member)?;
            }
        }
    }
    Ok(())
}

/// Returns a namespace's name and its tools. Any other tool is returned as it is.
fn expand_namespace(mut tool: ObjectReader) -> Result<(Option<String>, Vec<ObjectReader>), ApiError> {
    if tool.r#type != "namespace" {
        return Ok((None, vec![tool]));
    }
    let name: String = tool.required("name")?;
    if name.len() > MAX_TOOL_NAME_BYTES {
        return Err(ApiError::invalid(
            &tool.path_of("name"),
            format_args!("may have up to {MAX_TOOL_NAME_BYTES} bytes"),
        ));
    }
    Ok((Some(name), tool.objects("tools")?))
}

fn declare_one(set: &mut ToolSet, namespace: Option<&str>, mut tool: ObjectReader) -> Result<Option<String>, ApiError> {
    let path = tool.path.clone();
    let is_run_by_client = tool.peek("execution").is_some_and(|execution| execution == "client");
    let (kind, function) = match tool.r#type.as_str() {
        "" | "function" => (ToolKind::Function, read_function(tool.optional("name")?.unwrap_or_default(), tool)?),
        "custom" => (ToolKind::Custom, custom_function(tool)?),
        TOOL_SEARCH if is_run_by_client => (ToolKind::Search, read_function(TOOL_SEARCH.into(), tool)?),
        _ => return Ok(None),
    };
    set.add(&path, kind, namespace, function).map(Some)
}

fn read_function(name: String, mut tool: ObjectReader) -> Result<Map<String, Value>, ApiError> {
    let parameters = tool.optional("parameters")?.unwrap_or_default();
    Ok(function(name, tool.optional("description")?, parameters, tool.optional("strict")? == Some(true)))
}
