//! The Prometheus series. Code records one where it happens, by a name that is declared here.
//!
//! The `tgi_` names are TGI's exactly, with no `_total` or `_seconds`: dashboards depend on them.

use std::time::Duration;

use anyhow::Result;
use metrics::{counter, describe_counter, describe_gauge, describe_histogram, gauge, histogram};
use metrics_exporter_prometheus::{Matcher, PrometheusBuilder, PrometheusHandle};

use crate::limits::TokenLimits;

/// Declares each name as a constant, and lists them all in `SERIES`.
macro_rules! series {
    ($($constant:ident = $name:literal, $kind:expr, $help:literal;)*) => {
        $(pub const $constant: &str = $name;)*
        const SERIES: &[(&str, Kind, &str)] = &[$(($name, $kind, $help)),*];
    };
}

series! {
    REQUESTS = "tgi_request_count", Kind::Counter(None), "Requests received";
    SUCCESSES = "tgi_request_success", Kind::Counter(None), "Generations that finished";
    FAILURES = "tgi_request_failure", Kind::Counter(Some(("err", &CAUSES))), "Requests and generations that failed";
    DURATION = "tgi_request_duration", Kind::Seconds, "From arrival to the last token";
    VALIDATION_DURATION = "tgi_request_validation_duration", Kind::Seconds, "From arrival to the queue";
    QUEUE_DURATION = "tgi_request_queue_duration", Kind::Seconds, "From the queue to the first step";
    INFERENCE_DURATION = "tgi_request_inference_duration", Kind::Seconds, "From the first step to the last token";
    TIME_PER_TOKEN = "tgi_request_mean_time_per_token_duration", Kind::Seconds, "Inference time for each token";
    INPUT_LENGTH = "tgi_request_input_length", Kind::InputTokens, "Tokens in a prompt";
    GENERATED_TOKENS = "tgi_request_generated_tokens", Kind::TotalTokens, "Tokens in an answer";
    MAX_NEW_TOKENS = "tgi_request_max_new_tokens", Kind::TotalTokens, "Tokens that an answer may have";
    SKIPPED_TOKENS = "tgi_request_skipped_tokens", Kind::Summary, "Drafts that a sequence accepted in a step";
    QUEUE_SIZE = "tgi_queue_size", Kind::Gauge, "Sequences waiting";
    BATCH_SIZE = "tgi_batch_current_size", Kind::Gauge, "Sequences running";
}

enum Kind {
    /// With a label and all its values, if it has one.
    Counter(Option<(&'static str, &'static [&'static str])>),
    Gauge,
    Summary,
    Seconds,
    /// A histogram up to the longest prompt.
    InputTokens,
    /// A histogram up to the longest request.
    TotalTokens,
}

#[derive(Clone, Copy)]
pub enum Failure {
    Validation,
    Overloaded,
    Template,
    Generation,
    Incomplete,
    /// The client left, or stopped reading.
    Dropped,
}

/// In the order of `Failure`.
const CAUSES: [&str; 6] = ["validation", "overloaded", "template", "generation", "incomplete", "dropped"];

impl Failure {
    pub fn count(self) {
        counter!(FAILURES, "err" => CAUSES[self as usize]).increment(1);
    }
}

/// Samples pile up until they are sorted into buckets, which a scrape may never come to do.
const UPKEEP_PERIOD: Duration = Duration::from_secs(5);

/// Starts recording, with every series at zero.
pub fn install(limits: TokenLimits) -> Result<PrometheusHandle> {
    let hundredths = |most: usize| (1..=100).map(|step| (most * step) as f64 / 100.0).collect();
    let mut builder = PrometheusBuilder::new();
    for (name, kind, _) in SERIES {
        let bounds: Vec<f64> = match kind {
            // By repeated multiplication, so that each `le` label has the digits of TGI's.
            Kind::Seconds => std::iter::successors(Some(0.0001), |bound| Some(bound * 1.5)).skip(1).take(35).collect(),
            Kind::InputTokens => hundredths(limits.input),
            Kind::TotalTokens => hundredths(limits.total),
            Kind::Counter(_) | Kind::Gauge | Kind::Summary => continue,
        };
        builder = builder.set_buckets_for_metric(Matcher::Full((*name).into()), &bounds)?;
    }
    let handle = builder.install_recorder()?;
    SERIES.iter().for_each(|(name, kind, help)| register(name, kind, help));

    let recorder = handle.clone();
    tokio::spawn(async move {
        loop {
            tokio::time::sleep(UPKEEP_PERIOD).await;
            recorder.run_upkeep();
        }
    });
    Ok(handle)
}

fn register(name: &'static str, kind: &Kind, help: &'static str) {
    match *kind {
        Kind::Counter(labels) => {
            describe_counter!(name, help);
            match labels {
                Some((label, values)) => values.iter().for_each(|&value| counter!(name, label => value).increment(0)),
                None => counter!(name).increment(0),
            }
        }
        Kind::Gauge => {
            describe_gauge!(name, help);
            gauge!(name).set(0);
        }
        Kind::Summary | Kind::Seconds | Kind::InputTokens | Kind::TotalTokens => {
            describe_histogram!(name, help);
            let _ = histogram!(name);
        }
    }
}
