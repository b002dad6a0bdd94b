//! The step loop's telemetry: the metrics of each step, and the shards' spans in each generation's trace.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use metrics::{counter, gauge, histogram};
use opentelemetry::trace::TraceContextExt;
use opentelemetry::{Context, KeyValue};

use crate::monitoring;
use crate::protocol::{Chunk, StepReply, StepRequest};
use crate::scheduler::{Config, SchedulerStats};
use crate::traces::{self, Service};

/// The phase of a chunk or a step, as TGI's `method` label reports it. A step that mixes both counts as prefill.
#[derive(Clone, Copy, PartialEq)]
pub enum Phase {
    Prefill,
    Decode,
}

impl Phase {
    fn of_chunk(chunk: &Chunk, step: &StepRequest) -> Self {
        let is_admitted = || step.admitted.iter().any(|admission| admission.sequence_id == chunk.sequence_id);
        if chunk.length > 1 || !chunk.sample || is_admitted() { Self::Prefill } else { Self::Decode }
    }

    fn name(self) -> &'static str {
        match self {
            Self::Prefill => "prefill",
            Self::Decode => "decode",
        }
    }
}

struct SentStep {
    phase: Phase,
    chunk_phases: Vec<Phase>,
    sent_at: Instant,
}

/// The record of a step that the shards have answered.
pub struct AnsweredStep {
    phase: Phase,
    pub chunk_phases: Vec<Phase>,
    /// The time for which rank 0 worked on the step.
    compute_time: Duration,
    answered_at: Instant,
}

/// The recorder of the step and KV cache metrics. A step with no chunks, which only releases sequences, is not counted.
pub struct StepMetrics {
    block_size: usize,
    /// The unanswered steps, oldest first.
    in_flight: VecDeque<SentStep>,
    last_answered_at: Instant,
}

impl StepMetrics {
    pub fn new(config: Config) -> Self {
        gauge!(monitoring::CACHE_TOKENS).set((config.num_blocks * config.block_size) as f64);
        Self { block_size: config.block_size, in_flight: VecDeque::new(), last_answered_at: Instant::now() }
    }

    pub fn record_sent(&mut self, step: &StepRequest, planning_time: Duration, num_running: usize) {
        let chunk_phases: Vec<_> = step.chunks.iter().map(|chunk| Phase::of_chunk(chunk, step)).collect();
        let phase = if chunk_phases.contains(&Phase::Prefill) { Phase::Prefill } else { Phase::Decode };
        if !chunk_phases.is_empty() {
            counter!(monitoring::STEPS, "method" => phase.name()).increment(1);
        }
        if !step.admitted.is_empty() {
            histogram!(monitoring::ADMITTED).record(step.admitted.len() as f64);
            // Sequences that join running ones are the equivalent of TGI's concatenation of two batches.
            if num_running > step.admitted.len() {
                counter!(monitoring::BATCH_CONCATS, "reason" => "chunking").increment(1);
                histogram!(monitoring::BATCH_CONCAT_DURATION, "method" => "decode").record(planning_time);
            }
        }
        self.in_flight.push_back(SentStep { phase, chunk_phases, sent_at: Instant::now() });
    }

    /// Records the reply to the oldest step in flight. Returns `None` if that step had no chunks.
    pub fn record_answered(&mut self, reply: &StepReply) -> Option<AnsweredStep> {
        let SentStep { phase, chunk_phases, sent_at } = self.in_flight.pop_front()?;
        let answered_at = Instant::now();
        // A step that was sent early started when the one before it ended.
        let started_at = sent_at.max(self.last_answered_at);
        self.last_answered_at = answered_at;
        if chunk_phases.is_empty() {
            return None;
        }
        let compute_time = Duration::from_nanos(reply.compute_nanoseconds);
        counter!(monitoring::STEP_SUCCESSES, "method" => phase.name()).increment(1);
        histogram!(monitoring::STEP_DURATION, "method" => phase.name()).record(answered_at - started_at);
        histogram!(monitoring::FORWARD_DURATION, "method" => phase.name()).record(compute_time);
        let accepted_drafts = histogram!(monitoring::ACCEPTED_DRAFTS);
        for result in reply.results.iter().filter(|result| !result.sampled.is_empty()) {
            accepted_drafts.record((result.sampled.len() - 1) as f64);
        }
        Some(AnsweredStep { phase, chunk_phases, compute_time, answered_at })
    }

    pub fn record_committed(&self, step: &AnsweredStep) {
        histogram!(monitoring::COMMIT_DURATION, "method" => step.phase.name()).record(step.answered_at.elapsed());
    }

    pub fn record_delivered(&self, step: &AnsweredStep, delivery_time: Duration) {
        histogram!(monitoring::DELIVERY_DURATION, "method" => step.phase.name()).record(delivery_time);
    }

    /// Counts every step in flight as failed.
    pub fn record_shards_lost(&mut self) {
        for step in self.in_flight.drain(..).filter(|step| !step.chunk_phases.is_empty()) {
            counter!(monitoring::STEP_FAILURES, "method" => step.phase.name()).increment(1);
        }
    }

    pub fn record_stats(&self, stats: SchedulerStats) {
        gauge!(monitoring::QUEUE_SIZE).set(stats.num_waiting as f64);
        gauge!(monitoring::BATCH_SIZE).set(stats.num_running as f64);
        gauge!(monitoring::HELD_TOKENS).set((stats.blocks.held * self.block_size) as f64);
        gauge!(monitoring::CACHE_BLOCKS, "state" => "held").set(stats.blocks.held as f64);
        gauge!(monitoring::CACHE_BLOCKS, "state" => "cached").set(stats.blocks.cached as f64);
        gauge!(monitoring::CACHE_BLOCKS, "state" => "free").set(stats.blocks.free as f64);
        counter!(monitoring::PREEMPTIONS).absolute(stats.num_preemptions);
        counter!(monitoring::DISK_HIT_TOKENS).absolute(stats.num_loaded_tokens);
    }
}

/// The shards' spans in one generation's trace. Consecutive steps of the same phase share a span.
///
/// A span for each step would make thousands for a long output.
pub struct ShardSpans {
    parent: Context,
    open_span: Option<PhaseSpan>,
}

/// The totals of a span that is still gaining steps.
struct PhaseSpan {
    phase: Phase,
    start: Instant,
    end: Instant,
    num_steps: i64,
    compute_time: Duration,
    max_batch_size: usize,
}

impl ShardSpans {
    /// Returns `None` if the generation is not traced.
    pub fn child_of(generation: &Context) -> Option<Self> {
        let span = generation.span();
        if !span.is_recording() {
            return None;
        }
        // Only the span's id is kept, so that the span itself ends when the generation does.
        let parent = Context::new().with_remote_span_context(span.span_context().clone());
        Some(Self { parent, open_span: None })
    }

    /// Adds a step in which the generation had a chunk of this phase.
    pub fn add_step(&mut self, phase: Phase, step: &AnsweredStep) {
        if self.open_span.as_ref().is_some_and(|span| span.phase != phase) {
            self.close_span();
        }
        let span = self.open_span.get_or_insert_with(|| PhaseSpan {
            phase,
            start: step.answered_at.checked_sub(step.compute_time).unwrap_or(step.answered_at),
            end: step.answered_at,
            num_steps: 0,
            compute_time: Duration::ZERO,
            max_batch_size: 0,
        });
        span.end = step.answered_at;
        span.num_steps += 1;
        span.compute_time += step.compute_time;
        span.max_batch_size = span.max_batch_size.max(step.chunk_phases.len());
    }

    fn close_span(&mut self) {
        let Some(span) = self.open_span.take() else { return };
        let attributes = [
            KeyValue::new("benthic.steps", span.num_steps),
            KeyValue::new("benthic.compute_seconds", span.compute_time.as_secs_f64()),
            KeyValue::new("benthic.largest_batch", span.max_batch_size as i64),
        ];
        traces::record_span(Service::Shard, &self.parent, span.phase.name(), span.start..span.end, attributes);
    }
}

impl Drop for ShardSpans {
    fn drop(&mut self) {
        self.close_span();
    }
}
