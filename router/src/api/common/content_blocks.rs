//! An answer as a list of content blocks, which is how Anthropic's Messages and OpenAI's Responses return it.
//!
//! A content block holds reasoning, text or one tool call. In a stream, each block has start, delta and stop events.

use std::mem;
use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::response::sse::Event;
use axum::response::{IntoResponse, Response};
use futures_util::stream::BoxStream;
use futures_util::{Stream, StreamExt, stream};
use serde::Serialize;
use serde_json::Value;
use tokio::time::{self, Instant};

use super::answer_parser::AnswerParser;
use super::chat_plan::PreparedChat;
use super::error::ApiError;
use super::request::body::Body;
use super::response::sse;
use super::server::{AdmittedRequest, Prepared, Server};
use crate::chat::{Segment, SegmentKind};
use crate::generation::{Error, Generation, Output, Summary};

/// The longest pause between events. Agents give up on a silent stream, and do not count SSE comments.
const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(5);

/// The content blocks and the token counts of an answer that has ended.
pub struct FinishedAnswer<'a> {
    pub blocks: &'a [Segment],
    pub summary: &'a Summary,
    pub reasoning_tokens: usize,
}

/// A writer of content blocks in one dialect's shapes. Its events are JSON objects, each named by its `type` field.
pub trait ContentBlockWriter: Send + 'static {
    /// The body of a response that is not streamed.
    type FullResponse: Serialize;

    /// True if the first event reports the prompt's cached tokens. It then waits for the first token, or for the first
    /// heartbeat.
    const STARTS_WITH_USAGE: bool;

    fn is_streaming(&self) -> bool;

    fn full_response(&self, answer: &FinishedAnswer) -> Self::FullResponse;

    /// The events that come before the first block. `cached_tokens` is 0 if it is not known yet.
    fn start_events(&self, cached_tokens: usize) -> Vec<Value>;

    /// The event that shows that the stream is alive while the request is queued, is prefilled or holds text back.
    fn heartbeat_event(&self, blocks: &[Segment]) -> Value;

    fn block_start_events(&mut self, index: usize, kind: &SegmentKind) -> Vec<Value>;

    /// Returns `None` if the writer holds the text back.
    fn block_delta_event(&mut self, index: usize, delta: &Segment) -> Option<Value>;

    /// `summary` is set only for the answer's last block.
    fn block_stop_events(&mut self, index: usize, block: &Segment, summary: Option<&Summary>) -> Vec<Value>;

    /// The events that come after the last block.
    fn end_events(&self, answer: &FinishedAnswer) -> Vec<Value>;

    fn error_event(&self, error: ApiError) -> Value;

    /// Serialises an event. It is called once for each event, in order, so a writer can number them.
    fn encode_event(&mut self, event: Value) -> Event {
        sse::named_event(event["type"].as_str().unwrap_or_default(), &event)
    }
}

/// A validated request whose answer `W` will write.
pub type PreparedBlocks<W> = Prepared<(PreparedChat, W)>;

/// Starts the request that `prepare` validates, and answers it as a stream or as one JSON body.
pub async fn respond<W: ContentBlockWriter>(
    server: Arc<Server>,
    request: AdmittedRequest,
    prepare: fn(&Server, &Body) -> Result<PreparedBlocks<W>, ApiError>,
) -> Result<Response, ApiError> {
    let (mut generations, (chat, writer)) = server.start(request, prepare).await?;
    let generation = generations.remove(0);
    let mut assembler = BlockAssembler { writer, parser: chat.parser, blocks: Vec::new(), has_started: false };
    if assembler.writer.is_streaming() {
        return Ok(sse::respond(chat.headers, assembler.stream(generation)));
    }
    let (output, summary) = generation.collect().await?;
    // Parsing and serialising a long answer on this thread would stall other requests' streams.
    let response = tokio::task::spawn_blocking(move || {
        assembler.blocks = assembler.parse(&output);
        let body = assembler.writer.full_response(&assembler.finished(&summary));
        let headers = chat.headers.for_full_response(summary.prompt_tokens, &[summary]);
        (headers, Json(body)).into_response()
    });
    Ok(response.await?)
}

/// Groups the parser's segments into content blocks, and asks the writer for their events.
struct BlockAssembler<W> {
    writer: W,
    parser: AnswerParser,
    /// The blocks so far. The last one may still grow.
    blocks: Vec<Segment>,
    /// Whether the stream's first events have been written.
    has_started: bool,
}

impl<W: ContentBlockWriter> BlockAssembler<W> {
    fn stream(mut self, generation: Generation) -> impl Stream<Item = Event> {
        let start = if W::STARTS_WITH_USAGE { Vec::new() } else { self.start(0) };
        let start = self.encode(start);
        let rest = stream::unfold((self, generation.into_stream().boxed()), |(mut assembler, mut outputs)| async {
            let events = assembler.next_events(&mut outputs).await?;
            Some((stream::iter(assembler.encode(events)), (assembler, outputs)))
        });
        stream::iter(start).chain(rest.flatten())
    }

    /// Waits for outputs until they make events or a heartbeat is due. Returns `None` once the answer has ended.
    async fn next_events(&mut self, outputs: &mut BoxStream<'_, Result<Output, Error>>) -> Option<Vec<Value>> {
        let deadline = Instant::now() + HEARTBEAT_INTERVAL;
        while let Ok(output) = time::timeout_at(deadline, outputs.next()).await {
            let events = match output? {
                Ok(output) => self.events(&output),
                Err(error) => vec![self.writer.error_event(error.into())],
            };
            if !events.is_empty() {
                return Some(events);
            }
        }
        let mut events = self.start(0);
        events.push(self.writer.heartbeat_event(&self.blocks));
        Some(events)
    }

    /// Returns the stream's first events, unless they have been written.
    fn start(&mut self, cached_tokens: usize) -> Vec<Value> {
        if mem::replace(&mut self.has_started, true) { Vec::new() } else { self.writer.start_events(cached_tokens) }
    }

    fn parse(&mut self, output: &Output) -> Vec<Segment> {
        let mut segments = self.parser.parse(output);
        // Clients expect at least one block, so an empty answer gets an empty text block.
        if output.summary.is_some() && self.blocks.is_empty() && segments.is_empty() {
            segments.push(Segment { kind: SegmentKind::Text, text: String::new() });
        }
        segments
    }

    fn events(&mut self, output: &Output) -> Vec<Value> {
        let mut events = self.start(output.cached_tokens);
        for delta in self.parse(output) {
            let starts_block = self.blocks.last().is_none_or(|block| block.kind != delta.kind);
            if starts_block {
                events.extend(self.stop_last_block(None));
                events.extend(self.writer.block_start_events(self.blocks.len(), &delta.kind));
                self.blocks.push(Segment { kind: delta.kind.clone(), text: String::new() });
            }
            if !delta.text.is_empty() {
                events.extend(self.writer.block_delta_event(self.blocks.len() - 1, &delta));
            }
            delta.append_to(&mut self.blocks);
        }
        if let Some(summary) = &output.summary {
            events.extend(self.stop_last_block(Some(summary)));
            events.extend(self.writer.end_events(&self.finished(summary)));
        }
        events
    }

    fn stop_last_block(&mut self, summary: Option<&Summary>) -> Vec<Value> {
        match self.blocks.last() {
            Some(block) => self.writer.block_stop_events(self.blocks.len() - 1, block, summary),
            None => Vec::new(),
        }
    }

    fn finished<'a>(&'a self, summary: &'a Summary) -> FinishedAnswer<'a> {
        FinishedAnswer { blocks: &self.blocks, summary, reasoning_tokens: self.parser.reasoning_tokens() }
    }

    fn encode(&mut self, events: Vec<Value>) -> Vec<Event> {
        events.into_iter().map(|event| self.writer.encode_event(event)).collect()
    }
}
