//! The generator: the entry point through which the HTTP handlers start generations.

use std::iter;
use std::sync::Arc;
use std::time::Instant;

use opentelemetry::Context;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::error::Error;
use super::options::Options;
use super::plan::{Plan, Validator};
use super::slot::{RequestLabel, RequestSlot};
use super::stream::Generation;
use super::telemetry;
use crate::engine::RequestQueue;
use crate::grammar::Grammar;
use crate::limits::{RequestLimits, TokenLimits};
use crate::shards::{CompileResult, GrammarCompiler};
use crate::text::Tokenizer;
use crate::traces::{self, Service};

/// The front end of the engine. It limits concurrency, validates requests and queues them.
pub struct Generator {
    tokenizer: Tokenizer,
    token_limits: TokenLimits,
    request_limits: RequestLimits,
    /// The model's vocabulary size, which may differ from the tokenizer's.
    vocab_size: u32,
    slots: Arc<Semaphore>,
    num_slots: u32,
    queue: RequestQueue,
    grammar_compiler: GrammarCompiler,
}

impl Generator {
    pub fn new(
        tokenizer: Tokenizer,
        token_limits: TokenLimits,
        request_limits: RequestLimits,
        vocab_size: u32,
        max_concurrent_requests: usize,
        queue: RequestQueue,
        grammar_compiler: GrammarCompiler,
    ) -> Self {
        Self {
            tokenizer,
            token_limits,
            request_limits,
            vocab_size,
            slots: Arc::new(Semaphore::new(max_concurrent_requests)),
            num_slots: max_concurrent_requests as u32,
            queue,
            grammar_compiler,
        }
    }

    pub fn tokenizer(&self) -> &Tokenizer {
        &self.tokenizer
    }

    /// Returns a future for graceful shutdown. Once polled, it refuses new requests and waits for the running ones.
    pub fn drain(&self) -> impl Future<Output = ()> + use<> {
        let all_slots = self.slots.clone().acquire_many_owned(self.num_slots);
        async {
            if let Ok(permit) = all_slots.await {
                permit.forget();
            }
        }
    }

    /// Checks that `reserve` would succeed at this moment.
    pub fn check_capacity(&self) -> Result<(), Error> {
        self.acquire_slots(1).map(drop)
    }

    /// Takes a concurrency slot, or fails at once if the server is overloaded.
    pub fn reserve(&self, label: RequestLabel) -> Result<RequestSlot, Error> {
        Ok(RequestSlot { permit: self.acquire_slots(1)?, label, arrived: Instant::now(), trace: Context::current() })
    }

    fn acquire_slots(&self, count: u32) -> Result<OwnedSemaphorePermit, Error> {
        self.slots.clone().try_acquire_many_owned(count).map_err(|_| Error::Overloaded)
    }

    /// Validates a request, with every check that needs no shard.
    pub fn plan(&self, prompts: &[Vec<u32>], options: Options) -> Result<Plan, Error> {
        if let Some(Grammar { parameter, refusal: Some(reason), .. }) = &options.grammar {
            return Err(cannot_be_enforced(parameter, reason));
        }
        let validator = Validator {
            tokenizer: &self.tokenizer,
            token_limits: self.token_limits,
            request_limits: &self.request_limits,
            vocab_size: self.vocab_size,
        };
        validator.validate(prompts, options)
    }

    /// Queues all of a plan's generations, or none if the shards refuse its grammar.
    pub async fn start(&self, mut slot: RequestSlot, plan: Plan) -> Result<Vec<Generation>, Error> {
        let Plan { mut request, mut options } = plan;
        if options.slot_for_each_choice {
            slot.permit.merge(self.acquire_slots(options.choices as u32 - 1)?);
        }
        if let Some(grammar) = options.grammar.take() {
            request.grammar = Some(self.compile_grammar(grammar, &slot.label).await?);
        }
        traces::record_span(Service::Router, &slot.trace, "validation", slot.arrived..Instant::now(), []);
        Ok(Generation::start_all(&self.queue, &self.tokenizer, slot, request, &options))
    }

    /// Returns the first of a grammar's versions that the shards accept.
    async fn compile_grammar(&self, grammar: Grammar, label: &RequestLabel) -> Result<String, Error> {
        let mut last_reason = String::new();
        for lark in iter::once(grammar.lark).chain(grammar.fallbacks) {
            let verdict = tokio::select! {
                verdict = self.grammar_compiler.compile(&lark) => verdict,
                // A frozen shard would never answer, but the watchdog then ends the step loop.
                () = self.queue.closed() => return Err(Error::Interrupted),
            };
            match verdict {
                Ok(CompileResult::Accepted) => return Ok(lark),
                Ok(CompileResult::Refused(reason)) => last_reason = reason,
                Err(cause) => {
                    let error = Error::Failed(cause.to_string());
                    telemetry::log_error(&error, label);
                    return Err(error);
                }
            }
        }
        Err(cannot_be_enforced(grammar.parameter, &last_reason))
    }
}

fn cannot_be_enforced(parameter: &'static str, reason: &str) -> Error {
    Error::invalid(parameter, format!("cannot be enforced: {reason}"))
}
