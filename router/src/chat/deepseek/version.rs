//! The versions of DeepSeek's prompt format, and the rules in which they differ.

use serde_json::{Value, json};

use crate::chat::conversation::{Message, Tool};
use crate::chat::normalize::{SystemRole, TurnRules, normalize};
use crate::chat::tools::{DSML_V3_2, DSML_V4, ToolSyntax};

/// A DeepSeek model whose prompt format is built in.
#[derive(Clone, Copy, PartialEq)]
pub enum Version {
    V3_2,
    V4,
}

impl Version {
    pub fn tool_syntax(self) -> &'static dyn ToolSyntax {
        match self {
            Self::V3_2 => &DSML_V3_2,
            Self::V4 => &DSML_V4,
        }
    }

    /// Rewrites messages as this version's turns.
    pub fn normalize(self, mut messages: Vec<Message>) -> Vec<Message> {
        // Neither version has a marker for a late system message, or writes ids.
        let common = TurnRules { system_role: SystemRole::First, result_ids: false, ..TurnRules::ANY };
        let rules = match self {
            // V3.2 drops a tool loop's reasoning at the next turn of the user or the developer.
            Self::V3_2 => {
                for round in messages.chunk_by_mut(|first, _| matches!(first.role.as_str(), "tool" | "developer")) {
                    let is_in_loop = round[0].role == "tool";
                    for message in round.iter_mut().filter(|message| is_in_loop && message.role == "developer") {
                        message.role = "system".into();
                    }
                }
                TurnRules { user_keeps_tool_loop: false, ..common }
            }
            Self::V4 => {
                for message in messages.iter_mut().filter(|message| message.role == "developer") {
                    message.role = "user".into();
                }
                TurnRules { repeated_users: false, ..common }
            }
        };
        normalize(messages, &rules, self.tool_syntax())
    }

    /// A tool's definition, as the prompt lists it. V4's always has the same three keys.
    pub fn tool_json(self, tool: &Tool) -> Value {
        let field = |key, default| tool.function.get(key).cloned().unwrap_or(default);
        match self {
            Self::V3_2 => tool.function.clone().into(),
            Self::V4 => json!({
                "name": field("name", json!("")),
                "description": field("description", json!("")),
                "parameters": field("parameters", json!({})),
            }),
        }
    }

    /// True if two consecutive messages are written as one turn: tool results are, and in V4 so are user messages.
    pub fn share_turn(self, first: &Message, second: &Message) -> bool {
        let can_share = |message: &Message| message.role == "tool" || (self == Self::V4 && message.role == "user");
        can_share(first) && can_share(second)
    }
}
