//! A request's tools, which all chat dialects collect and validate in the same way.
//!
//! A model knows only functions with plain names. Every other tool that the client runs is offered as such a function,
//! and `ClientTools` maps the model's calls back.

mod choice;
mod custom;
mod names;

use std::collections::{HashMap, HashSet};

use serde_json::{Map, Value};

pub use self::choice::RequestedChoice;
pub use self::custom::{CUSTOM_INPUT, custom_arguments, custom_function};
pub use self::names::{ClientTool, ClientTools, ToolKind, ToolName};
use crate::api::common::error::ApiError;
use crate::chat::{Tool, Tools};
use crate::limits::{MAX_TOOL_NAME_BYTES, MAX_TOOLS};

/// The tools that a request declares, in its `tools` or in the course of its conversation.
#[derive(Default)]
pub struct ToolSet {
    declared: Vec<DeclaredTool>,
    /// The index of each tool in `declared`.
    positions: HashMap<ToolName, usize>,
    /// The functions' names that are in use.
    function_names: HashSet<String>,
    /// The names of tools outside any namespace, which a namespace's tool must not take.
    reserved_names: HashSet<String>,
}

struct DeclaredTool {
    client: ClientTool,
    /// The function that the model is offered.
    tool: Tool,
    is_withdrawn: bool,
}

impl ToolSet {
    /// Creates an empty set for a request whose `tools` has `count` entries.
    pub fn for_entries(count: usize) -> Result<Self, ApiError> {
        check_count(count).map(|()| Self::default())
    }

    /// Keeps `name` for a tool outside any namespace, which is about to be added.
    pub fn reserve_name(&mut self, name: &str) {
        self.reserved_names.insert(name.into());
    }

    /// Adds a tool, as OpenAI's `function` object. A tool that is declared again keeps its place, and takes the later
    /// definition. `path` names the declaration in errors. Returns the function's name.
    pub fn add(
        &mut self,
        path: &str,
        kind: ToolKind,
        namespace: Option<&str>,
        mut function: Map<String, Value>,
    ) -> Result<String, ApiError> {
        function.retain(|_, value| !value.is_null());
        let given_name = function.get("name").and_then(Value::as_str).unwrap_or_default();
        let name = ToolName { namespace: namespace.map(String::from), name: given_name.into() };
        if given_name.is_empty() || !is_valid_name(&name.flattened()) {
            let rule =
                format!("needs a `name` of 1 to {MAX_TOOL_NAME_BYTES} bytes, on one line and without \" \\ < or `");
            return Err(ApiError::invalid(path, rule));
        }
        if let Some(parameters) = function.get_mut("parameters") {
            let not_a_schema = || ApiError::invalid(path, "has parameters that are not a JSON schema object");
            *parameters = schema_object(parameters.take()).ok_or_else(not_a_schema)?.into();
        }
        let function_name = self.find(&name).map_or_else(|| self.unused_name(&name), |known| known.tool.name.clone());
        function["name"] = function_name.clone().into();
        self.function_names.insert(function_name.clone());
        let position = *self.positions.entry(name.clone()).or_insert(self.declared.len());
        let tool = Tool { name: function_name.clone(), function };
        let declared = DeclaredTool { client: ClientTool { name, kind }, tool, is_withdrawn: false };
        match self.declared.get_mut(position) {
            Some(earlier) => *earlier = declared,
            None => self.declared.push(declared),
        }
        check_count(self.declared.len())?;
        Ok(function_name)
    }

    pub fn is_empty(&self) -> bool {
        self.declared.is_empty()
    }

    pub fn contains(&self, name: &ToolName) -> bool {
        self.positions.contains_key(name)
    }

    /// Withdraws a declared tool from the model, or offers it again.
    pub fn set_withdrawn(&mut self, name: &ToolName, is_withdrawn: bool) {
        if let Some(&position) = self.positions.get(name) {
            self.declared[position].is_withdrawn = is_withdrawn;
        }
    }

    /// Withdraws every tool for which `is_selected` holds.
    pub fn withdraw_where(&mut self, is_selected: impl Fn(&ToolName) -> bool) {
        for declared in &mut self.declared {
            declared.is_withdrawn |= is_selected(&declared.client.name);
        }
    }

    /// The name under which the model knows a tool. An earlier call may be to a tool that is no longer declared.
    pub fn function_name(&self, name: &ToolName) -> String {
        self.find(name).map_or_else(|| name.flattened(), |declared| declared.tool.name.clone())
    }

    fn find(&self, name: &ToolName) -> Option<&DeclaredTool> {
        self.positions.get(name).map(|&position| &self.declared[position])
    }

    /// Chooses the function's name for a new tool, with a number after it if it would clash with another's.
    fn unused_name(&self, name: &ToolName) -> String {
        let is_free = |candidate: &String| {
            let is_reserved = name.namespace.is_some() && self.reserved_names.contains(candidate);
            !is_reserved && !self.function_names.contains(candidate)
        };
        let flattened = name.flattened();
        let numbered = (1..).map(|number| format!("{flattened}_{number}"));
        [flattened.clone()].into_iter().chain(numbered).find(is_free).expect("the numbers never end")
    }

    /// The client's tools, by the names under which the model may call them.
    pub fn client_tools(&self) -> ClientTools {
        ClientTools::new(self.declared.iter().map(|declared| (declared.tool.name.as_str(), &declared.client)))
    }

    /// Applies `tool_choice`. Returns `None` if the model may call no tool.
    ///
    /// `parallel` says whether one answer may make several calls, and `preamble` is the client's own text with which
    /// to introduce the tools.
    pub fn resolve(
        mut self,
        choice: RequestedChoice,
        parallel: bool,
        preamble: Option<String>,
    ) -> Result<Option<Tools>, ApiError> {
        let Some(choice) = choice.apply(&mut self)? else { return Ok(None) };
        let offered = self.declared.into_iter().filter(|declared| !declared.is_withdrawn);
        let offered = Vec::from_iter(offered.map(|declared| declared.tool));
        let preamble = preamble.filter(|preamble| !preamble.is_empty());
        Ok((!offered.is_empty()).then_some(Tools { offered, choice, parallel, preamble }))
    }
}

/// Builds OpenAI's `function` object. `strict` is left out unless it is set, since the model sees every field.
pub fn function(name: String, description: Option<String>, parameters: Value, is_strict: bool) -> Map<String, Value> {
    Map::from_iter([
        ("name".into(), name.into()),
        ("description".into(), description.into()),
        ("parameters".into(), parameters),
        ("strict".into(), is_strict.then_some(true).into()),
    ])
}

/// Reads a function's `parameters`. The schema `true` allows anything, and PHP writes an empty object as `[]`.
fn schema_object(parameters: Value) -> Option<Map<String, Value>> {
    match parameters {
        Value::Object(schema) => Some(schema),
        Value::String(text) => serde_json::from_str(&text).ok(),
        Value::Bool(true) => Some(Map::new()),
        Value::Array(items) if items.is_empty() => Some(Map::new()),
        _ => None,
    }
}

fn check_count(count: usize) -> Result<(), ApiError> {
    if count > MAX_TOOLS {
        return Err(ApiError::invalid("tools", format!("supports up to {MAX_TOOLS} entries. Given: {count}")));
    }
    Ok(())
}

/// True if every tool-call syntax can hold the name without escaping.
fn is_valid_name(name: &str) -> bool {
    let is_markup = |character: char| character.is_control() || "\"\\<`".contains(character);
    name.len() <= MAX_TOOL_NAME_BYTES && name.trim() == name && !name.contains(is_markup)
}
