//! Sorts an answer's text into reasoning, text and tool calls as it comes.
//!
//! Text is held back only while its meaning depends on what follows, so the result is the same
//! however it falls into tokens.

mod segment;
#[cfg(test)]
mod tests;

use std::mem;
use std::sync::Arc;

pub use self::segment::{Segment, SegmentKind};
use super::reasoning::{self, ReasoningState};
use super::tools::{ArgumentReader, Cursor, ScanError, ToolSyntax, find_marker_or_prefix};

enum State {
    /// Nothing has come, and reasoning may open.
    Start,
    /// Before reasoning's first line.
    BeforeReasoning,
    Reasoning,
    /// In the white space after reasoning.
    Gap,
    /// At the start of the answer proper, the one place for a call that has no marker.
    Opening,
    Text,
    Arguments(SegmentKind, Box<dyn ArgumentReader>),
    AfterCall,
}

/// The model's syntax, and the names of the tools on offer.
type Tools = (&'static dyn ToolSyntax, Arc<[String]>);

pub struct OutputParser {
    start: ReasoningState,
    tools: Option<Tools>,
    state: State,
    buffer: String,
    has_ended: bool,
    calls: usize,
    tokens: usize,
    reasoning_tokens: usize,
}

impl OutputParser {
    pub(super) fn new(start: ReasoningState, tools: Option<Tools>) -> Self {
        let state = if start == ReasoningState::Closed { State::Opening } else { State::Start };
        Self { start, tools, state, buffer: String::new(), has_ended: false, calls: 0, tokens: 0, reasoning_tokens: 0 }
    }

    /// For another answer to the same prompt.
    pub fn fresh_copy(&self) -> Self {
        Self::new(self.start, self.tools.clone())
    }

    pub fn expects_calls(&self) -> bool {
        self.tools.is_some()
    }

    pub fn has_calls(&self) -> bool {
        self.calls > 0
    }

    /// Tags included.
    pub fn reasoning_tokens(&self) -> usize {
        self.reasoning_tokens
    }

    /// Takes each token's text, and returns what has become certain. `is_last` releases the rest.
    pub fn read<'a>(&mut self, tokens: impl IntoIterator<Item = &'a str>, is_last: bool) -> Vec<Segment> {
        let mut segments = Vec::new();
        for text in tokens {
            self.tokens += 1;
            self.buffer.push_str(text);
            self.advance(&mut segments);
        }
        if is_last {
            self.has_ended = true;
            self.advance(&mut segments);
        }
        segments
    }

    fn advance(&mut self, segments: &mut Vec<Segment>) {
        let mut buffer = mem::take(&mut self.buffer);
        let mut rest = buffer.as_str();
        while let Some(next) = self.step(&mut rest, segments) {
            self.state = next;
        }
        buffer.drain(..buffer.len() - rest.len());
        self.buffer = buffer;
    }

    /// Consumes what it can of `rest`. Returns the next state, or `None` to wait for more text.
    fn step(&mut self, rest: &mut &str, segments: &mut Vec<Segment>) -> Option<State> {
        if matches!(self.state, State::BeforeReasoning | State::Reasoning) {
            self.reasoning_tokens = self.tokens;
        }
        match &mut self.state {
            State::Start => {
                let opens = self.attempt(rest, |cursor| cursor.expect(reasoning::OPEN))?.is_some();
                // A model may open what its prompt has opened already.
                Some(if opens || self.start == ReasoningState::Open { State::BeforeReasoning } else { State::Opening })
            }
            State::BeforeReasoning => {
                *rest = rest.trim_start_matches('\n');
                (!rest.is_empty()).then_some(State::Reasoning)
            }
            State::Reasoning => self.read_reasoning(rest, segments),
            State::Gap => {
                *rest = rest.trim_start();
                (!rest.is_empty()).then_some(State::Opening)
            }
            State::Opening => match &self.tools {
                Some((syntax, _)) if syntax.is_plain_json() => {
                    Some(self.open_call(rest, segments)?.unwrap_or(State::Text))
                }
                _ => Some(State::Text),
            },
            State::Text => self.read_text(rest, segments),
            State::Arguments(kind, reader) => {
                let mut json = String::new();
                let is_complete = reader.read(rest, &mut json);
                if !is_complete && self.has_ended {
                    reader.finish_truncated(rest, &mut json);
                }
                emit(segments, kind, &json);
                (is_complete || self.has_ended).then_some(State::AfterCall)
            }
            State::AfterCall => self.leave_call(rest, segments),
        }
    }

    /// The marker with which calls begin, if any may.
    fn start_marker(&self) -> Option<&'static str> {
        self.tools.as_ref().filter(|(syntax, _)| !syntax.is_plain_json()).map(|(syntax, _)| syntax.start_marker())
    }

    /// Models sometimes go straight from reasoning to calls, which count if the reasoning is never closed.
    fn read_reasoning(&mut self, rest: &mut &str, segments: &mut Vec<Segment>) -> Option<State> {
        let comes_first = |start_marker: &&str| {
            find_marker_or_prefix(rest, start_marker) < find_marker_or_prefix(rest, reasoning::CLOSE)
        };
        if let Some(start_marker) = self.start_marker().filter(|_| !rest.contains(reasoning::CLOSE)).filter(comes_first)
        {
            self.emit_until(start_marker, SegmentKind::Reasoning, rest, segments).filter(|()| self.has_ended)?;
            return Some(self.open_call(rest, segments)?.unwrap_or_else(|| {
                emit_marker_as_text(start_marker, &SegmentKind::Reasoning, rest, segments);
                State::Reasoning
            }));
        }
        self.emit_until(reasoning::CLOSE, SegmentKind::Reasoning, rest, segments)?;
        *rest = &rest.trim_start()[reasoning::CLOSE.len()..];
        Some(State::Gap)
    }

    fn read_text(&mut self, rest: &mut &str, segments: &mut Vec<Segment>) -> Option<State> {
        let Some(start_marker) = self.start_marker() else {
            emit(segments, &SegmentKind::Text, mem::take(rest));
            return None;
        };
        self.emit_until(start_marker, SegmentKind::Text, rest, segments)?;
        Some(self.open_call(rest, segments)?.unwrap_or_else(|| {
            emit_marker_as_text(start_marker, &SegmentKind::Text, rest, segments);
            State::Text
        }))
    }

    fn leave_call(&mut self, rest: &mut &str, segments: &mut Vec<Segment>) -> Option<State> {
        *rest = rest.trim_start();
        for end_marker in self.tools.as_ref()?.0.end_markers() {
            // An answer that is cut off inside a closer has nothing more to show.
            if end_marker.starts_with(*rest) && end_marker.len() > rest.len() {
                return None;
            }
            if let Some(after) = rest.strip_prefix(end_marker) {
                *rest = after;
                return Some(State::AfterCall);
            }
        }
        Some(self.open_call(rest, segments)?.unwrap_or(State::Text))
    }

    /// The state for a call that starts here, if one does.
    fn open_call(&mut self, rest: &mut &str, segments: &mut Vec<Segment>) -> Option<Option<State>> {
        let (syntax, names) = self.tools.as_ref()?;
        let read_header = self.attempt(rest, |cursor| {
            let read_header = syntax.read_header(cursor)?;
            // With no marker, only its name tells a call from an answer in JSON.
            if read_header.has_marker || names.contains(&read_header.name) {
                Ok(read_header)
            } else {
                Err(ScanError::Mismatch)
            }
        })?;
        Some(read_header.map(|read_header| {
            let kind = SegmentKind::Call { index: self.calls, name: read_header.name.into() };
            self.calls += 1;
            Segment { kind: kind.clone(), text: String::new() }.append_to(segments);
            State::Arguments(kind, read_header.arguments)
        }))
    }

    /// What `read` finds, if anything, which is then consumed. `None` if it is too early to say.
    fn attempt<T>(&self, rest: &mut &str, read: impl FnOnce(&mut Cursor) -> Result<T, ScanError>) -> Option<Option<T>> {
        let mut cursor = Cursor(rest);
        match read(&mut cursor) {
            Ok(found) => {
                *rest = cursor.0;
                Some(Some(found))
            }
            Err(ScanError::Incomplete) if !self.has_ended => None,
            Err(_) => Some(None),
        }
    }

    /// Emits all that certainly comes before the marker and the white space that leads to it.
    /// `Some` if the marker has come.
    fn emit_until(&self, marker: &str, kind: SegmentKind, rest: &mut &str, segments: &mut Vec<Segment>) -> Option<()> {
        let (before, after) = rest.split_at(find_marker_or_prefix(rest, marker));
        let has_come = after.starts_with(marker);
        let certain = if self.has_ended && !has_come { rest.len() } else { before.trim_end().len() };
        emit(segments, &kind, &rest[..certain]);
        *rest = &rest[certain..];
        has_come.then_some(())
    }
}

/// What is not a call after all is the client's to see.
fn emit_marker_as_text(start_marker: &str, kind: &SegmentKind, rest: &mut &str, segments: &mut Vec<Segment>) {
    let (text, after) = rest.split_at(rest.len() - rest.trim_start().len() + start_marker.len());
    emit(segments, kind, text);
    *rest = after;
}

fn emit(segments: &mut Vec<Segment>, kind: &SegmentKind, text: &str) {
    if !text.is_empty() {
        Segment { kind: kind.clone(), text: text.into() }.append_to(segments);
    }
}
