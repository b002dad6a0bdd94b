//! Sorts an answer's text into reasoning, text and tool calls as it comes.
//!
//! Text is held back only while its meaning depends on what follows, so the result is the same
//! however it falls into tokens.

mod segment;
#[cfg(test)]
mod tests;

use std::mem;
use std::sync::Arc;

pub use self::segment::{Kind, Part};
use super::reasoning::{self, Reasoning};
use super::tools::{ArgumentReader, Cursor, Miss, ToolSyntax, marker_start};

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
    Arguments(Kind, Box<dyn ArgumentReader>),
    AfterCall,
}

/// The model's syntax, and the names of the tools on offer.
type Tools = (&'static dyn ToolSyntax, Arc<[String]>);

pub struct Parser {
    start: Reasoning,
    tools: Option<Tools>,
    state: State,
    held: String,
    has_ended: bool,
    calls: usize,
    tokens: usize,
    reasoning_tokens: usize,
}

impl Parser {
    pub(super) fn new(start: Reasoning, tools: Option<Tools>) -> Self {
        let state = if start == Reasoning::Over { State::Opening } else { State::Start };
        Self { start, tools, state, held: String::new(), has_ended: false, calls: 0, tokens: 0, reasoning_tokens: 0 }
    }

    /// For another answer to the same prompt.
    pub fn another(&self) -> Self {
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
    pub fn read<'a>(&mut self, tokens: impl IntoIterator<Item = &'a str>, is_last: bool) -> Vec<Part> {
        let mut parts = Vec::new();
        for text in tokens {
            self.tokens += 1;
            self.held.push_str(text);
            self.advance(&mut parts);
        }
        if is_last {
            self.has_ended = true;
            self.advance(&mut parts);
        }
        parts
    }

    fn advance(&mut self, parts: &mut Vec<Part>) {
        let mut held = mem::take(&mut self.held);
        let mut rest = held.as_str();
        while let Some(next) = self.step(&mut rest, parts) {
            self.state = next;
        }
        held.drain(..held.len() - rest.len());
        self.held = held;
    }

    /// Consumes what it can of `rest`. Returns the next state, or `None` to wait for more text.
    fn step(&mut self, rest: &mut &str, parts: &mut Vec<Part>) -> Option<State> {
        if matches!(self.state, State::BeforeReasoning | State::Reasoning) {
            self.reasoning_tokens = self.tokens;
        }
        match &mut self.state {
            State::Start => {
                let opens = self.attempt(rest, |cursor| cursor.expect(reasoning::OPEN))?.is_some();
                // A model may open what its prompt has opened already.
                Some(if opens || self.start == Reasoning::Open { State::BeforeReasoning } else { State::Opening })
            }
            State::BeforeReasoning => {
                *rest = rest.trim_start_matches('\n');
                (!rest.is_empty()).then_some(State::Reasoning)
            }
            State::Reasoning => self.read_reasoning(rest, parts),
            State::Gap => {
                *rest = rest.trim_start();
                (!rest.is_empty()).then_some(State::Opening)
            }
            State::Opening => match &self.tools {
                Some((syntax, _)) if syntax.is_bare() => Some(self.open_call(rest, parts)?.unwrap_or(State::Text)),
                _ => Some(State::Text),
            },
            State::Text => self.read_text(rest, parts),
            State::Arguments(kind, reader) => {
                let mut json = String::new();
                let is_complete = reader.read(rest, &mut json);
                if !is_complete && self.has_ended {
                    reader.cut_off(rest, &mut json);
                }
                emit(parts, kind, &json);
                (is_complete || self.has_ended).then_some(State::AfterCall)
            }
            State::AfterCall => self.leave_call(rest, parts),
        }
    }

    /// The marker with which calls begin, if any may.
    fn opener(&self) -> Option<&'static str> {
        self.tools.as_ref().filter(|(syntax, _)| !syntax.is_bare()).map(|(syntax, _)| syntax.opener())
    }

    /// Models sometimes go straight from reasoning to calls, which count if the reasoning is never closed.
    fn read_reasoning(&mut self, rest: &mut &str, parts: &mut Vec<Part>) -> Option<State> {
        let comes_first = |opener: &&str| marker_start(rest, opener) < marker_start(rest, reasoning::CLOSE);
        if let Some(opener) = self.opener().filter(|_| !rest.contains(reasoning::CLOSE)).filter(comes_first) {
            self.emit_until(opener, Kind::Reasoning, rest, parts).filter(|()| self.has_ended)?;
            return Some(self.open_call(rest, parts)?.unwrap_or_else(|| {
                pass_over(opener, &Kind::Reasoning, rest, parts);
                State::Reasoning
            }));
        }
        self.emit_until(reasoning::CLOSE, Kind::Reasoning, rest, parts)?;
        *rest = &rest.trim_start()[reasoning::CLOSE.len()..];
        Some(State::Gap)
    }

    fn read_text(&mut self, rest: &mut &str, parts: &mut Vec<Part>) -> Option<State> {
        let Some(opener) = self.opener() else {
            emit(parts, &Kind::Text, mem::take(rest));
            return None;
        };
        self.emit_until(opener, Kind::Text, rest, parts)?;
        Some(self.open_call(rest, parts)?.unwrap_or_else(|| {
            pass_over(opener, &Kind::Text, rest, parts);
            State::Text
        }))
    }

    fn leave_call(&mut self, rest: &mut &str, parts: &mut Vec<Part>) -> Option<State> {
        *rest = rest.trim_start();
        for closer in self.tools.as_ref()?.0.closers() {
            // An answer that is cut off inside a closer has nothing more to show.
            if closer.starts_with(*rest) && closer.len() > rest.len() {
                return None;
            }
            if let Some(after) = rest.strip_prefix(closer) {
                *rest = after;
                return Some(State::AfterCall);
            }
        }
        Some(self.open_call(rest, parts)?.unwrap_or(State::Text))
    }

    /// The state for a call that starts here, if one does.
    fn open_call(&mut self, rest: &mut &str, parts: &mut Vec<Part>) -> Option<Option<State>> {
        let (syntax, names) = self.tools.as_ref()?;
        let head = self.attempt(rest, |cursor| {
            let head = syntax.head(cursor)?;
            // With no marker, only its name tells a call from an answer in JSON.
            if head.is_marked || names.contains(&head.name) { Ok(head) } else { Err(Miss::Mismatch) }
        })?;
        Some(head.map(|head| {
            let kind = Kind::Call { index: self.calls, name: head.name.into() };
            self.calls += 1;
            Part { kind: kind.clone(), text: String::new() }.add_to(parts);
            State::Arguments(kind, head.arguments)
        }))
    }

    /// What `read` finds, if anything, which is then consumed. `None` if it is too early to say.
    fn attempt<T>(&self, rest: &mut &str, read: impl FnOnce(&mut Cursor) -> Result<T, Miss>) -> Option<Option<T>> {
        let mut cursor = Cursor(rest);
        match read(&mut cursor) {
            Ok(found) => {
                *rest = cursor.0;
                Some(Some(found))
            }
            Err(Miss::Incomplete) if !self.has_ended => None,
            Err(_) => Some(None),
        }
    }

    /// Emits all that certainly comes before the marker and the white space that leads to it.
    /// `Some` if the marker has come.
    fn emit_until(&self, marker: &str, kind: Kind, rest: &mut &str, parts: &mut Vec<Part>) -> Option<()> {
        let (before, after) = rest.split_at(marker_start(rest, marker));
        let has_come = after.starts_with(marker);
        let certain = if self.has_ended && !has_come { rest.len() } else { before.trim_end().len() };
        emit(parts, &kind, &rest[..certain]);
        *rest = &rest[certain..];
        has_come.then_some(())
    }
}

/// What is not a call after all is the client's to see.
fn pass_over(opener: &str, kind: &Kind, rest: &mut &str, parts: &mut Vec<Part>) {
    let (text, after) = rest.split_at(rest.len() - rest.trim_start().len() + opener.len());
    emit(parts, kind, text);
    *rest = after;
}

fn emit(parts: &mut Vec<Part>, kind: &Kind, text: &str) {
    if !text.is_empty() {
        Part { kind: kind.clone(), text: text.into() }.add_to(parts);
    }
}
