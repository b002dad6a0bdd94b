//! The HTTP routes, with a module for each dialect. Wire types go no further than here.

mod access;
mod anthropic;
mod blocks;
mod body;
mod content;
mod error;
mod format;
mod headers;
mod openai;
mod openapi;
mod playground;
mod server;
mod sse;
mod status;
mod tgi;
mod tools;
mod turn;

use std::sync::Arc;

use axum::extract::{DefaultBodyLimit, Request, State};
use axum::http::{Method, StatusCode, Uri};
use axum::response::Response;
use axum::routing::{MethodRouter, get, post};
use axum::{Router, middleware};

pub use self::access::Access;
use self::body::Body;
use self::error::{ApiError, Dialect};
pub use self::server::Server;
pub use self::status::Info;
use crate::traces;

impl Server {
    pub fn into_routes(self, access: Access) -> Router {
        let payload_limit = self.caps.payload_limit;
        let guarded = Router::new()
            .route("/", post_json(tgi::root))
            .route("/generate", post_json(tgi::generate))
            .route("/generate_stream", post_json(tgi::generate_stream))
            .route("/tokenize", post_json(tgi::tokenize))
            .route("/invocations", post_json(tgi::invocations))
            .route("/vertex", post_json(tgi::vertex))
            .route("/v1/chat/completions", post_json(openai::chat::respond))
            .route("/v1/completions", post_json(openai::completions::respond))
            .route("/v1/responses", post_json(openai::responses::respond))
            .route("/v1/messages", post_json(anthropic::respond))
            .route("/v1/messages/count_tokens", post_json(anthropic::count_tokens));
        // TGI asks for no key on these.
        let open = Router::new()
            .route("/", get(status::ready))
            .route("/health", get(status::ready))
            .route("/health/live", get(status::live))
            .route("/health/ready", get(status::ready))
            .route("/ping", get(status::ready))
            .route("/info", get(status::info))
            .route("/metrics", get(status::metrics))
            .route("/chat_tokenize", post_json(tgi::chat_tokenize))
            .route("/v1/models", get(openai::models::list))
            .route("/v1/models/{*name}", get(openai::models::retrieve))
            .route("/playground", get(playground::page))
            .merge(openapi::routes());
        open.merge(access.guard(guarded))
            .fallback(async |method, uri| no_route(StatusCode::NOT_FOUND, &method, &uri))
            .method_not_allowed_fallback(async |method, uri| no_route(StatusCode::METHOD_NOT_ALLOWED, &method, &uri))
            .layer(DefaultBodyLimit::max(payload_limit))
            .layer(middleware::from_fn_with_state(payload_limit, body::read_first))
            .layer(middleware::from_fn(traces::span_for_request))
            .layer(access.cors())
            .with_state(Arc::new(self))
    }
}

/// A route that takes a JSON object, and gives errors in the shape of its path's dialect.
fn post_json<Reply>(
    respond: impl Fn(Arc<Server>, Body) -> Reply + Copy + Send + Sync + 'static,
) -> MethodRouter<Arc<Server>>
where
    Reply: Future<Output = Result<Response, ApiError>> + Send,
{
    post(move |State(server): State<Arc<Server>>, request: Request| async move {
        let dialect = Dialect::of(request.uri());
        let reply = async {
            let body = Body::read(request, server.caps.payload_limit).await?;
            respond(server, body).await
        };
        reply.await.unwrap_or_else(|error| dialect.refuse(error))
    })
}

fn no_route(status: StatusCode, method: &Method, uri: &Uri) -> Response {
    Dialect::of(uri).refuse(ApiError::http(status, format!("there is no route {method} {}", uri.path())))
}
