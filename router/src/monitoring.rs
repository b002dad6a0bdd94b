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
    ($($constant:ident = $name:literal $([$label:ident])?, $kind:expr, $help:literal;)*) => {
        $(pub const $constant: &str = $name;)*
        const SERIES: &[(&str, &[Label], Kind, &str)] = &[$(($name, &[$($label)?], $kind, $help)),*];
    };
}

series! {
    REQUESTS = "tgi_request_count", Kind::Counter, "Requests received";
    SUCCESSES = "tgi_request_success", Kind::Counter, "Generations that finished";
    FAILURES = "tgi_request_failure" [CAUSE], Kind::Counter, "Requests and generations that failed";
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
    HELD_TOKENS = "tgi_batch_current_max_tokens", Kind::Gauge, "Cache tokens that running sequences hold";
    CACHE_TOKENS = "tgi_batch_max_total_tokens", Kind::Gauge, "Tokens that the cache can hold";
    ADMITTED = "tgi_batch_next_size", Kind::Sequences, "Sequences admitted in one step";
    MERGES = "tgi_batch_concat" [REASON], Kind::Counter, "Steps that admitted sequences beside running ones";
    STEPS = "tgi_batch_inference_count" [METHOD], Kind::Counter, "Steps sent";
    STEP_SUCCESSES = "tgi_batch_inference_success" [METHOD], Kind::Counter, "Steps answered";
    STEP_FAILURES = "tgi_batch_inference_failure" [METHOD], Kind::Counter, "Steps lost with the shards";
    STEP_DURATION = "tgi_batch_inference_duration" [METHOD], Kind::Seconds, "A step, as the router sees it";
    FORWARD_DURATION = "tgi_batch_forward_duration" [METHOD], Kind::Seconds, "A step's forward pass and sampling";
    COMMIT_DURATION = "tgi_batch_decode_duration" [METHOD], Kind::Seconds, "Taking in a step's tokens";
    DELIVERY_DURATION = "tgi_batch_filter_duration" [METHOD], Kind::Seconds, "Handing a step's tokens to requests";
    MERGE_DURATION = "tgi_batch_concat_duration" [DECODE], Kind::Seconds, "Planning a step that adds to a batch";

    FIRST_TOKEN = "benthic_time_to_first_token_seconds", Kind::Seconds, "From arrival to the first token";
    BETWEEN_TOKENS = "benthic_inter_token_latency_seconds", Kind::Seconds, "From one token to the next";
    PROMPT_TOKENS = "benthic_prompt_tokens_total", Kind::Counter, "Prompt tokens of the sequences that started";
    PREFIX_HITS = "benthic_prefix_hit_tokens_total", Kind::Counter, "Prompt tokens found in the prefix cache";
    OUTPUT_TOKENS = "benthic_generated_tokens_total", Kind::Counter, "Tokens generated";
    PREEMPTIONS = "benthic_preemptions_total", Kind::Counter, "Sequences sent back to the queue for want of cache";
    CACHE_BLOCKS = "benthic_cache_blocks" [STATE], Kind::Gauge, "Blocks of the cache";
    REFUSALS = "benthic_refused_requests_total" [STATUS], Kind::Counter, "Requests that were refused";
    DROPPED_LOG_LINES = "benthic_dropped_log_lines_total", Kind::Counter, "The router's log lines that nobody read";
}

/// Always 1: its labels say what is served.
const MODEL_INFO: &str = "benthic_model_info";

/// A name, and all its values.
type Label = (&'static str, &'static [&'static str]);

const CAUSE: Label = ("err", &CAUSES);
const METHOD: Label = ("method", &["prefill", "decode"]);
const DECODE: Label = ("method", &["decode"]);
/// Only the last happens here.
const REASON: Label = ("reason", &["backpressure", "wait_exceeded", "chunking"]);
const STATE: Label = ("state", &["held", "cached", "free"]);
const STATUS: Label = ("status", &REFUSAL_STATUSES);

pub const REFUSAL_STATUSES: [&str; 10] = ["400", "401", "403", "404", "405", "408", "413", "415", "422", "429"];

enum Kind {
    Counter,
    Gauge,
    Summary,
    Seconds,
    /// A histogram up to the longest prompt.
    InputTokens,
    /// A histogram up to the longest request.
    TotalTokens,
    /// A histogram with TGI's bucket for each number up to 1024.
    Sequences,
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
pub fn install(limits: TokenLimits, model_id: &str, backend: &str) -> Result<PrometheusHandle> {
    let hundredths = |most: usize| (1..=100).map(|step| (most * step) as f64 / 100.0).collect();
    let mut builder = PrometheusBuilder::new();
    for (name, _, kind, _) in SERIES {
        let bounds: Vec<f64> = match kind {
            // By repeated multiplication, so that each `le` label has the digits of TGI's.
            Kind::Seconds => std::iter::successors(Some(0.0001), |bound| Some(bound * 1.5)).skip(1).take(35).collect(),
            Kind::InputTokens => hundredths(limits.input),
            Kind::TotalTokens => hundredths(limits.total),
            Kind::Sequences => (1..=1024).map(f64::from).collect(),
            Kind::Counter | Kind::Gauge | Kind::Summary => continue,
        };
        builder = builder.set_buckets_for_metric(Matcher::Full((*name).into()), &bounds)?;
    }
    let handle = builder.install_recorder()?;
    SERIES.iter().for_each(|(name, labels, kind, help)| register(name, labels.first(), kind, help));
    describe_gauge!(MODEL_INFO, "The model that is served");
    let version = env!("CARGO_PKG_VERSION");
    gauge!(MODEL_INFO, "model_id" => model_id.to_owned(), "backend" => backend.to_owned(), "version" => version).set(1);

    let recorder = handle.clone();
    tokio::spawn(async move {
        loop {
            tokio::time::sleep(UPKEEP_PERIOD).await;
            recorder.run_upkeep();
        }
    });
    Ok(handle)
}

fn register(name: &'static str, label: Option<&Label>, kind: &Kind, help: &'static str) {
    let each_series = match label {
        Some(&(label, values)) => values.iter().map(|&value| vec![(label, value)]).collect(),
        None => vec![Vec::new()],
    };
    for labels in each_series {
        match kind {
            Kind::Counter => {
                describe_counter!(name, help);
                counter!(name, &labels).increment(0);
            }
            Kind::Gauge => {
                describe_gauge!(name, help);
                gauge!(name, &labels).set(0);
            }
            _ => {
                describe_histogram!(name, help);
                let _ = histogram!(name, &labels);
            }
        }
    }
}
