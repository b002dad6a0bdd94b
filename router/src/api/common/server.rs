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
use super::request::unsupported_settings::refuse_unsupported_settings;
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
pub struct AdmittedRequest {
    pub json: Bytes,
    pub slot: Slot,
    pub scope: CacheScope,
}

impl Server {
    /// Buffers the body only once the request has passed every check that can be made without it.
    pub async fn accept(
        &self,
        label: RequestLabel,
        client: Client,
        head: Request,
    ) -> Result<AdmittedRequest, ApiError> {
        let scope = CacheScope::for_key(self.keys.authenticate(head.headers())?);
        // A page can send other content types to any site, without its browser asking that site first.
        if let Err(JsonRejection::MissingJsonContentType(wrong)) = Json::<()>::from_request(head, &()).await {
            return Err(ApiError::http(wrong.status(), wrong.body_text()));
        }
        // The slot is taken only after the upload, or slow uploads could hold them all. `http` bounds those.
        self.generator.check_room().inspect_err(count_overload)?;
        let json = client.read_body().await?;
        Ok(AdmittedRequest { json, slot: self.reserve(label)?, scope })
    }

    pub fn reserve(&self, label: RequestLabel) -> Result<Slot, ApiError> {
        Ok(self.generator.reserve(label).inspect_err(count_overload)?)
    }

    /// Runs `job` on the parsed body, on a worker.
    pub async fn with_parsed_body<T: Send + 'static>(
        self: &Arc<Self>,
        request: &AdmittedRequest,
        job: impl FnOnce(&Self, &Body) -> Result<T, ApiError> + Send + 'static,
    ) -> Result<T, ApiError> {
        let (server, json) = (self.clone(), request.json.clone());
        self.workers.run(json.len(), move || job(&server, &Body::new(&json, server.caps.payload_limit)?)).await?
    }

    /// Answers a request that needs no model.
    pub async fn respond_without_model<T: Serialize + 'static>(
        self: &Arc<Self>,
        request: AdmittedRequest,
        job: fn(&Self, &Body) -> Result<T, ApiError>,
    ) -> Result<Response, ApiError> {
        let response =
            self.with_parsed_body(&request, move |server, body| Ok(Json(job(server, body)?).into_response())).await?;
        let (label, total_time) = (&request.slot.label, request.slot.arrived.elapsed().as_secs_f64());
        tracing::info!(request_id = &*label.id, route = &*label.route, total_time, "Success");
        Ok(response)
    }

    /// Starts what `prepare` plans. `T` is for presenting the answer.
    pub async fn start<T: Send + 'static>(
        self: &Arc<Self>,
        request: AdmittedRequest,
        prepare: impl FnOnce(&Self, &Body) -> Result<(Plan, T), ApiError> + Send + 'static,
    ) -> Result<(Vec<Generation>, T), ApiError> {
        counter!(monitoring::REQUESTS).increment(1);
        let scope = request.scope;
        let prepare = move |server: &Self, body: &Body| {
            let CacheScope(salt) = scope.with_salts_from(body)?;
            let (plan, presenter) = prepare(server, body)?;
            // TGI's own routes take nothing from generation_config.json.
            let is_tgi = body.read_paths().iter().any(|path| path == "inputs");
            refuse_unsupported_settings(body, &if is_tgi { SamplingDefaults::default() } else { server.defaults })?;
            Ok((plan.with_cache_salt(salt), presenter))
        };
        let started = async {
            let (plan, presenter) = self.with_parsed_body(&request, prepare).await?;
            drop(request.json);
            Ok((self.generator.start(request.slot, plan).await?, presenter))
        };
        started.await.inspect_err(|error: &ApiError| error.kind.failure().count())
    }
}

fn count_overload(_: &generation::Error) {
    counter!(monitoring::REQUESTS).increment(1);
    Failure::Overloaded.count();
}
