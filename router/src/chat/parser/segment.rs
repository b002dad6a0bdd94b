//! The pieces of an answer, in no dialect's terms.

use std::sync::Arc;

/// A stream is a run of parts. A whole answer is the same run, with neighbours of one kind joined.
#[derive(Clone, Debug, PartialEq)]
pub struct Segment {
    pub kind: SegmentKind,
    pub text: String,
}

#[derive(Clone, Debug, PartialEq)]
pub enum SegmentKind {
    Reasoning,
    Text,
    /// The text is the arguments' JSON. A call's first part may have none yet.
    Call {
        index: usize,
        name: Arc<str>,
    },
}

impl Segment {
    pub fn append_to(self, segments: &mut Vec<Self>) {
        match segments.last_mut() {
            Some(last) if last.kind == self.kind => last.text += &self.text,
            _ => segments.push(self),
        }
    }
}
