//! What chat and completions share in answering: the envelope, usage, and the order of events.

use std::iter;

use axum::Json;
use axum::response::sse::Event;
use axum::response::{IntoResponse, Response};
use futures_util::future::try_join_all;
use futures_util::stream::{self, BoxStream, SelectAll};
use futures_util::{Stream, StreamExt, TryStreamExt};
use serde::Serialize;

use super::OpenAiError;
use super::parameters::Parameters;
use crate::api::error::ApiError;
use crate::api::headers::Headers;
use crate::api::{Server, sse};
use crate::generation::{self, FinishReason, Generation, Output, Summary};

/// Writes one choice in a route's shape.
pub trait ChoiceWriter: Send + 'static {
    const ID_PREFIX: &str;
    const OBJECT: &str;
    const CHUNK_OBJECT: &str;
    type Whole: Serialize;
    type Chunk: Serialize;

    fn whole(self, index: usize, output: Output) -> Self::Whole;

    /// The chunks for the next stretch of a stream: none if it has nothing to show.
    fn chunks(&mut self, index: usize, output: Output) -> Vec<Self::Chunk>;
}

pub fn finish_reason(output: &Output) -> Option<&'static str> {
    output.summary.map(|summary| match summary.reason {
        FinishReason::Length => "length",
        FinishReason::EndOfSequence | FinishReason::Stop => "stop",
    })
}

/// The fields that are the same in every chunk.
#[derive(Serialize)]
struct Identity {
    id: String,
    object: &'static str,
    created: i64,
    model: String,
    system_fingerprint: String,
}

#[derive(Serialize)]
struct Envelope<'a, Choice> {
    #[serde(flatten)]
    identity: &'a Identity,
    choices: &'a [Choice],
    usage: Option<Usage>,
}

#[derive(Clone, Copy, Default, Serialize)]
struct Usage {
    prompt_tokens: usize,
    completion_tokens: usize,
    total_tokens: usize,
    prompt_tokens_details: PromptTokensDetails,
    // DeepSeek's names.
    prompt_cache_hit_tokens: usize,
    prompt_cache_miss_tokens: usize,
}

#[derive(Clone, Copy, Default, Serialize)]
struct PromptTokensDetails {
    cached_tokens: usize,
}

impl Usage {
    /// A prompt counts once, however many choices it has.
    fn add(&mut self, index: usize, choices_per_prompt: usize, summary: &Summary) {
        if index.is_multiple_of(choices_per_prompt) {
            self.prompt_tokens += summary.prompt_tokens;
            self.prompt_cache_hit_tokens += summary.cached_tokens;
        }
        self.completion_tokens += summary.generated_tokens;
        self.total_tokens = self.prompt_tokens + self.completion_tokens;
        self.prompt_tokens_details.cached_tokens = self.prompt_cache_hit_tokens;
        self.prompt_cache_miss_tokens = self.prompt_tokens - self.prompt_cache_hit_tokens;
    }
}

/// A request's running generations, and how to present them.
pub struct Answer<W> {
    generations: Vec<Generation>,
    presenter: Presenter<W>,
    headers: Headers,
    streams: bool,
}

struct Presenter<W> {
    identity: Identity,
    /// One for each generation.
    writers: Vec<W>,
    choices_per_prompt: usize,
    usage: Usage,
    streams_usage: bool,
}

impl<W: ChoiceWriter> Answer<W> {
    /// `prompt_writers` has one writer for each prompt, which each of its choices gets a copy of.
    pub fn new(
        server: &Server,
        parameters: Parameters,
        prompt_characters: usize,
        generations: Vec<Generation>,
        prompt_writers: Vec<W>,
    ) -> Self
    where
        W: Clone,
    {
        let (info, streams) = (&server.info, parameters.streams());
        let choices_per_prompt = generations.len() / prompt_writers.len();
        let presenter = Presenter {
            writers: prompt_writers.into_iter().flat_map(|writer| iter::repeat_n(writer, choices_per_prompt)).collect(),
            choices_per_prompt,
            usage: Usage::default(),
            streams_usage: parameters.streams_usage(),
            identity: Identity {
                id: format!("{}-{:032x}", W::ID_PREFIX, fastrand::u128(..)),
                object: if streams { W::CHUNK_OBJECT } else { W::OBJECT },
                created: chrono::Utc::now().timestamp(),
                // Any name is accepted, and `tgi` is the customary placeholder.
                model: parameters.model.filter(|model| model != "tgi").unwrap_or_else(|| info.model_id.clone()),
                system_fingerprint: format!("{}-{}", info.version, info.backend),
            },
        };
        Self { generations, presenter, headers: Headers::new(info, prompt_characters), streams }
    }

    pub async fn respond(self) -> Result<Response, ApiError> {
        if self.streams {
            return Ok(sse::respond(self.headers, self.presenter.stream(self.generations)));
        }
        let outputs = try_join_all(self.generations.into_iter().map(Generation::collect)).await?;
        // A long answer's log-probabilities take long enough to write to stall other streams.
        Ok(tokio::task::spawn_blocking(move || self.presenter.whole(outputs, self.headers)).await?)
    }
}

type Outputs = SelectAll<BoxStream<'static, Result<(usize, Output), generation::Error>>>;

impl<W: ChoiceWriter> Presenter<W> {
    fn whole(mut self, outputs: Vec<(Output, Summary)>, headers: Headers) -> Response {
        let (mut choices, mut summaries) = (Vec::new(), Vec::new());
        for (index, (writer, (output, summary))) in iter::zip(self.writers, outputs).enumerate() {
            self.usage.add(index, self.choices_per_prompt, &summary);
            choices.push(writer.whole(index, output));
            summaries.push(summary);
        }
        let body = Envelope { identity: &self.identity, choices: &choices, usage: Some(self.usage) };
        (headers.for_whole(self.usage.prompt_tokens, &summaries), Json(body)).into_response()
    }

    /// The choices' chunks as they come, then the usage or an error, then `[DONE]`.
    fn stream(self, generations: Vec<Generation>) -> impl Stream<Item = Event> {
        let outputs: Outputs = generations
            .into_iter()
            .enumerate()
            .map(|(index, one)| one.into_stream().map_ok(move |output| (index, output)).boxed())
            .collect();
        let batches = stream::unfold(Some((self, outputs)), |state| async {
            let (mut presenter, mut outputs) = state?;
            Some(match outputs.try_next().await {
                Ok(Some((index, output))) => (presenter.chunk_events(index, output), Some((presenter, outputs))),
                Ok(None) => (Vec::from_iter(presenter.usage_event()), None),
                Err(error) => (vec![sse::event(&OpenAiError::from(ApiError::from(error)))], None),
            })
        });
        batches.flat_map(stream::iter).chain(stream::iter([Event::default().data("[DONE]")]))
    }

    fn chunk_events(&mut self, index: usize, output: Output) -> Vec<Event> {
        if let Some(summary) = &output.summary {
            self.usage.add(index, self.choices_per_prompt, summary);
        }
        let chunks = self.writers[index].chunks(index, output);
        chunks.into_iter().map(|chunk| self.event(&[chunk], None)).collect()
    }

    fn usage_event(&self) -> Option<Event> {
        self.streams_usage.then(|| self.event(&[], Some(self.usage)))
    }

    fn event(&self, choices: &[W::Chunk], usage: Option<Usage>) -> Event {
        sse::event(&Envelope { identity: &self.identity, choices, usage })
    }
}
