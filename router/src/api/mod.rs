//! The HTTP routes, with a module for each dialect. Wire types go no further than here.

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
use axum::http::{Method, StatusCode, Uri};
use axum::response::Response;
use axum::routing::{MethodRouter, get, post};
use axum::{Extension, Router, middleware};

use self::common::error::{ApiError, Dialect};
pub use self::common::security::api_keys::Keys;
pub use self::common::security::browser_access::Access;
use self::common::server::AdmittedRequest;
pub use self::common::server::Server;
pub use self::common::validation_workers::Workers;
pub use self::status::Info;
use crate::traces;

impl Server {
    pub fn into_routes(self, access: Access) -> Router {
        let authenticated = Router::new()
            .route("/", post_json(tgi::root))
            .route("/generate", post_json(tgi::generate))
            .route("/generate_stream", post_json(tgi::generate_stream))
            .route("/tokenize", post_json(tokenize::tokenize))
            .route("/chat_tokenize", post_json(tokenize::chat_tokenize))
            .route("/invocations", post_json(platforms::invocations))
            .route("/vertex", post_json(platforms::vertex))
            .route("/v1/chat/completions", post_json(openai::chat::respond))
            .route("/v1/completions", post_json(openai::completions::respond))
            .route("/v1/responses", post_json(openai::responses::respond))
            .route("/v1/messages", post_json(anthropic::respond))
            .route("/v1/messages/count_tokens", post_json(anthropic::count_tokens));
        // TGI asks for no key on these.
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
        access.add_layers(routes).layer(label_request).with_state(Arc::new(self))
    }
}

/// A route that needs the key and a slot, takes a JSON object, and gives errors in the shape of its path's dialect.
fn post_json<Reply>(
    respond: impl Fn(Arc<Server>, AdmittedRequest) -> Reply + Copy + Send + Sync + 'static,
) -> MethodRouter<Arc<Server>>
where
    Reply: Future<Output = Result<Response, ApiError>> + Send,
{
    post(move |State(server): State<Arc<Server>>, Extension(label), Extension(client), head: Request| async move {
        let dialect = Dialect::from_uri(head.uri());
        let reply = async {
            let request = server.accept(label, client, head).await?;
            respond(server, request).await
        };
        reply.await.unwrap_or_else(|error| dialect.refuse(error))
    })
}

fn no_route(status: StatusCode, method: &Method, uri: &Uri) -> Response {
    Dialect::from_uri(uri).refuse(ApiError::http(status, format!("there is no route {method} {}", uri.path())))
}
