//! A generation's telemetry: the log lines, metrics and trace spans of each stage of its life.

use std::time::Instant;

use metrics::{counter, histogram};
use opentelemetry::trace::{Status, TraceContextExt};
use opentelemetry::{Context, KeyValue};

use super::error::Error;
use super::output::Summary;
use super::slot::RequestLabel;
use crate::monitoring::{self, Failure};
use crate::traces::{self, Service};

pub fn record_queued(summary: &Summary) {
    histogram!(monitoring::INPUT_LENGTH).record(summary.prompt_tokens as f64);
    histogram!(monitoring::MAX_NEW_TOKENS).record(summary.max_new_tokens as f64);
}

pub fn record_started(summary: &Summary, trace: &Context) {
    counter!(monitoring::PROMPT_TOKENS).increment(summary.prompt_tokens as u64);
    counter!(monitoring::PREFIX_HIT_TOKENS).increment(summary.cached_tokens as u64);
    traces::record_span(Service::Router, trace, "queue", summary.queued..summary.started, []);
}

pub fn record_token(summary: &Summary, now: Instant, previous_token_at: Option<Instant>) {
    counter!(monitoring::OUTPUT_TOKENS).increment(1);
    match previous_token_at {
        Some(previous) => histogram!(monitoring::INTER_TOKEN_LATENCY).record(now - previous),
        None => histogram!(monitoring::TIME_TO_FIRST_TOKEN).record(now - summary.arrived),
    }
}

pub fn record_finished(summary: &Summary, label: &RequestLabel, trace: &Context) {
    trace.span().set_attributes([
        KeyValue::new("gen_ai.usage.input_tokens", summary.prompt_tokens as i64),
        KeyValue::new("gen_ai.usage.cache_read.input_tokens", summary.cached_tokens as i64),
        KeyValue::new("gen_ai.usage.output_tokens", summary.generated_tokens as i64),
    ]);
    let total_time = summary.finished - summary.arrived;
    let validation_time = summary.queued - summary.arrived;
    let queue_time = summary.started - summary.queued;
    let inference_time = summary.finished - summary.started;
    let time_per_token = inference_time / summary.generated_tokens.max(1) as u32;
    counter!(monitoring::SUCCESSES).increment(1);
    histogram!(monitoring::REQUEST_DURATION).record(total_time);
    histogram!(monitoring::VALIDATION_DURATION).record(validation_time);
    histogram!(monitoring::QUEUE_DURATION).record(queue_time);
    histogram!(monitoring::INFERENCE_DURATION).record(inference_time);
    histogram!(monitoring::TIME_PER_TOKEN).record(time_per_token);
    histogram!(monitoring::GENERATED_TOKENS).record(summary.generated_tokens as f64);
    tracing::info!(
        request_id = &*label.id,
        route = &*label.route,
        finish_reason = summary.reason.name(),
        prompt_tokens = summary.prompt_tokens,
        cached_tokens = summary.cached_tokens,
        generated_tokens = summary.generated_tokens,
        accepted_drafts = summary.accepted_drafts,
        total_time = total_time.as_secs_f64(),
        validation_time = validation_time.as_secs_f64(),
        queue_time = queue_time.as_secs_f64(),
        inference_time = inference_time.as_secs_f64(),
        time_per_token = time_per_token.as_secs_f64(),
        "Success"
    );
}

/// Records a generation that was dropped, because its client left or another choice of its request failed.
pub fn record_cancelled(summary: &Summary, label: &RequestLabel) {
    Failure::Dropped.count();
    tracing::info!(
        request_id = &*label.id,
        route = &*label.route,
        finish_reason = "cancelled",
        prompt_tokens = summary.prompt_tokens,
        generated_tokens = summary.generated_tokens,
        total_time = summary.arrived.elapsed().as_secs_f64(),
        "Cancelled"
    );
}

pub fn log_error(error: &Error, label: &RequestLabel) {
    // A grammar's error may quote the request, so it goes in a string field, which the log escapes.
    let error = error.to_string();
    tracing::error!(request_id = &*label.id, route = &*label.route, finish_reason = "error", error, "Failed");
}

pub fn record_failed(error: &Error, label: &RequestLabel, trace: &Context) {
    trace.span().set_status(Status::error(error.to_string()));
    log_error(error, label);
    let cause = match error {
        Error::Failed(_) => Failure::Generation,
        Error::ClientTooSlow => Failure::Dropped,
        _ => Failure::Incomplete,
    };
    cause.count();
}
