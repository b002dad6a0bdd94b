//! OpenTelemetry traces. A request's span is the current context while its handler runs.
//!
//! The shards report their timings in their replies, and the router exports their spans for them.
//! So a step does no tracing work in Python, and only this process needs to reach the collector.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::OnceLock;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context as _, Result};
use axum::extract::{MatchedPath, Request};
use axum::http::Method;
use axum::middleware::Next;
use axum::response::Response;
use opentelemetry::context::FutureExt;
use opentelemetry::propagation::TextMapPropagator;
use opentelemetry::trace::{Span, SpanBuilder, SpanKind, Status, TraceContextExt, TracerProvider};
use opentelemetry::{Context, KeyValue};
use opentelemetry_otlp::{SpanExporter, WithExportConfig};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::propagation::TraceContextPropagator;
use opentelemetry_sdk::trace::{SdkTracer, SdkTracerProvider};

/// A collector that is down must not hold up the exit.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

/// The OpenTelemetry service to which a span is attributed.
#[derive(Clone, Copy)]
pub enum Service {
    Router,
    Shard,
}

/// The tracer of one service, and the provider that exports its spans.
struct ServiceTracer {
    provider: SdkTracerProvider,
    tracer: SdkTracer,
}

impl ServiceTracer {
    fn new(endpoint: &str, service_name: String) -> Result<Self> {
        let exporter = SpanExporter::builder().with_tonic().with_endpoint(endpoint).build();
        let version = KeyValue::new("service.version", env!("CARGO_PKG_VERSION"));
        let provider = SdkTracerProvider::builder()
            .with_resource(Resource::builder().with_service_name(service_name).with_attribute(version).build())
            .with_batch_exporter(exporter.context("--otlp-endpoint cannot be used")?)
            .build();
        let tracer = provider.tracer("benthic");
        Ok(Self { provider, tracer })
    }
}

struct Tracers {
    router: ServiceTracer,
    shard: ServiceTracer,
}

/// The tracers stay unset while tracing is off.
static TRACERS: OnceLock<Tracers> = OnceLock::new();

/// Starts exporting over OTLP/gRPC. The shards' service is named after the router's.
pub fn install(endpoint: &str, router_name: &str) -> Result<()> {
    let shard_name = format!("{}.server", router_name.trim_end_matches(".router"));
    let router = ServiceTracer::new(endpoint, router_name.into())?;
    let shard = ServiceTracer::new(endpoint, shard_name)?;
    let _ = TRACERS.set(Tracers { router, shard });
    Ok(())
}

/// Exports the spans that are still buffered. It blocks, and needs the Tokio runtime to be running.
pub fn flush() {
    let Some(Tracers { router, shard }) = TRACERS.get() else { return };
    for service in [router, shard] {
        let _ = service.provider.shutdown_with_timeout(FLUSH_TIMEOUT);
    }
}

/// Middleware that gives each POST a span, within its caller's trace. Probes and scrapes get none.
///
/// The span ends when its context is last dropped. For a streamed response, that is when its last generation ends.
pub async fn span_for_request(request: Request, next: Next) -> Response {
    let route = request.extensions().get::<MatchedPath>().filter(|_| request.method() == Method::POST);
    let (Some(route), Some(tracer)) = (route, tracer(Service::Router)) else {
        return next.run(request).await;
    };
    let trace_headers: HashMap<String, String> = ["traceparent", "tracestate"]
        .into_iter()
        .filter_map(|name| Some((name.into(), request.headers().get(name)?.to_str().ok()?.into())))
        .collect();
    let caller = TraceContextPropagator::new().extract(&trace_headers);
    let span = SpanBuilder::from_name(format!("POST {}", route.as_str()))
        .with_kind(SpanKind::Server)
        .with_attributes([
            KeyValue::new("http.request.method", "POST"),
            KeyValue::new("http.route", route.as_str().to_owned()),
        ])
        .start_with_context(tracer, &caller);
    let context = caller.with_span(span);

    let response = next.run(request).with_context(context.clone()).await;
    let status = response.status();
    context.span().set_attribute(KeyValue::new("http.response.status_code", i64::from(status.as_u16())));
    if status.is_server_error() {
        context.span().set_status(Status::error(""));
    }
    response
}

/// Starts a span of the router's, which ends when its context is dropped. It is recorded only if its parent is.
pub fn start_span(parent: &Context, name: &'static str) -> Context {
    match tracer(Service::Router).filter(|_| parent.span().is_recording()) {
        Some(tracer) => parent.with_span(SpanBuilder::from_name(name).start_with_context(tracer, parent)),
        None => Context::new(),
    }
}

/// Records a span that has already ended.
pub fn record_span(
    service: Service,
    parent: &Context,
    name: &'static str,
    interval: Range<Instant>,
    attributes: impl IntoIterator<Item = KeyValue>,
) {
    if let Some(tracer) = tracer(service).filter(|_| parent.span().span_context().is_sampled()) {
        // A span has wall-clock times, so each instant is converted by its age.
        let wall_now = SystemTime::now();
        let now = Instant::now();
        SpanBuilder::from_name(name)
            .with_start_time(wall_now - (now - interval.start))
            .with_attributes(attributes)
            .start_with_context(tracer, parent)
            .end_with_timestamp(wall_now - (now - interval.end));
    }
}

fn tracer(service: Service) -> Option<&'static SdkTracer> {
    let tracers = TRACERS.get()?;
    match service {
        Service::Router => Some(&tracers.router.tracer),
        Service::Shard => Some(&tracers.shard.tracer),
    }
}
