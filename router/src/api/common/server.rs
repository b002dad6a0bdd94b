//! `Server`, the state that all routes share, and the path from an HTTP request to running generations.

use std::sync::Arc;

use axum::Json;
use axum::body::Bytes;
use axum::extract::rejection::JsonRejection;
use axum::extract::{FromRequest, Request};
use axum::response::{IntoResponse, Response};
use metrics::counter;
use metrics_exporter_prometheus::PrometheusHandle;
use serde::Serialize;

use super::error::ApiError;
use super::info::Info;
use super::request::body::Body;
use super::request::surrogates::replace_lone_surrogates;
use super::request::unsupported_settings::refuse_unsupported_settings;
use super::security::api_keys::ApiKeys;
use super::security::cache_salt::CacheScope;
use super::validation_workers::ValidationWorkers;
use crate::chat::Chat;
use crate::generation::{self, Generation, Generator, Overflow, Plan, RequestLabel, RequestSlot, SamplingDefaults};
use crate::health::Health;
use crate::http::Client;
use crate::limits::{MAX_LISTED_TOKENS, RequestLimits, TokenLimits};
use crate::monitoring::{self, Failure};

/// Prose has about this many bytes per token. A prompt within the token limit at this rate is cheap to tokenise,
/// compared with serving it.
const TYPICAL_BYTES_PER_TOKEN: usize = 4;

/// The routes to which agents send their history, with its images.
const CONVERSATION_ROUTES: [&str; 4] =
    ["/v1/chat/completions", "/v1/responses", "/v1/messages", "/v1/messages/count_tokens"];

/// The state that all routes share.
pub struct Server {
    pub generator: Generator,
    pub chat: Chat,
    /// The sampling parameters that apply on `/v1` routes where a request gives none.
    pub defaults: SamplingDefaults,
    pub keys: ApiKeys,
    pub workers: ValidationWorkers,
    pub request_limits: RequestLimits,
    pub info: Info,
    pub metrics: PrometheusHandle,
    pub health: Arc<Health>,
}

/// A request that has been authenticated and admitted. Its body has been read, but not parsed.
pub struct AdmittedRequest {
    pub json: Bytes,
    /// The request's place among `--max-concurrent-requests`.
    pub slot: RequestSlot,
    pub scope: CacheScope,
}

/// A validated request, ready to start.
pub struct Prepared<R> {
    pub plan: Plan,
    /// The route's own state for writing the response.
    pub responder: R,
    /// The sampling defaults that the route applied. An unsupported setting is checked against them.
    pub defaults: SamplingDefaults,
}

impl Server {
    /// Authenticates a request, reads its body and takes a slot for it.
    ///
    /// The body is buffered only once the request has passed every check that can be made without it.
    pub async fn admit(&self, label: RequestLabel, client: Client, head: Request) -> Result<AdmittedRequest, ApiError> {
        let scope = CacheScope::for_key(self.keys.authenticate(head.headers())?);
        let is_conversation = CONVERSATION_ROUTES.contains(&head.uri().path());
        // A web page can send other content types to any site without a CORS preflight.
        if let Err(JsonRejection::MissingJsonContentType(rejection)) = Json::<()>::from_request(head, &()).await {
            return Err(ApiError::http(rejection.status(), rejection.body_text()));
        }
        // The slot is taken only after the upload, or slow uploads could hold every slot. `http` bounds the uploads.
        self.generator.check_capacity().inspect_err(count_overload)?;
        let json = client.read_body(is_conversation).await?;
        let slot = self.reserve(label)?;
        Ok(AdmittedRequest { json, slot, scope })
    }

    /// Takes a concurrency slot, or fails if the server is overloaded.
    pub fn reserve(&self, label: RequestLabel) -> Result<RequestSlot, ApiError> {
        Ok(self.generator.reserve(label).inspect_err(count_overload)?)
    }

    /// Parses the request's body and runs `job` on it, both on a validation worker.
    pub async fn with_parsed_body<T: Send + 'static>(
        self: &Arc<Self>,
        request: &AdmittedRequest,
        job: impl FnOnce(&Self, &Body) -> Result<T, ApiError> + Send + 'static,
    ) -> Result<T, ApiError> {
        let server = self.clone();
        let json = request.json.clone();
        let parse_and_run = move || {
            let json = replace_lone_surrogates(&json);
            let body = Body::new(&json, server.request_limits.payload_limit)?;
            job(&server, &body)
        };
        self.workers.run(request.json.len(), parse_and_run).await?
    }

    /// Answers a request that generates nothing, such as `/tokenize`, with the result of `job` as JSON.
    pub async fn respond_without_model<T: Serialize + 'static>(
        self: &Arc<Self>,
        request: AdmittedRequest,
        job: fn(&Self, &Body) -> Result<T, ApiError>,
    ) -> Result<Response, ApiError> {
        let response =
            self.with_parsed_body(&request, move |server, body| Ok(Json(job(server, body)?).into_response())).await?;
        let label = &request.slot.label;
        let total_time = request.slot.arrived.elapsed().as_secs_f64();
        tracing::info!(request_id = &*label.id, route = &*label.route, total_time, "Success");
        Ok(response)
    }

    /// Validates a request with the route's `prepare`, and queues its generations.
    pub async fn start<R: Send + 'static>(
        self: &Arc<Self>,
        request: AdmittedRequest,
        prepare: impl FnOnce(&Self, &Body) -> Result<Prepared<R>, ApiError> + Send + 'static,
    ) -> Result<(Vec<Generation>, R), ApiError> {
        counter!(monitoring::REQUESTS).increment(1);
        let scope = request.scope;
        let validate = move |server: &Self, body: &Body| {
            let CacheScope(salt) = scope.with_salts_from(body)?;
            let Prepared { plan, responder, defaults } = prepare(server, body)?;
            refuse_unsupported_settings(body, &defaults)?;
            Ok((plan.with_cache_salt(salt), responder))
        };
        let started = async {
            let (plan, responder) = self.with_parsed_body(&request, validate).await?;
            drop(request.json);
            let generations = self.generator.start(request.slot, plan).await?;
            Ok((generations, responder))
        };
        started.await.inspect_err(|error: &ApiError| error.kind.failure().count())
    }

    /// Refuses a prompt that is far too long, without tokenising all of it.
    pub fn check_prompt_length(&self, text: &str) -> Result<(), ApiError> {
        let max_tokens = self.info.max_input_tokens;
        if text.len() <= max_tokens.saturating_mul(TYPICAL_BYTES_PER_TOKEN) {
            return Ok(());
        }
        self.check_token_count(text, self.info.token_limits())
    }

    /// Refuses a text that is far too long for a route that only tokenises. The limit is higher than a prompt's,
    /// because clients use those routes to learn by how much a prompt is too long.
    pub fn check_tokenize_length(&self, text: &str) -> Result<(), ApiError> {
        let input = MAX_LISTED_TOKENS.max(self.info.max_input_tokens);
        self.check_token_count(text, TokenLimits { input, ..self.info.token_limits() })
    }

    fn check_token_count(&self, text: &str, limits: TokenLimits) -> Result<(), ApiError> {
        match self.generator.tokenizer().count_if_over(text, limits.input)? {
            Some((min_tokens, estimate)) => {
                Err(generation::Error::from(Overflow::UncountedPrompt { limits, min_tokens, estimate }).into())
            }
            None => Ok(()),
        }
    }
}

fn count_overload(_: &generation::Error) {
    counter!(monitoring::REQUESTS).increment(1);
    Failure::Overloaded.count();
}
