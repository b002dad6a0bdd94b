//! The names of a client's tools, and the way back to them from the names that the model calls.

use std::collections::HashMap;
use std::sync::Arc;

use crate::api::common::error::ApiError;
use crate::api::common::request::content::ObjectReader;

/// A tool's name, as the client knows it.
#[derive(Clone, Debug, Eq, Hash, PartialEq)]
pub struct ToolName {
    pub namespace: Option<String>,
    pub name: String,
}

impl ToolName {
    pub fn plain(name: impl Into<String>) -> Self {
        Self { namespace: None, name: name.into() }
    }

    /// Takes the `name` and any `namespace` of a call, or of a reference to a tool.
    pub fn read(object: &mut ObjectReader) -> Result<Self, ApiError> {
        let namespace = object.optional::<String>("namespace")?.filter(|namespace| !namespace.is_empty());
        Ok(Self { namespace, name: object.required("name")? })
    }

    /// The namespace and the name as one word, joined as DeepSeek's library joins them.
    pub(super) fn flattened(&self) -> String {
        let Self { namespace: Some(namespace), name } = self else { return self.name.clone() };
        let separator = if namespace.ends_with('_') || name.starts_with('_') { "" } else { "__" };
        format!("{namespace}{separator}{name}")
    }
}

/// The form in which the client expects calls to a tool.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ToolKind {
    Function,
    /// OpenAI's `custom` tool, whose input is free text.
    Custom,
    /// OpenAI's `tool_search`, when the client runs it.
    Search,
}

/// A tool, as the client declared it.
#[derive(Clone, Debug, PartialEq)]
pub struct ClientTool {
    pub name: ToolName,
    pub kind: ToolKind,
}

/// The client's tools, by the names that the model may write.
#[derive(Clone, Default)]
pub struct ClientTools(Arc<HashMap<String, ClientTool>>);

impl ClientTools {
    /// `tools` pairs each function's name with the tool that it stands for.
    pub(super) fn new<'a>(tools: impl Iterator<Item = (&'a str, &'a ClientTool)> + Clone) -> Self {
        // An agent's prompt calls a namespace's tool `name` or `namespace.name`, so the model may too. Such an alias
        // counts only if it can mean one tool.
        let mut aliases = HashMap::new();
        for (_, tool) in tools.clone() {
            let ToolName { namespace: Some(namespace), name } = &tool.name else { continue };
            for alias in [name.clone(), format!("{namespace}.{name}")] {
                aliases.entry(alias).and_modify(|meaning| *meaning = None).or_insert(Some(tool));
            }
        }
        let mut by_name: HashMap<_, _> =
            aliases.into_iter().filter_map(|(alias, tool)| Some((alias, tool?.clone()))).collect();
        by_name.extend(tools.map(|(name, tool)| (name.into(), tool.clone())));
        Self(Arc::new(by_name))
    }

    /// The tool that the model calls by `name`. An unknown name is passed on as a function's, for the client to refuse.
    pub fn called(&self, name: &str) -> ClientTool {
        let unknown = || ClientTool { name: ToolName::plain(name), kind: ToolKind::Function };
        self.0.get(name).cloned().unwrap_or_else(unknown)
    }
}
