//! The one path from a prompt to a stream of tokens and text, which every route shares.

mod defaults;
mod error;
mod options;
mod output;
mod plan;
mod stream;
mod telemetry;

use std::sync::Arc;
use std::time::Instant;

use opentelemetry::Context;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

pub use self::defaults::SamplingDefaults;
pub use self::error::Error;
pub use self::options::{Options, SamplingOptions};
pub use self::output::{FinishReason, GeneratedToken, Output, Summary, sort_likeliest_first};
pub use self::plan::Plan;
pub use self::stream::Generation;
use crate::engine::Queue;
use crate::limits::RequestLimits;
use crate::limits::TokenLimits;
use crate::shards::Compiler;
use crate::text::Tokenizer;
use crate::traces::{self, Service};

/// What the log calls a request.
#[derive(Clone)]
pub struct RequestLabel {
    pub id: Arc<str>,
    pub route: Arc<str>,
}

/// A request's place among the concurrent ones, held until its last generation ends.
pub struct Slot {
    permit: OwnedSemaphorePermit,
    pub label: RequestLabel,
    pub arrived: Instant,
    /// The request's span, which this keeps open.
    trace: Context,
}

pub struct Generator {
    tokenizer: Tokenizer,
    limits: TokenLimits,
    caps: RequestLimits,
    /// The model's, which may differ from the tokenizer's.
    vocab_size: u32,
    slots: Arc<Semaphore>,
    slot_count: u32,
    queue: Queue,
    compiler: Compiler,
}

impl Generator {
    pub fn new(
        tokenizer: Tokenizer,
        limits: TokenLimits,
        caps: RequestLimits,
        vocab_size: u32,
        max_concurrent_requests: usize,
        queue: Queue,
        compiler: Compiler,
    ) -> Self {
        let (slots, slot_count) = (Arc::new(Semaphore::new(max_concurrent_requests)), max_concurrent_requests as u32);
        Self { tokenizer, limits, caps, vocab_size, slots, slot_count, queue, compiler }
    }

    pub fn tokenizer(&self) -> &Tokenizer {
        &self.tokenizer
    }

    /// A future that, once polled, lets no more requests in and ends when those running have.
    pub fn drain(&self) -> impl Future<Output = ()> + use<> {
        let all = self.slots.clone().acquire_many_owned(self.slot_count);
        async {
            if let Ok(all) = all.await {
                all.forget();
            }
        }
    }

    /// Whether `reserve` would succeed now.
    pub fn check_room(&self) -> Result<(), Error> {
        self.take_slots(1).map(drop)
    }

    pub fn reserve(&self, label: RequestLabel) -> Result<Slot, Error> {
        Ok(Slot { permit: self.take_slots(1)?, label, arrived: Instant::now(), trace: Context::current() })
    }

    fn take_slots(&self, count: u32) -> Result<OwnedSemaphorePermit, Error> {
        self.slots.clone().try_acquire_many_owned(count).map_err(|_| Error::Overloaded)
    }

    /// Queues all of a plan's generations, or none if the shards refuse its grammar.
    pub async fn start(&self, mut slot: Slot, plan: Plan) -> Result<Vec<Generation>, Error> {
        let Plan { request, options } = plan;
        if options.slot_for_each_choice {
            slot.permit.merge(self.take_slots(options.choices as u32 - 1)?);
        }
        if let Some(grammar) = &options.grammar {
            let verdict = tokio::select! {
                verdict = self.compiler.compile(&grammar.lark) => verdict,
                // A frozen shard would never say.
                () = self.queue.no_longer_served() => return Err(Error::Interrupted),
            };
            let verdict = verdict.map_err(|error| Error::Failed(error.to_string()));
            if let Some(reason) = verdict.inspect_err(|error| telemetry::log_error(error, &slot.label))? {
                return Err(Error::invalid(grammar.parameter, format!("cannot be enforced: {reason}")));
            }
        }
        traces::add(Service::Router, &slot.trace, "validation", [slot.arrived, Instant::now()], []);
        Ok(Generation::start_all(self, slot, request, &options))
    }
}
