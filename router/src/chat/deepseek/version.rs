//! The versions of DeepSeek's prompt format, and the rules in which they differ.

use crate::chat::conversation::Message;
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

    /// True if two consecutive messages are written as one turn: tool results are, and in V4 so are user messages.
    pub fn share_turn(self, first: &Message, second: &Message) -> bool {
        let can_share = |message: &Message| message.role == "tool" || (self == Self::V4 && message.role == "user");
        can_share(first) && can_share(second)
    }
}
