//! The Prometheus metrics. Each is declared here, and recorded by name in the code where its event happens.
//!
//! The `tgi_` names are TGI's exactly, with no `_total` or `_seconds`: dashboards depend on them.

use std::time::Duration;

use anyhow::Result;
use metrics::{counter, describe_counter, describe_gauge, describe_histogram, gauge, histogram};
use metrics_exporter_prometheus::{Matcher, PrometheusBuilder, PrometheusHandle};

use crate::limits::TokenLimits;

/// The declaration of one metric.
struct Metric {
    name: &'static str,
    /// A metric has at most one label.
    labels: &'static [Label],
    kind: Kind,
    help: &'static str,
}

/// Declares a constant for each metric's name, and lists all the metrics in `METRICS`.
///
/// A line reads `CONSTANT = "name" [LABEL], kind, "help";`, and the label is optional.
macro_rules! declare_metrics {
    ($($constant:ident = $name:literal $([$label:ident])?, $kind:expr, $help:literal;)*) => {
        $(pub const $constant: &str = $name;)*
        const METRICS: &[Metric] = &[$(Metric { name: $name, labels: &[$($label)?], kind: $kind, help: $help }),*];
    };
}

declare_metrics! {
    REQUESTS = "tgi_request_count", Kind::Counter, "Requests received";
    SUCCESSES = "tgi_request_success", Kind::Counter, "Generations that finished";
    FAILURES = "tgi_request_failure" [CAUSE], Kind::Counter, "Requests and generations that failed";
    REQUEST_DURATION = "tgi_request_duration", Kind::Seconds, "From arrival to the last token";
    VALIDATION_DURATION = "tgi_request_validation_duration", Kind::Seconds, "From arrival to the queue";
    QUEUE_DURATION = "tgi_request_queue_duration", Kind::Seconds, "From the queue to the first step";
    INFERENCE_DURATION = "tgi_request_inference_duration", Kind::Seconds, "From the first step to the last token";
    TIME_PER_TOKEN = "tgi_request_mean_time_per_token_duration", Kind::Seconds, "Inference time for each token";
    INPUT_LENGTH = "tgi_request_input_length", Kind::InputTokens, "Tokens in a prompt";
    GENERATED_TOKENS = "tgi_request_generated_tokens", Kind::TotalTokens, "Tokens in an answer";
    MAX_NEW_TOKENS = "tgi_request_max_new_tokens", Kind::TotalTokens, "Tokens that an answer may have";
    ACCEPTED_DRAFTS = "tgi_request_skipped_tokens", Kind::Summary, "Drafts that a sequence accepted in a step";
    QUEUE_SIZE = "tgi_queue_size", Kind::Gauge, "Sequences waiting";
    BATCH_SIZE = "tgi_batch_current_size", Kind::Gauge, "Sequences running";
    HELD_TOKENS = "tgi_batch_current_max_tokens", Kind::Gauge, "Cache tokens that running sequences hold";
    CACHE_TOKENS = "tgi_batch_max_total_tokens", Kind::Gauge, "Tokens that the cache can hold";
    ADMITTED = "tgi_batch_next_size", Kind::Sequences, "Sequences admitted in one step";
    BATCH_CONCATS = "tgi_batch_concat" [REASON], Kind::Counter, "Steps that admitted sequences beside running ones";
    STEPS = "tgi_batch_inference_count" [METHOD], Kind::Counter, "Steps sent";
    STEP_SUCCESSES = "tgi_batch_inference_success" [METHOD], Kind::Counter, "Steps answered";
    STEP_FAILURES = "tgi_batch_inference_failure" [METHOD], Kind::Counter, "Steps lost with the shards";
    STEP_DURATION = "tgi_batch_inference_duration" [METHOD], Kind::Seconds, "A step, as the router sees it";
    FORWARD_DURATION = "tgi_batch_forward_duration" [METHOD], Kind::Seconds, "A step's forward pass and sampling";
    COMMIT_DURATION = "tgi_batch_decode_duration" [METHOD], Kind::Seconds, "Taking in a step's tokens";
    DELIVERY_DURATION = "tgi_batch_filter_duration" [METHOD], Kind::Seconds, "Handing a step's tokens to requests";
    BATCH_CONCAT_DURATION = "tgi_batch_concat_duration" [DECODE], Kind::Seconds,
        "Planning a step that adds to a batch";

    TIME_TO_FIRST_TOKEN = "benthic_time_to_first_token_seconds", Kind::Seconds, "From arrival to the first token";
    INTER_TOKEN_LATENCY = "benthic_inter_token_latency_seconds", Kind::Seconds, "From one token to the next";
    PROMPT_TOKENS = "benthic_prompt_tokens_total", Kind::Counter, "Prompt tokens of the sequences that started";
    PREFIX_HIT_TOKENS = "benthic_prefix_hit_tokens_total", Kind::Counter, "Prompt tokens found in the prefix cache";
    OUTPUT_TOKENS = "benthic_generated_tokens_total", Kind::Counter, "Tokens generated";
    PREEMPTIONS = "benthic_preemptions_total", Kind::Counter, "Sequences sent back to the queue for want of cache";
    CACHE_BLOCKS = "benthic_cache_blocks" [STATE], Kind::Gauge, "Blocks of the cache";
    REFUSALS = "benthic_refused_requests_total" [STATUS], Kind::Counter, "Requests that were refused";
    DROPPED_LOG_LINES = "benthic_dropped_log_lines_total", Kind::Counter, "The router's log lines that nobody read";

    DISK_HIT_TOKENS = "benthic_disk_prefix_cache_hit_tokens_total", Kind::Counter, "Tokens loaded from disk";
    DISK_CACHE_BLOCKS = "benthic_disk_prefix_cache_blocks_total" [EVENT], Kind::Counter,
        "Blocks of the prefix cache on disk, by what happened to them";
    DISK_CACHE_BYTES = "benthic_disk_prefix_cache_bytes", Kind::Gauge, "The size of the prefix cache on disk";

    EXPERT_CACHE_HITS = "benthic_expert_cache_hits_total", Kind::Counter, "Experts that a step found in memory";
    EXPERT_CACHE_MISSES = "benthic_expert_cache_misses_total", Kind::Counter, "Experts that a step had to read";
    EXPERT_CACHE_READ_BYTES = "benthic_expert_cache_read_bytes_total", Kind::Counter, "Bytes of experts read from disk";
    EXPERT_CACHE_WAIT = "benthic_expert_cache_wait_seconds_total", Kind::FloatCounter,
        "Time for which steps waited for experts, on the rank that waited longest";
    EXPERT_CACHE_BYTES = "benthic_expert_cache_bytes", Kind::Gauge, "Bytes of experts in the cache";
}

/// A gauge that is always 1. Its labels name the model that is served.
const MODEL_INFO: &str = "benthic_model_info";

/// A label with all its values, so that each series can be registered at zero.
struct Label {
    name: &'static str,
    values: &'static [&'static str],
}

const CAUSE: Label = Label { name: "err", values: &FAILURE_CAUSES };
const METHOD: Label = Label { name: "method", values: &["prefill", "decode"] };
const DECODE: Label = Label { name: "method", values: &["decode"] };
/// These are TGI's reasons. Only "chunking" is ever counted.
const REASON: Label = Label { name: "reason", values: &["backpressure", "wait_exceeded", "chunking"] };
const STATE: Label = Label { name: "state", values: &["held", "cached", "free"] };
const EVENT: Label =
    Label { name: "event", values: &["written", "read", "evicted", "dropped", "write_failed", "read_failed"] };
const STATUS: Label = Label { name: "status", values: &REFUSAL_STATUSES };

/// The HTTP statuses that `REFUSALS` counts.
pub const REFUSAL_STATUSES: [&str; 10] = ["400", "401", "403", "404", "405", "408", "413", "415", "422", "429"];

/// A metric's type and, for a histogram, its buckets.
enum Kind {
    Counter,
    /// The recorder's counters are integers, so this is recorded as a gauge, and `render` gives it its type.
    FloatCounter,
    Gauge,
    Summary,
    /// A histogram of durations, with TGI's exponential buckets.
    Seconds,
    /// A histogram with 100 equal buckets up to `--max-input-tokens`.
    InputTokens,
    /// A histogram with 100 equal buckets up to `--max-total-tokens`.
    TotalTokens,
    /// A histogram with a bucket for each number up to 1024, as in TGI.
    Sequences,
}

/// The cause of a failed request or generation, which is the `err` label of `FAILURES`.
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

/// The label values, in the order of the variants of `Failure`.
const FAILURE_CAUSES: [&str; 6] = ["validation", "overloaded", "template", "generation", "incomplete", "dropped"];

impl Failure {
    pub fn count(self) {
        counter!(FAILURES, "err" => FAILURE_CAUSES[self as usize]).increment(1);
    }
}

/// Histogram samples pile up until a scrape or an upkeep sorts them into buckets, and a scrape may never come.
const UPKEEP_PERIOD: Duration = Duration::from_secs(5);

/// Starts recording, with every series at zero.
pub fn install(limits: TokenLimits, model_id: &str, backend: &str) -> Result<PrometheusHandle> {
    let mut builder = PrometheusBuilder::new();
    for metric in METRICS {
        if let Some(bounds) = bucket_bounds(&metric.kind, limits) {
            builder = builder.set_buckets_for_metric(Matcher::Full(metric.name.into()), &bounds)?;
        }
    }
    let handle = builder.install_recorder()?;
    for metric in METRICS {
        register(metric);
    }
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

/// Returns all the metrics in Prometheus's text format.
pub fn render(handle: &PrometheusHandle) -> String {
    let mut text = handle.render();
    for Metric { name, .. } in METRICS.iter().filter(|metric| matches!(metric.kind, Kind::FloatCounter)) {
        text = text.replacen(&format!("# TYPE {name} gauge"), &format!("# TYPE {name} counter"), 1);
    }
    text
}

/// The upper bounds of a histogram's buckets, or `None` for any other kind of metric.
fn bucket_bounds(kind: &Kind, limits: TokenLimits) -> Option<Vec<f64>> {
    let hundredths_of = |max: usize| (1..=100).map(|index| (max * index) as f64 / 100.0).collect();
    match kind {
        Kind::Seconds => {
            // Bound i = 0.0001 × 1.5^i, for i from 1 to 35.
            // Repeated multiplication gives `le` labels with exactly TGI's digits.
            let bounds = std::iter::successors(Some(0.0001), |bound| Some(bound * 1.5));
            Some(bounds.skip(1).take(35).collect())
        }
        Kind::InputTokens => Some(hundredths_of(limits.input)),
        Kind::TotalTokens => Some(hundredths_of(limits.total)),
        Kind::Sequences => Some((1..=1024).map(f64::from).collect()),
        Kind::Counter | Kind::FloatCounter | Kind::Gauge | Kind::Summary => None,
    }
}

/// Describes a metric, and creates its series for each value of its label.
fn register(metric: &Metric) {
    let Metric { name, help, .. } = *metric;
    let label_sets = match metric.labels.first() {
        Some(label) => label.values.iter().map(|&value| vec![(label.name, value)]).collect(),
        None => vec![Vec::new()],
    };
    for labels in label_sets {
        match metric.kind {
            Kind::Counter => {
                describe_counter!(name, help);
                counter!(name, &labels).increment(0);
            }
            Kind::Gauge | Kind::FloatCounter => {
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
