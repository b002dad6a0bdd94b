//! The responder that chat completions and completions share. It writes the envelope around the choices and `usage`,
//! and orders a stream's chunks.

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
use super::token_reports::{PromptReport, TokenReporter};
use crate::api::common::error::ApiError;
use crate::api::common::response::headers::StatsHeaders;
use crate::api::common::response::ids::unique_id;
use crate::api::common::response::sse;
use crate::api::common::server::Server;
use crate::generation::{self, Generation, Output, Summary, sort_likeliest_first};

/// A writer of one choice in a route's shapes.
pub trait ChoiceWriter: Send + 'static {
    const ID_PREFIX: &str;
    /// The `object` field of a response that is not streamed.
    const OBJECT: &str;
    /// The `object` field of a stream's chunks.
    const CHUNK_OBJECT: &str;
    type FullChoice: Serialize;
    type Chunk: Serialize;

    /// Writes the choice of a response that is not streamed, from the whole output.
    fn full_choice(&mut self, index: usize, output: &Output) -> Self::FullChoice;

    /// Writes the chunks for a stream's next output. There are none if it has nothing to show.
    fn chunks(&mut self, index: usize, output: &Output) -> Vec<Self::Chunk>;

    /// The number of reasoning tokens among those written so far.
    fn reasoning_tokens(&self) -> usize {
        0
    }
}

/// OpenAI's `finish_reason`, which only a generation's last output has.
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

// A response body or a stream's chunk, with choices of type `Choice`.
#[derive(Serialize, ToSchema)]
pub struct Envelope<Choice> {
    #[serde(flatten)]
    identity: Identity,
    #[schema(inline)]
    choices: Vec<Choice>,
    usage: Option<Usage>,
    #[serde(flatten)]
    prompt: PromptReport,
}

#[derive(Clone, Copy, Default, Serialize, ToSchema)]
struct Usage {
    prompt_tokens: usize,
    completion_tokens: usize,
    total_tokens: usize,
    prompt_tokens_details: PromptTokensDetails,
    completion_tokens_details: ReasoningDetails,
    // DeepSeek's API reports the prefix cache under these two names.
    prompt_cache_hit_tokens: usize,
    prompt_cache_miss_tokens: usize,
}

#[derive(Clone, Copy, Default, Serialize, ToSchema)]
struct PromptTokensDetails {
    cached_tokens: usize,
}

// How many of the generated tokens were reasoning.
#[derive(Clone, Copy, Default, Serialize, ToSchema)]
pub struct ReasoningDetails {
    pub reasoning_tokens: usize,
}

impl Usage {
    /// Counts a finished generation. A prompt's tokens count once, with the first of its generations.
    fn add(&mut self, summary: &Summary, is_first_of_prompt: bool) {
        if is_first_of_prompt {
            self.prompt_tokens += summary.prompt_tokens;
            self.prompt_cache_hit_tokens += summary.cached_tokens;
        }
        self.completion_tokens += summary.generated_tokens;
        self.total_tokens = self.prompt_tokens + self.completion_tokens;
        self.prompt_tokens_details.cached_tokens = self.prompt_cache_hit_tokens;
        self.prompt_cache_miss_tokens = self.prompt_tokens - self.prompt_cache_hit_tokens;
    }
}

/// The state needed to answer a request once its generations have started.
pub struct Responder<W> {
    writer: EnvelopeWriter<W>,
    headers: StatsHeaders,
    is_streaming: bool,
}

/// Wraps each choice in an `Envelope`, and adds up the usage.
struct EnvelopeWriter<W> {
    identity: Identity,
    /// One writer for each choice, in order.
    writers: Vec<W>,
    choices_per_prompt: usize,
    usage: Usage,
    include_usage: bool,
    /// The writer of the fields about the prompt, if they go in the envelope. The first envelope takes it.
    prompt_reporter: Option<TokenReporter>,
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
        let info = &server.info;
        let is_streaming = decoding.is_streaming();
        let writer = EnvelopeWriter {
            choices_per_prompt: writers[0].len(),
            writers: writers.into_iter().flatten().collect(),
            usage: Usage::default(),
            include_usage: choices.include_usage(),
            prompt_reporter: None,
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

    /// Reports on the request's one prompt at the top of the response, or of a stream's first chunk.
    pub fn with_prompt_reporter(mut self, reporter: TokenReporter) -> Self {
        self.writer.prompt_reporter = Some(reporter);
        self
    }

    /// Answers as a stream or as one JSON body. Under `best_of` there are more generations than choices, and the
    /// likeliest are returned.
    pub async fn respond(self, generations: Vec<Generation>) -> Result<Response, ApiError> {
        if self.is_streaming {
            return Ok(sse::respond(self.headers, self.writer.stream(generations)));
        }
        let outputs = try_join_all(generations.into_iter().map(Generation::collect)).await?;
        // Serialising a long answer's log-probabilities on this thread would stall other requests' streams.
        Ok(task::spawn_blocking(move || self.writer.full_response(outputs, self.headers)).await?)
    }
}

/// The outputs of all of a request's generations as they come, each with the index of its choice.
type Outputs = SelectAll<BoxStream<'static, Result<(usize, Output), generation::Error>>>;

impl<W: ChoiceWriter> EnvelopeWriter<W> {
    fn full_response(mut self, mut outputs: Vec<(Output, Summary)>, headers: StatsHeaders) -> Response {
        let summaries: Vec<_> = outputs.iter().map(|&(_, summary)| summary).collect();
        let num_prompts = self.writers.len() / self.choices_per_prompt;
        let generations_per_prompt = outputs.len() / num_prompts;
        for (index, summary) in summaries.iter().enumerate() {
            self.usage.add(summary, index.is_multiple_of(generations_per_prompt));
        }
        if generations_per_prompt > self.choices_per_prompt {
            outputs.chunks_mut(generations_per_prompt).for_each(sort_likeliest_first);
        }
        let chosen =
            outputs.chunks(generations_per_prompt).flat_map(|candidates| &candidates[..self.choices_per_prompt]);
        let mut choices = Vec::new();
        for (index, (output, _)) in chosen.enumerate() {
            choices.push(self.writers[index].full_choice(index, output));
        }
        let prompt = self.take_prompt_report(&outputs[0].0);
        let body = Envelope { prompt, ..self.envelope(choices, Some(self.final_usage())) };
        (headers.for_full_response(self.usage.prompt_tokens, &summaries), Json(body)).into_response()
    }

    /// Streams the choices' chunks as they come, then the usage or an error, then `[DONE]`.
    fn stream(self, generations: Vec<Generation>) -> impl Stream<Item = Event> {
        let outputs: Outputs = generations
            .into_iter()
            .enumerate()
            .map(|(index, generation)| generation.into_stream().map_ok(move |output| (index, output)).boxed())
            .collect();
        // The state is `None` once the usage or an error has been sent.
        let batches = stream::unfold(Some((self, outputs)), |state| async {
            let (mut writer, mut outputs) = state?;
            Some(match outputs.try_next().await {
                Ok(Some((index, output))) => {
                    let mut write = || writer.chunk_events(index, &output);
                    // Serialising a scored prompt, which is one large chunk, would stall other requests' streams.
                    let events = if output.prompt_logprobs.is_empty() { write() } else { task::block_in_place(write) };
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
        let event = |chunk| {
            let prompt = self.take_prompt_report(output);
            sse::event(&Envelope { prompt, ..self.envelope(vec![chunk], None) })
        };
        chunks.into_iter().map(event).collect()
    }

    fn take_prompt_report(&mut self, output: &Output) -> PromptReport {
        self.prompt_reporter.take().map(|mut reporter| reporter.prompt_report(output)).unwrap_or_default()
    }

    fn usage_event(&self) -> Option<Event> {
        self.include_usage.then(|| sse::event(&self.envelope::<W::Chunk>(Vec::new(), Some(self.final_usage()))))
    }

    fn final_usage(&self) -> Usage {
        let reasoning_tokens = self.writers.iter().map(W::reasoning_tokens).sum();
        Usage { completion_tokens_details: ReasoningDetails { reasoning_tokens }, ..self.usage }
    }

    fn envelope<Choice>(&self, choices: Vec<Choice>, usage: Option<Usage>) -> Envelope<Choice> {
        Envelope { identity: self.identity.clone(), choices, usage, prompt: PromptReport::default() }
    }
}
