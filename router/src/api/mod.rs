//! The HTTP API: the route table, and a module for each dialect (TGI, OpenAI and Anthropic).
//!
//! A dialect parses its wire types into a `generation::Plan`, and writes the generated tokens back in its own shapes.
//! Wire types go no further than this module. Dialects import `common`, and never each other. `platforms` and
//! `tokenize` accept several dialects' bodies, so they stand above the dialects.
//!
//! On a type that derives `ToSchema`, `///` comments are published in the OpenAPI document and `//` comments are not.

mod anthropic;
mod common;
mod openai;
mod openapi;
mod platforms;
mod playground;
mod request_log;
mod status;
mod tgi;
mod tokenize;

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::{Method, StatusCode, Uri, header};
use axum::response::{AppendHeaders, IntoResponse, Response};
use axum::routing::{MethodRouter, get, post};
use axum::{Extension, Json, Router, middleware};

use self::anthropic::AnthropicError;
use self::common::error::{ApiError, ErrorKind, Refusal};
pub use self::common::info::Info;
pub use self::common::security::api_keys::ApiKeys;
pub use self::common::security::browser_access::BrowserAccess;
use self::common::server::AdmittedRequest;
pub use self::common::server::Server;
pub use self::common::validation_workers::ValidationWorkers;
use self::openai::OpenAiError;
use self::openai::failed_stream::{accepts_only_events, failed_stream};
use self::tgi::TgiError;
use crate::traces;

impl Server {
    /// Builds the route table, with its middleware.
    pub fn into_routes(self, access: BrowserAccess) -> Router {
        let authenticated = Router::new()
            .route("/", post_json(tgi::root))
            .route("/generate", post_json(tgi::generate))
            .route("/generate_stream", post_json(tgi::generate_stream))
            .route("/tokenize", post_json(tokenize::tokenize))
            .route("/detokenize", post_json(tokenize::detokenize))
            .route("/chat_tokenize", post_json(tokenize::chat_tokenize))
            .route("/invocations", post_json(platforms::invocations))
            .route("/vertex", post_json(platforms::vertex))
            .route("/v1/chat/completions", post_json(openai::chat::respond))
            .route("/v1/completions", post_json(openai::completions::respond))
            .route("/v1/responses", post_json(openai::responses::respond))
            .route("/v1/messages", post_json(anthropic::respond))
            .route("/v1/messages/count_tokens", post_json(anthropic::count_tokens));
        // These routes need no API key, as in TGI.
        let public = Router::new()
            .route("/", get(status::ready))
            .route("/health", get(status::ready))
            .route("/health/live", get(status::live))
            .route("/health/ready", get(status::ready))
            .route("/ping", get(status::ready))
            .route("/info", get(status::info))
            .route("/metrics", get(status::metrics))
            .route("/v1/models", get(openai::models::list))
            .route("/v1/models/{*name}", get(openai::models::retrieve))
            .route("/playground", get(playground::page))
            .merge(openapi::routes());
        let routes = public
            .merge(authenticated)
            .fallback(async |method, uri| no_route(StatusCode::NOT_FOUND, &method, &uri))
            .method_not_allowed_fallback(async |method, uri| no_route(StatusCode::METHOD_NOT_ALLOWED, &method, &uri))
            .layer(middleware::from_fn(traces::span_for_request));
        let label_request = middleware::from_fn_with_state(Arc::default(), request_log::label_request);
        access.add_layers(routes, error_response).layer(label_request).with_state(Arc::new(self))
    }
}

/// A POST route that needs an API key and a concurrency slot, and takes a JSON object.
fn post_json<Reply>(
    handler: impl Fn(Arc<Server>, AdmittedRequest) -> Reply + Copy + Send + Sync + 'static,
) -> MethodRouter<Arc<Server>>
where
    Reply: Future<Output = Result<Response, ApiError>> + Send,
{
    post(move |State(server): State<Arc<Server>>, Extension(label), Extension(client), head: Request| async move {
        let dialect = Dialect::from_uri(head.uri());
        let overflows_in_stream = head.uri().path() == "/v1/responses" && accepts_only_events(head.headers());
        let reply = async {
            let request = server.admit(label, client, head).await?;
            handler(server.clone(), request).await
        };
        match reply.await {
            Ok(response) => response,
            Err(error) if overflows_in_stream && error.is_overflow() => {
                (Extension(Refusal::from(&error)), failed_stream(&server.info.served_model_name, error)).into_response()
            }
            Err(error) => dialect.error_response(error),
        }
    })
}

fn no_route(status: StatusCode, method: &Method, uri: &Uri) -> Response {
    error_response(uri, ApiError::http(status, format!("there is no route {method} {}", uri.path())))
}

fn error_response(uri: &Uri, error: ApiError) -> Response {
    Dialect::from_uri(uri).error_response(error)
}

/// The API family that a path belongs to, which decides the status and the body of its errors.
#[derive(Clone, Copy)]
enum Dialect {
    Tgi,
    OpenAi,
    Anthropic,
}

impl Dialect {
    fn from_uri(uri: &Uri) -> Self {
        match uri.path() {
            path if path.starts_with("/v1/messages") => Self::Anthropic,
            path if path.starts_with("/v1/") => Self::OpenAi,
            _ => Self::Tgi,
        }
    }

    fn error_response(self, error: ApiError) -> Response {
        let refusal = Extension(Refusal::from(&error));
        let headers = AppendHeaders(match error.kind.v1_status() {
            StatusCode::UNAUTHORIZED => Some((header::WWW_AUTHENTICATE, "Bearer")),
            StatusCode::TOO_MANY_REQUESTS => Some((header::RETRY_AFTER, "1")),
            _ => None,
        });
        let is_unauthorized = error.kind == ErrorKind::Http(StatusCode::UNAUTHORIZED);
        let response = match self {
            // TGI's 401 has no body.
            Self::Tgi if is_unauthorized => StatusCode::UNAUTHORIZED.into_response(),
            Self::Tgi => (error.kind.tgi_status(), Json(TgiError::from(error))).into_response(),
            Self::OpenAi => {
                (error.kind.v1_status(), Json(OpenAiError::from(error.worded_for_openai()))).into_response()
            }
            Self::Anthropic => {
                (error.kind.v1_status(), Json(AnthropicError::from(error.worded_for_anthropic()))).into_response()
            }
        };
        (refusal, headers, response).into_response()
    }
}
