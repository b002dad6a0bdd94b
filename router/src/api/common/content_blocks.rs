//! One answer as a list of blocks that open, grow and close: the shape of responses and of messages.

use std::sync::Arc;

use axum::Json;
use axum::response::sse::Event;
use axum::response::{IntoResponse, Response};
use futures_util::{Stream, StreamExt, stream};
use serde::Serialize;
use serde_json::Value;

use super::chat_plan::{self, Turn};
use super::error::ApiError;
use super::request::body::Body;
use super::response::sse;
use super::server::{Call, Server};
use crate::chat::{Kind, Parser, Part};
use crate::generation::{Generation, Output, Plan, Summary};

/// An answer that has ended.
pub struct Finished<'a> {
    pub blocks: &'a [Part],
    pub summary: &'a Summary,
    pub reasoning_tokens: usize,
}

/// Writes blocks in a dialect's shapes. Events are JSON objects, each named by its `type`.
pub trait BlockWriter: Send + 'static {
    type Whole: Serialize;

    fn streams(&self) -> bool;

    fn whole(&self, answer: &Finished) -> Self::Whole;

    fn begin(&self) -> Vec<Value>;

    fn open(&self, index: usize, kind: &Kind) -> Vec<Value>;

    fn grow(&self, index: usize, piece: &Part) -> Value;

    /// `summary` is set for the answer's last block.
    fn close(&self, index: usize, block: &Part, summary: Option<&Summary>) -> Vec<Value>;

    fn end(&self, answer: &Finished) -> Vec<Value>;

    fn fail(&self, error: ApiError) -> Value;

    /// Writes out each event, in order.
    fn send(&mut self, event: Value) -> Event {
        sse::named_event(event["type"].as_str().unwrap_or_default(), &event)
    }
}

pub type Prepared<W> = Result<(Plan, (Turn, W)), ApiError>;

pub async fn respond<W: BlockWriter>(
    server: Arc<Server>,
    call: Call,
    prepare: fn(&Server, &Body) -> Prepared<W>,
) -> Result<Response, ApiError> {
    let (mut generations, (Turn { parser, headers, .. }, writer)) = server.start(call, prepare).await?;
    let (generation, mut answer) = (generations.remove(0), Answer { writer, parser, blocks: Vec::new() });
    if answer.writer.streams() {
        return Ok(sse::respond(headers, answer.stream(generation)));
    }
    let (output, summary) = generation.collect().await?;
    // A long answer takes long enough to parse and write to stall other streams.
    let response = tokio::task::spawn_blocking(move || {
        answer.blocks = answer.pieces(&output);
        let body = answer.writer.whole(&answer.finished(&summary));
        (headers.for_whole(summary.prompt_tokens, &[summary]), Json(body)).into_response()
    });
    Ok(response.await?)
}

struct Answer<W> {
    writer: W,
    parser: Parser,
    blocks: Vec<Part>,
}

impl<W: BlockWriter> Answer<W> {
    fn stream(mut self, generation: Generation) -> impl Stream<Item = Event> {
        let opening = self.send(self.writer.begin());
        let rest = generation.into_stream().flat_map(move |output| {
            let events = match output {
                Ok(output) => self.events(&output),
                Err(error) => vec![self.writer.fail(error.into())],
            };
            stream::iter(self.send(events))
        });
        stream::iter(opening).chain(rest)
    }

    /// Clients expect at least one block, so an answer with nothing in it has an empty text.
    fn pieces(&mut self, output: &Output) -> Vec<Part> {
        let mut pieces = chat_plan::parts(&mut self.parser, output);
        if output.summary.is_some() && self.blocks.is_empty() && pieces.is_empty() {
            pieces.push(Part { kind: Kind::Text, text: String::new() });
        }
        pieces
    }

    fn events(&mut self, output: &Output) -> Vec<Value> {
        let mut events = Vec::new();
        for piece in self.pieces(output) {
            if self.blocks.last().is_none_or(|block| block.kind != piece.kind) {
                events.extend(self.close(None));
                events.extend(self.writer.open(self.blocks.len(), &piece.kind));
                self.blocks.push(Part { kind: piece.kind.clone(), text: String::new() });
            }
            events.extend((!piece.text.is_empty()).then(|| self.writer.grow(self.blocks.len() - 1, &piece)));
            piece.add_to(&mut self.blocks);
        }
        if let Some(summary) = &output.summary {
            events.extend(self.close(Some(summary)));
            events.extend(self.writer.end(&self.finished(summary)));
        }
        events
    }

    fn close(&self, summary: Option<&Summary>) -> Vec<Value> {
        self.blocks.last().map_or_else(Vec::new, |block| self.writer.close(self.blocks.len() - 1, block, summary))
    }

    fn finished<'a>(&'a self, summary: &'a Summary) -> Finished<'a> {
        Finished { blocks: &self.blocks, summary, reasoning_tokens: self.parser.reasoning_tokens() }
    }

    fn send(&mut self, events: Vec<Value>) -> Vec<Event> {
        events.into_iter().map(|event| self.writer.send(event)).collect()
    }
}
