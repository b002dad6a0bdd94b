//! The streaming reasoning parser and tool-call parser, which split an answer's text into segments.
//!
//! Text is held back only while its meaning depends on what follows, so the result is the same however the text is
//! divided into tokens.

mod segment;
#[cfg(test)]
mod tests;

use std::mem;
use std::sync::Arc;

pub use self::segment::{Segment, SegmentKind};
use super::conversation::Tool;
use super::reasoning::{self, ReasoningState, ReasoningTags};
use super::tools::{
    ArgumentReader, CallContext, CallHeader, Cursor, PYTHON_TAG, ScanError, ToolSyntax, find_any_marker_or_prefix,
};

/// The parser's position in an answer.
enum State {
    /// No text has been read, and reasoning may open.
    Start,
    /// Skipping the newlines at the start of reasoning.
    BeforeReasoning,
    Reasoning,
    /// Skipping the white space after `</think>`.
    AfterReasoning,
    /// At the start of the answer proper, where a call needs no marker in a bare syntax.
    AnswerStart,
    Text,
    /// Inside a tool call's arguments.
    Arguments(SegmentKind, Box<dyn ArgumentReader>),
    /// After a call's arguments, where another call may come, or the end markers from this index on.
    AfterCall(usize),
}

/// The model's tool-call syntax, and the request's tools.
#[derive(Clone)]
pub struct CallableTools {
    pub syntax: &'static dyn ToolSyntax,
    pub offered: Arc<[Tool]>,
}

/// A state machine that parses one answer as its tokens arrive.
pub struct OutputParser {
    initial_reasoning: ReasoningState,
    /// The tags with which this answer opened its reasoning.
    tags: ReasoningTags,
    /// `None` if the request has no tools, in which case a call's markup is ordinary text.
    tools: Option<CallableTools>,
    state: State,
    /// Text that has arrived but has not been emitted.
    buffer: String,
    has_ended: bool,
    num_calls: usize,
    /// See `calls_text`.
    calls_text: Option<String>,
    num_tokens: usize,
    reasoning_tokens: usize,
}

impl OutputParser {
    pub(super) fn new(initial_reasoning: ReasoningState, tools: Option<CallableTools>) -> Self {
        let state = if initial_reasoning == ReasoningState::Closed { State::AnswerStart } else { State::Start };
        Self {
            initial_reasoning,
            tags: reasoning::THINK,
            tools,
            state,
            buffer: String::new(),
            has_ended: false,
            num_calls: 0,
            calls_text: None,
            num_tokens: 0,
            reasoning_tokens: 0,
        }
    }

    /// Creates a parser for another answer to the same prompt.
    pub fn fresh_copy(&self) -> Self {
        Self::new(self.initial_reasoning, self.tools.clone())
    }

    pub fn expects_calls(&self) -> bool {
        self.tools.is_some()
    }

    pub fn has_calls(&self) -> bool {
        self.num_calls > 0
    }

    /// The model's own text of its calls, from the white space before the first. `None` if there is no call, if the
    /// calls began inside reasoning, or if text followed one.
    pub fn calls_text(&self) -> Option<&str> {
        self.calls_text.as_deref()
    }

    /// The number of tokens so far that were reasoning, its tags included.
    pub fn reasoning_tokens(&self) -> usize {
        self.reasoning_tokens
    }

    /// Takes the text of each new token, and returns the segments that are now certain. `is_last` flushes the rest.
    pub fn read<'a>(&mut self, tokens: impl IntoIterator<Item = &'a str>, is_last: bool) -> Vec<Segment> {
        let mut segments = Vec::new();
        for text in tokens {
            self.num_tokens += 1;
            self.buffer.push_str(text);
            if let Some(calls_text) = &mut self.calls_text {
                calls_text.push_str(text);
            }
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
        while let Some(next) = self.transition(&mut rest, segments) {
            self.state = next;
        }
        buffer.drain(..buffer.len() - rest.len());
        self.buffer = buffer;
    }

    /// Consumes what it can of `rest`. Returns the next state, or `None` to wait for more text.
    fn transition(&mut self, rest: &mut &str, segments: &mut Vec<Segment>) -> Option<State> {
        if matches!(self.state, State::BeforeReasoning | State::Reasoning) {
            self.reasoning_tokens = self.num_tokens;
        }
        match &mut self.state {
            State::Start => {
                let opens_reasoning = match self.scan(rest, read_opening_tag) {
                    Ok(tags) => {
                        self.tags = tags;
                        true
                    }
                    Err(ScanError::Mismatch) => false,
                    Err(ScanError::Incomplete) => return None,
                };
                // A model may write `<think>` again after its prompt has opened reasoning.
                let is_reasoning = opens_reasoning || self.initial_reasoning == ReasoningState::Open;
                Some(if is_reasoning { State::BeforeReasoning } else { State::AnswerStart })
            }
            State::BeforeReasoning => {
                *rest = rest.trim_start_matches('\n');
                (!rest.is_empty()).then_some(State::Reasoning)
            }
            State::Reasoning => self.read_reasoning(rest, segments),
            State::AfterReasoning => {
                *rest = rest.trim_start();
                (!rest.is_empty()).then_some(State::AnswerStart)
            }
            State::AnswerStart => match &self.tools {
                Some(tools) if tools.syntax.is_bare() => self.call_or_text(rest, segments),
                _ => Some(State::Text),
            },
            State::Text => self.read_text(rest, segments),
            State::Arguments(kind, reader) => {
                let mut json = String::new();
                let is_complete = reader.read(rest, &mut json);
                if !is_complete && self.has_ended {
                    reader.finish_truncated(rest, &mut json);
                    // What is left is the start of a parameter's tag.
                    *rest = "";
                }
                emit(segments, kind, &json);
                (is_complete || self.has_ended).then_some(State::AfterCall(0))
            }
            &mut State::AfterCall(first_marker) => self.read_after_call(first_marker, rest, segments),
        }
    }

    /// The markers at which a tool call may begin. There are none if there are no tools.
    fn call_markers(&self) -> &'static [&'static str] {
        self.tools.as_ref().map_or(&[], |tools| tools.syntax.markers())
    }

    fn read_reasoning(&mut self, rest: &mut &str, segments: &mut Vec<Segment>) -> Option<State> {
        let close = [self.tags.close];
        let markers = self.call_markers();
        // Models sometimes go straight from reasoning to calls. Those count only if reasoning is never closed, so
        // everything from their marker on is held back until `</think>` comes or the answer ends.
        if !rest.contains(self.tags.close)
            && find_any_marker_or_prefix(rest, markers) < find_any_marker_or_prefix(rest, &close)
        {
            let marker = self.emit_until(markers, SegmentKind::Reasoning, rest, segments).filter(|_| self.has_ended)?;
            return Some(self.start_call(rest, segments).unwrap_or_else(|_| {
                emit_marker(marker, &SegmentKind::Reasoning, rest, segments);
                State::Reasoning
            }));
        }
        let tag = self.emit_until(&close, SegmentKind::Reasoning, rest, segments)?;
        *rest = &rest.trim_start()[tag.len()..];
        Some(State::AfterReasoning)
    }

    fn read_text(&mut self, rest: &mut &str, segments: &mut Vec<Segment>) -> Option<State> {
        if self.tools.is_none() {
            emit(segments, &SegmentKind::Text, mem::take(rest));
            return None;
        }
        let marker = self.emit_until(self.call_markers(), SegmentKind::Text, rest, segments)?;
        match self.start_call(rest, segments) {
            Ok(state) => Some(state),
            Err(ScanError::Incomplete) => None,
            Err(ScanError::Mismatch) => {
                emit_marker(marker, &SegmentKind::Text, rest, segments);
                Some(State::Text)
            }
        }
    }

    fn read_after_call(&mut self, first_marker: usize, rest: &mut &str, segments: &mut Vec<Segment>) -> Option<State> {
        *rest = rest.trim_start();
        for (index, end_marker) in self.tools.as_ref()?.syntax.end_markers().iter().enumerate().skip(first_marker) {
            // The start of an end marker is held back, and never shown even if the answer is cut off there.
            if end_marker.starts_with(*rest) && end_marker.len() > rest.len() {
                return None;
            }
            if let Some(after) = rest.strip_prefix(end_marker) {
                *rest = after;
                return Some(State::AfterCall(index + 1));
            }
        }
        // The same goes for the start of another call.
        if matches!(self.read_header(&mut Cursor { rest }), Err(ScanError::Incomplete)) {
            return None;
        }
        let next = self.call_or_text(rest, segments)?;
        if matches!(next, State::Text) {
            self.calls_text = None;
        }
        Some(next)
    }

    /// Starts a tool call if one comes next, and otherwise goes on to text.
    fn call_or_text(&mut self, rest: &mut &str, segments: &mut Vec<Segment>) -> Option<State> {
        match self.start_call(rest, segments) {
            Ok(state) => Some(state),
            Err(ScanError::Mismatch) => Some(State::Text),
            Err(ScanError::Incomplete) => None,
        }
    }

    /// Reads a tool call up to its arguments, emits its first segment, and returns the state that reads the rest.
    fn start_call(&mut self, rest: &mut &str, segments: &mut Vec<Segment>) -> Result<State, ScanError> {
        let from_call = *rest;
        let header = self.scan(rest, |cursor| self.read_header(cursor))?;
        if self.num_calls == 0 && !matches!(self.state, State::Reasoning) {
            self.calls_text = Some(from_call.into());
        }
        let kind = SegmentKind::Call { index: self.num_calls, name: header.name.into() };
        self.num_calls += 1;
        Segment { kind: kind.clone(), text: String::new() }.append_to(segments);
        Ok(State::Arguments(kind, header.arguments))
    }

    fn read_header(&self, cursor: &mut Cursor) -> Result<CallHeader, ScanError> {
        let tools = self.tools.as_ref().ok_or(ScanError::Mismatch)?;
        let context = CallContext { tools: &tools.offered, follows_call: matches!(self.state, State::AfterCall(_)) };
        let header = tools.syntax.read_header(cursor, context)?;
        // Without a marker, only a known name tells a call from an answer in JSON.
        let is_call = header.has_marker || tools.offered.iter().any(|tool| tool.name == header.name);
        if is_call { Ok(header) } else { Err(ScanError::Mismatch) }
    }

    /// Runs `read` on `rest`, which is consumed only on success. Once the answer has ended, no more text can come, so
    /// `Incomplete` becomes `Mismatch`.
    fn scan<T>(&self, rest: &mut &str, read: impl FnOnce(&mut Cursor) -> Result<T, ScanError>) -> Result<T, ScanError> {
        let mut cursor = Cursor { rest };
        let found = read(&mut cursor).map_err(|error| if self.has_ended { ScanError::Mismatch } else { error })?;
        *rest = cursor.rest;
        Ok(found)
    }

    /// Emits the text that certainly comes before any of `markers`, without the white space just before it. Returns the
    /// marker once all of it has arrived.
    fn emit_until(
        &self,
        markers: &[&'static str],
        kind: SegmentKind,
        rest: &mut &str,
        segments: &mut Vec<Segment>,
    ) -> Option<&'static str> {
        let (before, after) = rest.split_at(find_any_marker_or_prefix(rest, markers));
        let marker = markers.iter().copied().find(|marker| after.starts_with(marker));
        let certain_length = if self.has_ended && marker.is_none() { rest.len() } else { before.trim_end().len() };
        emit(segments, &kind, &rest[..certain_length]);
        *rest = &rest[certain_length..];
        marker
    }
}

/// Emits a marker that began no call after all, with the white space before it, so that the client sees it.
fn emit_marker(marker: &str, kind: &SegmentKind, rest: &mut &str, segments: &mut Vec<Segment>) {
    let num_spaces = rest.len() - rest.trim_start().len();
    let (text, after) = rest.split_at(num_spaces + marker.len());
    // Llama also writes its tag before plain code, where it is no part of the text.
    emit(segments, kind, text.trim_end_matches(PYTHON_TAG));
    *rest = after;
}

/// Reads the tag that opens reasoning, and returns the pair that it belongs to.
fn read_opening_tag(cursor: &mut Cursor) -> Result<ReasoningTags, ScanError> {
    for tags in reasoning::ALL_TAGS {
        if cursor.accept(tags.open)? {
            return Ok(tags);
        }
    }
    Err(ScanError::Mismatch)
}

fn emit(segments: &mut Vec<Segment>, kind: &SegmentKind, text: &str) {
    if !text.is_empty() {
        Segment { kind: kind.clone(), text: text.into() }.append_to(segments);
    }
}
