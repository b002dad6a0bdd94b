//! `Segment`, the unit of a parsed answer, in no dialect's terms.

use std::sync::Arc;

/// A run of reasoning, of text, or of one tool call's arguments.
///
/// A stream is a sequence of segments. A whole answer is the same sequence, with neighbours of the same kind joined.
#[derive(Clone, Debug, PartialEq)]
pub struct Segment {
    pub kind: SegmentKind,
    pub text: String,
}

/// What a segment's text is.
#[derive(Clone, Debug, PartialEq)]
pub enum SegmentKind {
    Reasoning,
    Text,
    /// The JSON arguments of the answer's call number `index`. A call's first segment may have no text yet.
    Call {
        index: usize,
        name: Arc<str>,
    },
}

impl Segment {
    /// Adds this segment to a list, joining it to the last one if that is of the same kind.
    pub fn append_to(self, segments: &mut Vec<Self>) {
        match segments.last_mut() {
            Some(last) if last.kind == self.kind => last.text += &self.text,
            _ => segments.push(self),
        }
    }
}
