//! What the metrics and the traces say of the steps.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use metrics::{counter, gauge, histogram};
use opentelemetry::trace::TraceContextExt;
use opentelemetry::{Context, KeyValue};

use crate::monitoring;
use crate::protocol::{StepReply, StepRequest};
use crate::scheduler::{Config, Load};
use crate::traces::{self, Service};

/// TGI's `method` label. Our steps mix the two, and one that has any prompt tokens is a prefill.
fn method(has_prompt: bool) -> &'static str {
    if has_prompt { "prefill" } else { "decode" }
}

/// A step that has been answered.
pub struct Step {
    pub method: &'static str,
    /// The `method` of each chunk by itself.
    pub chunks: Vec<&'static str>,
    computing: Duration,
    answered: Instant,
}

struct Sent {
    method: &'static str,
    chunks: Vec<&'static str>,
    at: Instant,
}

pub struct Recorder {
    config: Config,
    /// Oldest first. A step that only releases sequences is not counted, and has no chunks.
    in_flight: VecDeque<Sent>,
    last_answered: Instant,
}

impl Recorder {
    pub fn new(config: Config) -> Self {
        gauge!(monitoring::CACHE_TOKENS).set((config.num_blocks * config.block_size) as f64);
        Self { config, in_flight: VecDeque::new(), last_answered: Instant::now() }
    }

    pub fn sent(&mut self, step: &StepRequest, planning: Duration, running: usize) {
        let is_admitted = |id| step.admitted.iter().any(|admission| admission.sequence_id == id);
        let chunks: Vec<_> = (step.chunks.iter())
            .map(|chunk| method(chunk.length > 1 || !chunk.sample || is_admitted(chunk.sequence_id)))
            .collect();
        let method = method(chunks.contains(&method(true)));
        if !chunks.is_empty() {
            counter!(monitoring::STEPS, "method" => method).increment(1);
        }
        if !step.admitted.is_empty() {
            histogram!(monitoring::ADMITTED).record(step.admitted.len() as f64);
            if running > step.admitted.len() {
                counter!(monitoring::MERGES, "reason" => "chunking").increment(1);
                histogram!(monitoring::MERGE_DURATION, "method" => "decode").record(planning);
            }
        }
        self.in_flight.push_back(Sent { method, chunks, at: Instant::now() });
    }

    pub fn answered(&mut self, reply: &StepReply) -> Option<Step> {
        let Sent { method, chunks, at } = self.in_flight.pop_front()?;
        let answered = Instant::now();
        // A step that was sent early began when the one before it ended.
        let began = at.max(std::mem::replace(&mut self.last_answered, answered));
        if chunks.is_empty() {
            return None;
        }
        let computing = Duration::from_nanos(reply.compute_nanoseconds);
        counter!(monitoring::STEP_SUCCESSES, "method" => method).increment(1);
        histogram!(monitoring::STEP_DURATION, "method" => method).record(answered - began);
        histogram!(monitoring::FORWARD_DURATION, "method" => method).record(computing);
        let skipped = histogram!(monitoring::SKIPPED_TOKENS);
        for drafts in reply.results.iter().filter_map(|result| result.sampled.len().checked_sub(1)) {
            skipped.record(drafts as f64);
        }
        Some(Step { method, chunks, computing, answered })
    }

    pub fn committed(&self, step: &Step) {
        histogram!(monitoring::COMMIT_DURATION, "method" => step.method).record(step.answered.elapsed());
    }

    pub fn delivered(&self, step: &Step, duration: Duration) {
        histogram!(monitoring::DELIVERY_DURATION, "method" => step.method).record(duration);
    }

    pub fn shards_lost(&mut self) {
        for step in self.in_flight.drain(..).filter(|step| !step.chunks.is_empty()) {
            counter!(monitoring::STEP_FAILURES, "method" => step.method).increment(1);
        }
    }

    pub fn load(&self, load: Load) {
        gauge!(monitoring::QUEUE_SIZE).set(load.waiting as f64);
        gauge!(monitoring::BATCH_SIZE).set(load.running as f64);
        gauge!(monitoring::HELD_TOKENS).set((load.blocks.held * self.config.block_size) as f64);
        gauge!(monitoring::CACHE_BLOCKS, "state" => "held").set(load.blocks.held as f64);
        gauge!(monitoring::CACHE_BLOCKS, "state" => "cached").set(load.blocks.cached as f64);
        gauge!(monitoring::CACHE_BLOCKS, "state" => "free").set(load.blocks.free as f64);
        counter!(monitoring::PREEMPTIONS).absolute(load.preemptions);
    }
}

/// The shards' part in one generation's trace: a span for each run of prefill or decoding steps.
///
/// A span for each step would make thousands for a long answer.
pub struct ShardSpans {
    generation: Context,
    run: Option<Run>,
}

struct Run {
    method: &'static str,
    times: [Instant; 2],
    steps: i64,
    computing: Duration,
    largest_batch: usize,
}

impl ShardSpans {
    /// None if the generation is not traced.
    pub fn under(generation: &Context) -> Option<Self> {
        let span = generation.span();
        // Only its id is kept, so that the generation's span ends when the generation does.
        let parent = || Context::new().with_remote_span_context(span.span_context().clone());
        span.is_recording().then(|| Self { generation: parent(), run: None })
    }

    pub fn add(&mut self, method: &'static str, step: &Step) {
        if self.run.as_ref().is_some_and(|run| run.method != method) {
            self.end_run();
        }
        let began = step.answered.checked_sub(step.computing).unwrap_or(step.answered);
        let run = Run { method, times: [began; 2], steps: 0, computing: Duration::ZERO, largest_batch: 0 };
        let run = self.run.get_or_insert(run);
        run.times[1] = step.answered;
        run.steps += 1;
        run.computing += step.computing;
        run.largest_batch = run.largest_batch.max(step.chunks.len());
    }

    fn end_run(&mut self) {
        if let Some(run) = self.run.take() {
            let attributes = [
                KeyValue::new("benthic.steps", run.steps),
                KeyValue::new("benthic.compute_seconds", run.computing.as_secs_f64()),
                KeyValue::new("benthic.largest_batch", run.largest_batch as i64),
            ];
            traces::add(Service::Shard, &self.generation, run.method, run.times, attributes);
        }
    }
}

impl Drop for ShardSpans {
    fn drop(&mut self) {
        self.end_run();
    }
}
