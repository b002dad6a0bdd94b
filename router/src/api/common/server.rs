//! What the routes share, and the way from a request to running generations.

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
use super::request::body::Body;
use super::request::unsupported_settings::refuse_unread;
use super::security::api_keys::Keys;
use super::security::cache_salt::CacheScope;
use super::validation_workers::Workers;
use crate::api::status::Info;
use crate::chat::Chat;
use crate::generation::{self, Generation, Generator, Plan, RequestLabel, SamplingDefaults, Slot};
use crate::health::Health;
use crate::http::Client;
use crate::limits::RequestLimits;
use crate::monitoring::{self, Failure};

pub struct Server {
    pub generator: Generator,
    pub chat: Chat,
    pub defaults: SamplingDefaults,
    pub keys: Keys,
    pub workers: Workers,
    pub caps: RequestLimits,
    pub info: Info,
    pub metrics: PrometheusHandle,
    pub health: Arc<Health>,
}

/// A request that has been authenticated and admitted. Its body has been read, but not parsed.
pub struct Call {
    pub json: Bytes,
    pub slot: Slot,
    pub scope: CacheScope,
}

impl Server {
    /// Buffers the body only once the request has passed every check that can be made without it.
    pub async fn accept(&self, label: RequestLabel, client: Client, head: Request) -> Result<Call, ApiError> {
        let scope = CacheScope::of(self.keys.authenticate(head.headers())?);
        // A page can send other content types to any site, without its browser asking that site first.
        if let Err(JsonRejection::MissingJsonContentType(wrong)) = Json::<()>::from_request(head, &()).await {
            return Err(ApiError::http(wrong.status(), wrong.body_text()));
        }
        // The slot is taken only after the upload, or slow uploads could hold them all. `http` bounds those.
        self.generator.check_room().inspect_err(count_overload)?;
        let json = client.read_body().await?;
        Ok(Call { json, slot: self.reserve(label)?, scope })
    }

    pub fn reserve(&self, label: RequestLabel) -> Result<Slot, ApiError> {
        Ok(self.generator.reserve(label).inspect_err(count_overload)?)
    }

    /// Runs `job` on the parsed body, on a worker.
    pub async fn work<T: Send + 'static>(
        self: &Arc<Self>,
        call: &Call,
        job: impl FnOnce(&Self, &Body) -> Result<T, ApiError> + Send + 'static,
    ) -> Result<T, ApiError> {
        let (server, json) = (self.clone(), call.json.clone());
        self.workers.run(json.len(), move || job(&server, &Body::new(&json, server.caps.payload_limit)?)).await?
    }

    /// Answers a request that needs no model.
    pub async fn compute<T: Serialize + 'static>(
        self: &Arc<Self>,
        call: Call,
        job: fn(&Self, &Body) -> Result<T, ApiError>,
    ) -> Result<Response, ApiError> {
        let response = self.work(&call, move |server, body| Ok(Json(job(server, body)?).into_response())).await?;
        let (label, total_time) = (&call.slot.label, call.slot.arrived.elapsed().as_secs_f64());
        tracing::info!(request_id = &*label.id, route = &*label.route, total_time, "Success");
        Ok(response)
    }

    /// Starts what `prepare` plans. `T` is for presenting the answer.
    pub async fn start<T: Send + 'static>(
        self: &Arc<Self>,
        call: Call,
        prepare: impl FnOnce(&Self, &Body) -> Result<(Plan, T), ApiError> + Send + 'static,
    ) -> Result<(Vec<Generation>, T), ApiError> {
        counter!(monitoring::REQUESTS).increment(1);
        let scope = call.scope;
        let prepare = move |server: &Self, body: &Body| {
            let CacheScope(salt) = scope.salted_by(body)?;
            let (plan, presenter) = prepare(server, body)?;
            // TGI's own routes take nothing from generation_config.json.
            let is_tgi = body.known_paths().iter().any(|path| path == "inputs");
            refuse_unread(body, &if is_tgi { SamplingDefaults::default() } else { server.defaults })?;
            Ok((plan.with_cache_salt(salt), presenter))
        };
        let started = async {
            let (plan, presenter) = self.work(&call, prepare).await?;
            drop(call.json);
            Ok((self.generator.start(call.slot, plan).await?, presenter))
        };
        started.await.inspect_err(|error: &ApiError| error.kind.failure().count())
    }
}

fn count_overload(_: &generation::Error) {
    counter!(monitoring::REQUESTS).increment(1);
    Failure::Overloaded.count();
}
