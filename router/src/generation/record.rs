//! What the log and the metrics say of a generation.

use metrics::{counter, histogram};

use super::{Error, Summary};
use crate::monitoring::{self, Failure};

pub fn queued(summary: &Summary) {
    histogram!(monitoring::INPUT_LENGTH).record(summary.prompt_tokens as f64);
    histogram!(monitoring::MAX_NEW_TOKENS).record(summary.max_new_tokens as f64);
}

pub fn finished(summary: &Summary) {
    let total_time = summary.finished - summary.arrived;
    let validation_time = summary.queued - summary.arrived;
    let queue_time = summary.started - summary.queued;
    let inference_time = summary.finished - summary.started;
    let time_per_token = inference_time / summary.generated_tokens.max(1) as u32;
    counter!(monitoring::SUCCESSES).increment(1);
    histogram!(monitoring::DURATION).record(total_time);
    histogram!(monitoring::VALIDATION_DURATION).record(validation_time);
    histogram!(monitoring::QUEUE_DURATION).record(queue_time);
    histogram!(monitoring::INFERENCE_DURATION).record(inference_time);
    histogram!(monitoring::TIME_PER_TOKEN).record(time_per_token);
    histogram!(monitoring::GENERATED_TOKENS).record(summary.generated_tokens as f64);
    tracing::info!(
        prompt_tokens = summary.prompt_tokens,
        cached_tokens = summary.cached_tokens,
        generated_tokens = summary.generated_tokens,
        accepted_drafts = summary.accepted_drafts,
        ?total_time,
        ?validation_time,
        ?queue_time,
        ?inference_time,
        ?time_per_token,
        "Success"
    );
}

pub fn failed(error: &Error) {
    tracing::error!("{error}");
    let cause = match error {
        Error::Failed(_) => Failure::Generation,
        Error::Unread => Failure::Dropped,
        _ => Failure::Incomplete,
    };
    cause.count();
}
