//! Definitions for the tools that Anthropic specifies and the client runs.
//!
//! A request gives such a tool no description or schema, because Claude was trained on it. Other models need both.

use serde_json::{Value, json};

/// Returns the description and the schema for a versioned tool type, such as `bash_20250124`.
///
/// The computer and browser tools have none, since they need a model that sees screenshots.
pub fn definition(tool_type: &str) -> Option<(&'static str, Value)> {
    let (family, _version) = tool_type.rsplit_once('_')?;
    match family {
        "bash" => Some(("Runs a command in a bash session that lasts between calls.", bash_schema())),
        "text_editor" => Some(("Views, creates and edits text files.", editor_schema())),
        "memory" => Some(("Keeps notes between conversations, in files under /memories.", memory_schema())),
        _ => None,
    }
}

fn parameter(r#type: &str, description: &str) -> Value {
    json!({"type": r#type, "description": description})
}

fn bash_schema() -> Value {
    json!({
        "type": "object",
        "properties": {
            "command": parameter("string", "The command to run."),
            "restart": parameter("boolean", "True to start a new session instead."),
        },
    })
}

fn editor_schema() -> Value {
    json!({
        "type": "object",
        "properties": {
            "command": {"type": "string", "enum": ["view", "create", "str_replace", "insert"]},
            "path": parameter("string", "The file, or for `view` a directory."),
            "view_range": {
                "type": "array",
                "items": {"type": "integer"},
                "description": "For `view`: the first and the last line, counted from 1.",
            },
            "file_text": parameter("string", "For `create`: the whole file."),
            "old_str": parameter("string", "For `str_replace`: text that occurs exactly once in the file."),
            "new_str": parameter("string", "For `str_replace`: the text to put in its place."),
            "insert_line": parameter("integer", "For `insert`: the line after which to insert, or 0 for the top."),
            "insert_text": parameter("string", "For `insert`: the text to insert."),
        },
        "required": ["command", "path"],
    })
}

/// The memory tool is the editor with two more commands.
fn memory_schema() -> Value {
    let mut schema = editor_schema();
    let properties = &mut schema["properties"];
    properties["command"]["enum"] = json!(["view", "create", "str_replace", "insert", "delete", "rename"]);
    properties["old_path"] = parameter("string", "For `rename`, which takes no `path`: the present path.");
    properties["new_path"] = parameter("string", "For `rename`: the new path.");
    schema["required"] = json!(["command"]);
    schema
}
