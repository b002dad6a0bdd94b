//! The HTTP routes, with a module for each dialect. Wire types go no further than here.

mod body;
mod error;
mod headers;
mod openai;
mod sse;
mod status;
mod tgi;

use std::sync::Arc;

use axum::extract::DefaultBodyLimit;
use axum::http::{Method, StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Router, middleware};
use tokio::sync::Semaphore;

use self::body::Body;
use self::error::ApiError;
pub use self::status::Info;
use crate::chat::ChatTemplate;
use crate::generation::{Generator, Slot};
use crate::limits::MAX_BODY_BYTES;

/// How many requests are rendered and tokenised at once. The kernels need the other cores.
const VALIDATION_WORKERS: usize = 2;

pub struct Server {
    generator: Generator,
    template: Option<ChatTemplate>,
    info: Info,
    workers: Arc<Semaphore>,
    /// Large bodies leave a worker free, so that small ones never queue behind them.
    large_workers: Arc<Semaphore>,
}

impl Server {
    pub fn new(generator: Generator, template: Option<ChatTemplate>, info: Info) -> Self {
        Self {
            generator,
            template,
            info,
            workers: Arc::new(Semaphore::new(VALIDATION_WORKERS)),
            large_workers: Arc::new(Semaphore::new(VALIDATION_WORKERS - 1)),
        }
    }

    pub fn into_routes(self) -> Router {
        Router::new()
            .route("/", get(status::health).post(tgi::root))
            .route("/generate", post(tgi::generate))
            .route("/generate_stream", post(tgi::generate_stream))
            .route("/v1/chat/completions", post(openai::chat_completions))
            .route("/v1/completions", post(openai::completions))
            .route("/v1/models", get(openai::models))
            .route("/health", get(status::health))
            .route("/ping", get(status::health))
            .route("/info", get(status::info))
            .fallback(async |method, uri| no_route(StatusCode::NOT_FOUND, &method, &uri))
            .method_not_allowed_fallback(async |method, uri| no_route(StatusCode::METHOD_NOT_ALLOWED, &method, &uri))
            .layer(DefaultBodyLimit::max(MAX_BODY_BYTES))
            .layer(middleware::from_fn(body::read_first))
            .with_state(Arc::new(self))
    }

    /// Takes a slot for a request, then runs `prepare` where it cannot stall running streams.
    async fn admit<T: Send + 'static>(
        self: &Arc<Self>,
        body: Body,
        prepare: impl FnOnce(&Self, Slot, &Body) -> Result<T, ApiError> + Send + 'static,
    ) -> Result<T, ApiError> {
        let slot = self.generator.reserve()?;
        let large_worker = if body.is_large { Some(self.large_workers.clone().acquire_owned().await) } else { None };
        let worker = self.workers.clone().acquire_owned().await;
        let server = self.clone();
        tokio::task::spawn_blocking(move || {
            // Held here, as the work goes on even if the client leaves.
            let _permits = (large_worker, worker);
            prepare(&server, slot, &body)
        })
        .await?
    }
}

fn no_route(status: StatusCode, method: &Method, uri: &Uri) -> Response {
    let error = ApiError::http(status, format!("there is no route {method} {}", uri.path()));
    if uri.path().starts_with("/v1/") {
        openai::OpenAiError::from(error).into_response()
    } else {
        tgi::TgiError::from(error).into_response()
    }
}
