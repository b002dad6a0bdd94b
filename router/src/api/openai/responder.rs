//! What chat and completions share in answering: the envelope, usage, and the order of events.

use std::iter;

use axum::Json;
use axum::response::sse::Event;
use axum::response::{IntoResponse, Response};
use futures_util::future::try_join_all;
use futures_util::stream::{self, BoxStream, SelectAll};
use futures_util::{Stream, StreamExt, TryStreamExt};
use serde::Serialize;
use tokio::task;
use utoipa::ToSchema;

use super::error::OpenAiError;
use super::parameters::{ChoiceParameters, DecodingParameters};
use crate::api::common::chat_plan::unique_id;
use crate::api::common::error::ApiError;
use crate::api::common::response::headers::StatsHeaders;
use crate::api::common::response::sse;
use crate::api::common::server::Server;
use crate::generation::{self, Generation, Output, Summary, sort_likeliest_first};

/// Writes one choice in a route's shape.
pub trait ChoiceWriter: Send + 'static {
    const ID_PREFIX: &str;
    const OBJECT: &str;
    const CHUNK_OBJECT: &str;
    type FullChoice: Serialize;
    type Chunk: Serialize;

    fn full_choice(&mut self, index: usize, output: &Output) -> Self::FullChoice;

    /// The chunks for the next stretch of a stream: none if it has nothing to show.
    fn chunks(&mut self, index: usize, output: &Output) -> Vec<Self::Chunk>;

    /// Of what has been written.
    fn reasoning_tokens(&self) -> usize {
        0
    }
}

pub fn finish_reason(output: &Output) -> Option<&'static str> {
    output.summary.map(|summary| summary.reason.name())
}

/// The fields that are the same in every chunk.
#[derive(Clone, Serialize, ToSchema)]
pub struct Identity {
    id: String,
    object: &'static str,
    created: i64,
    model: String,
    system_fingerprint: String,
}

#[derive(Serialize, ToSchema)]
pub struct Envelope<Choice> {
    #[serde(flatten)]
    identity: Identity,
    #[schema(inline)]
    choices: Vec<Choice>,
    usage: Option<Usage>,
}

#[derive(Clone, Copy, Default, Serialize, ToSchema)]
struct Usage {
    prompt_tokens: usize,
    completion_tokens: usize,
    total_tokens: usize,
    prompt_tokens_details: PromptTokensDetails,
    completion_tokens_details: ReasoningDetails,
    // DeepSeek's names.
    prompt_cache_hit_tokens: usize,
    prompt_cache_miss_tokens: usize,
}

#[derive(Clone, Copy, Default, Serialize, ToSchema)]
struct PromptTokensDetails {
    cached_tokens: usize,
}

#[derive(Clone, Copy, Default, Serialize, ToSchema)]
pub struct ReasoningDetails {
    pub reasoning_tokens: usize,
}

impl Usage {
    /// A prompt counts once, with the first of its generations.
    fn add(&mut self, summary: &Summary, is_first: bool) {
        if is_first {
            self.prompt_tokens += summary.prompt_tokens;
            self.prompt_cache_hit_tokens += summary.cached_tokens;
        }
        self.completion_tokens += summary.generated_tokens;
        self.total_tokens = self.prompt_tokens + self.completion_tokens;
        self.prompt_tokens_details.cached_tokens = self.prompt_cache_hit_tokens;
        self.prompt_cache_miss_tokens = self.prompt_tokens - self.prompt_cache_hit_tokens;
    }
}

/// How to present a request's generations.
pub struct Responder<W> {
    writer: EnvelopeWriter<W>,
    headers: StatsHeaders,
    is_streaming: bool,
}

struct EnvelopeWriter<W> {
    identity: Identity,
    /// One for each choice, in order.
    writers: Vec<W>,
    choices_per_prompt: usize,
    usage: Usage,
    include_usage: bool,
}

impl<W: ChoiceWriter> Responder<W> {
    /// `writers` has a list for each prompt, with a writer for each of its choices.
    pub fn new(
        server: &Server,
        decoding: DecodingParameters,
        choices: &ChoiceParameters,
        headers: StatsHeaders,
        writers: Vec<Vec<W>>,
    ) -> Result<Self, ApiError> {
        let (info, is_streaming) = (&server.info, decoding.is_streaming());
        let writer = EnvelopeWriter {
            choices_per_prompt: writers[0].len(),
            writers: writers.into_iter().flatten().collect(),
            usage: Usage::default(),
            include_usage: choices.include_usage(),
            identity: Identity {
                id: unique_id(W::ID_PREFIX),
                object: if is_streaming { W::CHUNK_OBJECT } else { W::OBJECT },
                created: chrono::Utc::now().timestamp(),
                model: info.response_model_name(decoding.model)?,
                system_fingerprint: format!("{}-{}", info.version, info.backend),
            },
        };
        Ok(Self { writer, headers, is_streaming })
    }

    /// A whole answer may have more generations than choices, and then the likeliest are chosen.
    pub async fn respond(self, generations: Vec<Generation>) -> Result<Response, ApiError> {
        if self.is_streaming {
            return Ok(sse::respond(self.headers, self.writer.stream(generations)));
        }
        let outputs = try_join_all(generations.into_iter().map(Generation::collect)).await?;
        // A long answer's log-probabilities take long enough to write to stall other streams.
        Ok(task::spawn_blocking(move || self.writer.full_response(outputs, self.headers)).await?)
    }
}

type Outputs = SelectAll<BoxStream<'static, Result<(usize, Output), generation::Error>>>;

impl<W: ChoiceWriter> EnvelopeWriter<W> {
    fn full_response(mut self, mut outputs: Vec<(Output, Summary)>, headers: StatsHeaders) -> Response {
        let summaries: Vec<_> = outputs.iter().map(|&(_, summary)| summary).collect();
        let per_prompt = outputs.len() / (self.writers.len() / self.choices_per_prompt);
        for (index, summary) in summaries.iter().enumerate() {
            self.usage.add(summary, index.is_multiple_of(per_prompt));
        }
        if per_prompt > self.choices_per_prompt {
            outputs.chunks_mut(per_prompt).for_each(sort_likeliest_first);
        }
        let chosen = outputs.chunks(per_prompt).flat_map(|candidates| &candidates[..self.choices_per_prompt]);
        let choices = iter::zip(&mut self.writers, chosen).enumerate();
        let choices = choices.map(|(index, (writer, (output, _)))| writer.full_choice(index, output)).collect();
        let body = self.envelope(choices, Some(self.final_usage()));
        (headers.for_full_response(self.usage.prompt_tokens, &summaries), Json(body)).into_response()
    }

    /// The choices' chunks as they come, then the usage or an error, then `[DONE]`.
    fn stream(self, generations: Vec<Generation>) -> impl Stream<Item = Event> {
        let outputs: Outputs = generations
            .into_iter()
            .enumerate()
            .map(|(index, one)| one.into_stream().map_ok(move |output| (index, output)).boxed())
            .collect();
        let batches = stream::unfold(Some((self, outputs)), |state| async {
            let (mut writer, mut outputs) = state?;
            Some(match outputs.try_next().await {
                Ok(Some((index, output))) => {
                    let mut write = || writer.chunk_events(index, &output);
                    // A scored prompt comes in one chunk, which takes long enough to write to stall other streams.
                    let events = if output.prompt_scores.is_empty() { write() } else { task::block_in_place(write) };
                    (events, Some((writer, outputs)))
                }
                Ok(None) => (Vec::from_iter(writer.usage_event()), None),
                Err(error) => (vec![sse::event(&OpenAiError::from(ApiError::from(error)))], None),
            })
        });
        batches.flat_map(stream::iter).chain(stream::iter([Event::default().data(sse::DONE)]))
    }

    fn chunk_events(&mut self, index: usize, output: &Output) -> Vec<Event> {
        if let Some(summary) = &output.summary {
            self.usage.add(summary, index.is_multiple_of(self.choices_per_prompt));
        }
        let chunks = self.writers[index].chunks(index, output);
        chunks.into_iter().map(|chunk| sse::event(&self.envelope(vec![chunk], None))).collect()
    }

    fn usage_event(&self) -> Option<Event> {
        self.include_usage.then(|| sse::event(&self.envelope::<W::Chunk>(Vec::new(), Some(self.final_usage()))))
    }

    fn final_usage(&self) -> Usage {
        let reasoning_tokens = self.writers.iter().map(W::reasoning_tokens).sum();
        Usage { completion_tokens_details: ReasoningDetails { reasoning_tokens }, ..self.usage }
    }

    fn envelope<Choice>(&self, choices: Vec<Choice>, usage: Option<Usage>) -> Envelope<Choice> {
        Envelope { identity: self.identity.clone(), choices, usage }
    }
}
