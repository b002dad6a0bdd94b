//! The pieces of an answer, in no dialect's terms.

use std::sync::Arc;

/// A stream is a run of parts. A whole answer is the same run, with neighbours of one kind joined.
#[derive(Clone, Debug, PartialEq)]
pub struct Part {
    pub kind: Kind,
    pub text: String,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Kind {
    Reasoning,
    Text,
    /// The text is the arguments' JSON. A call's first part may have none yet.
    Call {
        index: usize,
        name: Arc<str>,
    },
}

impl Part {
    pub fn add_to(self, parts: &mut Vec<Self>) {
        match parts.last_mut() {
            Some(last) if last.kind == self.kind => last.text += &self.text,
            _ => parts.push(self),
        }
    }
}
