//! The handlers of `/generate`, `/generate_stream` and `POST /`.

use std::sync::{Arc, Once};

use axum::Json;
use axum::response::{IntoResponse, Response};
use futures_util::StreamExt;
use futures_util::future::try_join_all;
use serde::Deserialize;
use serde_json::json;
use utoipa::ToSchema;

use super::error::TgiError;
use super::request::{GenerateParameters, GenerateRequest};
use super::response::{GenerateResponse, GenerateWriter, StreamEvent};
use crate::api::common::error::{ApiError, check_range};
use crate::api::common::openapi_builder::Document;
use crate::api::common::request::body::Body;
use crate::api::common::request::output_format::OutputFormat;
use crate::api::common::response::headers::StatsHeaders;
use crate::api::common::response::sse;
use crate::api::common::security::cache_salt::CacheSaltField;
use crate::api::common::server::{AdmittedRequest, Prepared, Server};
use crate::generation::{Generation, Output, SamplingDefaults, Summary, sort_likeliest_first};

#[derive(Deserialize, ToSchema)]
struct StreamSwitch {
    stream: Option<bool>,
}

/// The differences between the routes that take a `GenerateRequest`.
#[derive(Clone, Copy, Default)]
pub struct RouteOptions {
    is_streaming: bool,
    /// `POST /` returns the full text by default, and wraps a response that is not streamed in a list.
    is_root: bool,
    /// TGI samples for Vertex AI even if `parameters` does not ask it to.
    samples_by_default: bool,
}

impl RouteOptions {
    pub const VERTEX: Self = Self { is_streaming: false, is_root: false, samples_by_default: true };
}

/// `POST /generate`.
pub async fn generate(server: Arc<Server>, request: AdmittedRequest) -> Result<Response, ApiError> {
    respond(server, request, |_| Ok(RouteOptions::default())).await
}

/// `POST /generate_stream`.
pub async fn generate_stream(server: Arc<Server>, request: AdmittedRequest) -> Result<Response, ApiError> {
    respond(server, request, |_| Ok(RouteOptions { is_streaming: true, ..RouteOptions::default() })).await
}

/// `POST /`, which Hugging Face's clients use with and without streaming.
pub async fn root(server: Arc<Server>, request: AdmittedRequest) -> Result<Response, ApiError> {
    let route = |body: &Body| {
        let is_streaming = body.parse::<StreamSwitch>()?.stream.unwrap_or(false);
        Ok(RouteOptions { is_streaming, is_root: true, ..RouteOptions::default() })
    };
    respond(server, request, route).await
}

/// The state needed to answer a `GenerateRequest` once its generations have started.
pub struct GenerateResponder {
    writer: GenerateWriter,
    headers: StatsHeaders,
    route: RouteOptions,
}

async fn respond(
    server: Arc<Server>,
    request: AdmittedRequest,
    route: fn(&Body) -> Result<RouteOptions, ApiError>,
) -> Result<Response, ApiError> {
    let (mut generations, responder) =
        server.start(request, move |server, body| prepare(server, body, route(body)?)).await?;
    if responder.route.is_streaming {
        return Ok(responder.stream(generations.remove(0)));
    }
    responder.full_response(generations).await
}

/// Validates a `GenerateRequest`, and tokenises its prompt.
pub fn prepare(server: &Server, body: &Body, route: RouteOptions) -> Result<Prepared<GenerateResponder>, ApiError> {
    let GenerateRequest { inputs, parameters } = body.parse()?;
    body.mark_nested_as_read::<GenerateParameters>("parameters");
    body.mark_nested_as_read::<CacheSaltField>("parameters");
    if inputs.is_empty() {
        return Err(ApiError::invalid("inputs", "cannot be empty"));
    }
    // TGI samples when `parameters` is left out, though not when it is empty.
    let samples_by_default = route.samples_by_default || parameters.is_none();
    let mut parameters = parameters.unwrap_or_default();
    parameters.do_sample.get_or_insert(samples_by_default);
    let tokenizer = server.generator.tokenizer();
    let mut options = parameters.options(route.is_streaming, &server.request_limits)?;
    let structured_output = OutputFormat::resolve(parameters.grammar.take(), "grammar")?;
    options.grammar = structured_output.map(|output| output.grammar(tokenizer));
    if options.score_prompt && !server.request_limits.enable_prefill_logprobs {
        options.score_prompt = false;
        warn_once_about_prefill();
    }
    check_range("truncate", parameters.truncate(), 1..=server.info.max_input_tokens)?;
    if parameters.truncate().is_none() {
        server.check_prompt_length(&inputs)?;
    }
    let prompts = [tokenizer.encode_prompt(&inputs, parameters.truncate())?];

    let headers = StatsHeaders::new(&server.info, inputs.chars().count());
    let returns_full_text = parameters.return_full_text.unwrap_or(route.is_root);
    let writer = GenerateWriter {
        vocabulary: tokenizer.vocabulary().clone(),
        with_details: parameters.wants_details(),
        first_prompt_token: prompts[0].first().copied().filter(|_| options.score_prompt),
        generated_text: if returns_full_text { inputs } else { String::new() },
        num_tokens: 0,
    };
    Ok(Prepared {
        plan: server.generator.plan(&prompts, options)?,
        responder: GenerateResponder { writer, headers, route },
        // As in TGI, these routes take no defaults from generation_config.json.
        defaults: SamplingDefaults::default(),
    })
}

fn warn_once_about_prefill() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| tracing::warn!("A request asked for details.prefill, which needs --enable-prefill-logprobs"));
}

impl GenerateResponder {
    /// Waits for the generations, and returns only the best one's `generated_text`.
    pub async fn text(self, generations: Vec<Generation>) -> Result<String, ApiError> {
        let mut candidates = collect_all(generations).await?;
        sort_likeliest_first(&mut candidates);
        let (best, _) = &candidates[0];
        Ok(self.writer.generated_text + &best.text())
    }

    async fn full_response(self, generations: Vec<Generation>) -> Result<Response, ApiError> {
        let mut candidates = collect_all(generations).await?;
        // Serialising the details of a long answer on this thread would stall other requests' streams.
        let response = tokio::task::spawn_blocking(move || {
            sort_likeliest_first(&mut candidates);
            let (_, summary) = candidates[0];
            let headers = self.headers.for_full_response(summary.prompt_tokens, &[summary]);
            let body = self.writer.full_response(&candidates);
            if self.route.is_root {
                (headers, Json([body])).into_response()
            } else {
                (headers, Json(body)).into_response()
            }
        });
        Ok(response.await?)
    }

    fn stream(mut self, generation: Generation) -> Response {
        let events = generation.into_stream().map(move |output| match output {
            Ok(output) => sse::event(&self.writer.event(&output)),
            Err(error) => sse::event(&TgiError::from(ApiError::from(error))),
        });
        sse::respond(self.headers, events)
    }
}

async fn collect_all(generations: Vec<Generation>) -> Result<Vec<(Output, Summary)>, ApiError> {
    Ok(try_join_all(generations.into_iter().map(Generation::collect)).await?)
}

pub fn describe(document: &mut Document) {
    let example = || json!({"inputs": "The sea is", "parameters": {"max_new_tokens": 20}});
    document
        .post::<TgiError>("/generate", "Continue text", example())
        .request_fields::<GenerateRequest>()
        .request_fields::<CacheSaltField>()
        .response::<GenerateResponse>();
    document
        .post::<TgiError>("/generate_stream", "Continue text, a token at a time", example())
        .request_fields::<GenerateRequest>()
        .request_fields::<CacheSaltField>()
        .event_stream::<StreamEvent>(None);
    document
        .post::<TgiError>("/", "Either of those, chosen by `stream`", example())
        .request_fields::<GenerateRequest>()
        .request_fields::<CacheSaltField>()
        .request_fields::<StreamSwitch>()
        .list_response::<GenerateResponse>()
        .event_stream::<StreamEvent>(None);
}
