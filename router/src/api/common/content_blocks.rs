//! One answer as a list of blocks that open, grow and close: the shape of responses and of messages.

use std::sync::Arc;

use axum::Json;
use axum::response::sse::Event;
use axum::response::{IntoResponse, Response};
use futures_util::{Stream, StreamExt, stream};
use serde::Serialize;
use serde_json::Value;

use super::chat_plan::{self, PreparedChat};
use super::error::ApiError;
use super::request::body::Body;
use super::response::sse;
use super::server::{AdmittedRequest, Server};
use crate::chat::{OutputParser, Segment, SegmentKind};
use crate::generation::{Generation, Output, Plan, Summary};

/// An answer that has ended.
pub struct FinishedAnswer<'a> {
    pub blocks: &'a [Segment],
    pub summary: &'a Summary,
    pub reasoning_tokens: usize,
}

/// Writes blocks in a dialect's shapes. Events are JSON objects, each named by its `type`.
pub trait ContentBlockWriter: Send + 'static {
    type FullResponse: Serialize;

    fn is_streaming(&self) -> bool;

    fn full_response(&self, answer: &FinishedAnswer) -> Self::FullResponse;

    fn start_events(&self) -> Vec<Value>;

    fn block_start_events(&self, index: usize, kind: &SegmentKind) -> Vec<Value>;

    fn block_delta_event(&self, index: usize, delta: &Segment) -> Value;

    /// `summary` is set for the answer's last block.
    fn block_stop_events(&self, index: usize, block: &Segment, summary: Option<&Summary>) -> Vec<Value>;

    fn end_events(&self, answer: &FinishedAnswer) -> Vec<Value>;

    fn error_event(&self, error: ApiError) -> Value;

    /// Writes out each event, in order.
    fn encode_event(&mut self, event: Value) -> Event {
        sse::named_event(event["type"].as_str().unwrap_or_default(), &event)
    }
}

pub type Prepared<W> = Result<(Plan, (PreparedChat, W)), ApiError>;

pub async fn respond<W: ContentBlockWriter>(
    server: Arc<Server>,
    request: AdmittedRequest,
    prepare: fn(&Server, &Body) -> Prepared<W>,
) -> Result<Response, ApiError> {
    let (mut generations, (PreparedChat { parser, headers, .. }, writer)) = server.start(request, prepare).await?;
    let (generation, mut answer) = (generations.remove(0), Answer { writer, parser, blocks: Vec::new() });
    if answer.writer.is_streaming() {
        return Ok(sse::respond(headers, answer.stream(generation)));
    }
    let (output, summary) = generation.collect().await?;
    // A long answer takes long enough to parse and write to stall other streams.
    let response = tokio::task::spawn_blocking(move || {
        answer.blocks = answer.pieces(&output);
        let body = answer.writer.full_response(&answer.finished(&summary));
        (headers.for_full_response(summary.prompt_tokens, &[summary]), Json(body)).into_response()
    });
    Ok(response.await?)
}

struct Answer<W> {
    writer: W,
    parser: OutputParser,
    blocks: Vec<Segment>,
}

impl<W: ContentBlockWriter> Answer<W> {
    fn stream(mut self, generation: Generation) -> impl Stream<Item = Event> {
        let opening = self.encode_event(self.writer.start_events());
        let rest = generation.into_stream().flat_map(move |output| {
            let events = match output {
                Ok(output) => self.events(&output),
                Err(error) => vec![self.writer.error_event(error.into())],
            };
            stream::iter(self.encode_event(events))
        });
        stream::iter(opening).chain(rest)
    }

    /// Clients expect at least one block, so an answer with nothing in it has an empty text.
    fn pieces(&mut self, output: &Output) -> Vec<Segment> {
        let mut pieces = chat_plan::parse_output(&mut self.parser, output);
        if output.summary.is_some() && self.blocks.is_empty() && pieces.is_empty() {
            pieces.push(Segment { kind: SegmentKind::Text, text: String::new() });
        }
        pieces
    }

    fn events(&mut self, output: &Output) -> Vec<Value> {
        let mut events = Vec::new();
        for delta in self.pieces(output) {
            if self.blocks.last().is_none_or(|block| block.kind != delta.kind) {
                events.extend(self.block_stop_events(None));
                events.extend(self.writer.block_start_events(self.blocks.len(), &delta.kind));
                self.blocks.push(Segment { kind: delta.kind.clone(), text: String::new() });
            }
            events
                .extend((!delta.text.is_empty()).then(|| self.writer.block_delta_event(self.blocks.len() - 1, &delta)));
            delta.append_to(&mut self.blocks);
        }
        if let Some(summary) = &output.summary {
            events.extend(self.block_stop_events(Some(summary)));
            events.extend(self.writer.end_events(&self.finished(summary)));
        }
        events
    }

    fn block_stop_events(&self, summary: Option<&Summary>) -> Vec<Value> {
        self.blocks
            .last()
            .map_or_else(Vec::new, |block| self.writer.block_stop_events(self.blocks.len() - 1, block, summary))
    }

    fn finished<'a>(&'a self, summary: &'a Summary) -> FinishedAnswer<'a> {
        FinishedAnswer { blocks: &self.blocks, summary, reasoning_tokens: self.parser.reasoning_tokens() }
    }

    fn encode_event(&mut self, events: Vec<Value>) -> Vec<Event> {
        events.into_iter().map(|event| self.writer.encode_event(event)).collect()
    }
}
