//! The parser of a chat answer, which also applies the request's stop strings.
//!
//! They apply only to the answer's text. In reasoning, a stop string would leave no answer at all, and in a tool call
//! it would leave arguments that are not JSON. The white space and the markup between those parts are not text either.

use std::mem;
use std::ops::ControlFlow;
use std::sync::Arc;

use super::response::ids::{call_id, unique_id};
use crate::chat::{CallCache, OutputParser, Segment, SegmentKind};
use crate::generation::{FinishReason, Options, Output, StopDetector};
use crate::text::StopStrings;

/// An `OutputParser` whose segments end at the first stop string in their text.
pub struct AnswerParser {
    parser: OutputParser,
    settings: StopSettings,
    stop_strings: StopStrings,
    num_tokens: usize,
    /// Unlike the parser's own flag, this leaves out a call that comes after the stop string.
    has_calls: bool,
    /// The index of the stop string that has ended the answer.
    stopped_by: Option<usize>,
    id_stem: String,
    call_cache: Arc<CallCache>,
    /// The tool calls so far, for `call_cache`.
    calls: Vec<Segment>,
}

#[derive(Clone)]
struct StopSettings {
    stop: Arc<[String]>,
    keep_stop: bool,
    min_tokens: usize,
}

impl AnswerParser {
    pub fn new(parser: OutputParser, options: &Options, call_cache: Arc<CallCache>) -> Self {
        let min_tokens = options.min_tokens as usize;
        let settings = StopSettings { stop: options.stop.clone(), keep_stop: options.keep_stop, min_tokens };
        Self::with_settings(parser, settings, call_cache)
    }

    fn with_settings(parser: OutputParser, settings: StopSettings, call_cache: Arc<CallCache>) -> Self {
        let stop_strings = StopStrings::new(settings.stop.clone(), settings.keep_stop);
        Self {
            parser,
            settings,
            stop_strings,
            num_tokens: 0,
            has_calls: false,
            stopped_by: None,
            id_stem: unique_id(""),
            call_cache,
            calls: Vec::new(),
        }
    }

    /// Creates a parser for another answer to the same prompt.
    pub fn fresh_copy(&self) -> Self {
        Self::with_settings(self.parser.fresh_copy(), self.settings.clone(), self.call_cache.clone())
    }

    /// The random part of the ids of this answer's calls, by which they are recognised when they come back.
    pub fn id_stem(&self) -> &str {
        &self.id_stem
    }

    pub fn expects_calls(&self) -> bool {
        self.parser.expects_calls()
    }

    pub fn has_calls(&self) -> bool {
        self.has_calls
    }

    pub fn reasoning_tokens(&self) -> usize {
        self.parser.reasoning_tokens()
    }

    /// Takes the next output of a generation, and returns the segments that can be sent.
    pub fn parse(&mut self, output: &Output) -> Vec<Segment> {
        let segments = self.read(output.tokens.iter().map(|token| token.text.as_str()), output.summary.is_some());
        for call in segments.iter().filter(|segment| matches!(segment.kind, SegmentKind::Call { .. })) {
            call.clone().append_to(&mut self.calls);
        }
        // Calls that were cut off lack their closing markup, so their text is not worth writing back.
        if output.summary.is_some_and(|summary| summary.reason == FinishReason::EndOfSequence)
            && let Some(text) = self.parser.calls_text()
        {
            self.call_cache.insert(call_id("", &self.id_stem, 0), text, mem::take(&mut self.calls));
        }
        segments
    }

    /// Takes the text of each new token, and returns the segments that are now certain. `is_last` flushes the rest.
    fn read<'a>(&mut self, tokens: impl IntoIterator<Item = &'a str>, is_last: bool) -> Vec<Segment> {
        let mut certain = Vec::new();
        for text in tokens {
            self.num_tokens += 1;
            let segments = self.parser.read([text], false);
            self.apply_stops(segments, &mut certain);
        }
        if is_last {
            let segments = self.parser.read([], true);
            self.apply_stops(segments, &mut certain);
            push_text(self.stop_strings.finish(), &mut certain);
        }
        certain
    }

    fn apply_stops(&mut self, segments: Vec<Segment>, certain: &mut Vec<Segment>) {
        for segment in segments {
            if self.stopped_by.is_some() {
                return;
            }
            if segment.kind != SegmentKind::Text {
                // A stop string cannot span a tool call.
                push_text(self.stop_strings.finish(), certain);
                self.has_calls = self.parser.has_calls();
                segment.append_to(certain);
                continue;
            }
            match self.stop_strings.push(&segment.text, self.num_tokens > self.settings.min_tokens) {
                ControlFlow::Continue(text) => push_text(text, certain),
                ControlFlow::Break((text, index)) => {
                    push_text(text, certain);
                    self.stopped_by = Some(index);
                }
            }
        }
    }
}

/// The generation runs a copy of the parser to learn where it must end, and the route's own copy then cuts the text.
impl StopDetector for AnswerParser {
    fn push(&mut self, token_text: &str, is_last: bool) -> Option<usize> {
        self.read([token_text], is_last);
        self.stopped_by
    }

    fn for_new_choice(&self) -> Box<dyn StopDetector> {
        Box::new(self.fresh_copy())
    }
}

fn push_text(text: String, segments: &mut Vec<Segment>) {
    if !text.is_empty() {
        Segment { kind: SegmentKind::Text, text }.append_to(segments);
    }
}
