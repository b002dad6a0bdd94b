//! The test harness: the real scheduler and the fake shard, driven as the step loop drives them.

use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;

use super::fake_disk::FakeDisk;
use super::fake_shard::{FAILING_SEED, FakeShard, generate_alone};
use crate::protocol::{StepReply, Token};
use crate::scheduler::{Config, DiskConnector, Event, KvConnector, Prompt, Request, Scheduler, SequenceId};

/// The state of a sequence, as its client sees it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum State {
    Waiting,
    Started,
    Finished,
    Failed,
    Cancelled,
}

/// The client of one sequence, with all that it has received.
pub struct Client {
    request: Rc<Request>,
    prompt: Prompt,
    seed: u64,
    pub state: State,
    pub cached_tokens: usize,
    /// The number of later sequences that started while this one waited.
    pub num_overtakes: usize,
    prompt_logprobs: Vec<Token>,
    pub output: Vec<Token>,
}

impl Client {
    fn is_live(&self) -> bool {
        matches!(self.state, State::Waiting | State::Started)
    }
}

/// A simulated server. It audits the block pools after every plan and every commit.
pub struct Simulation {
    pub scheduler: Scheduler,
    pub shard: FakeShard,
    /// The connector of each rank. There are none if the scheduler has no connector.
    pub disks: Vec<FakeDisk>,
    replies: VecDeque<StepReply>,
    pub clients: BTreeMap<SequenceId, Client>,
}

impl Simulation {
    pub fn new(config: Config) -> Self {
        Self::with_disks(config, Vec::new())
    }

    pub fn with_disks(config: Config, mut disks: Vec<FakeDisk>) -> Self {
        let connector: Box<dyn KvConnector> =
            Box::new(DiskConnector::new(disks.iter_mut().map(FakeDisk::restart).collect()));
        Self {
            scheduler: Scheduler::new(config, (!disks.is_empty()).then_some(connector)),
            shard: FakeShard::new(config),
            disks,
            replies: VecDeque::new(),
            clients: BTreeMap::new(),
        }
    }

    /// Finishes, and starts again with an empty KV cache and the same files.
    pub fn restart(&mut self) {
        self.finish();
        *self = Self::with_disks(self.scheduler.config, std::mem::take(&mut self.disks));
    }

    /// Submits a request, and returns the id of its first sequence.
    pub fn submit(&mut self, request: Request) -> SequenceId {
        let ids = self.scheduler.submit(request.clone());
        let request = Rc::new(request);
        for (id, (prompt, seed)) in ids.clone().zip(request.choices()) {
            let client = Client {
                request: request.clone(),
                prompt: prompt.clone(),
                seed,
                state: State::Waiting,
                cached_tokens: 0,
                num_overtakes: 0,
                prompt_logprobs: Vec::new(),
                output: Vec::new(),
            };
            self.clients.insert(id, client);
        }
        ids.start
    }

    pub fn cancel(&mut self, id: SequenceId) {
        self.scheduler.cancel(id);
        if let Some(client) = self.clients.get_mut(&id).filter(|client| client.is_live()) {
            client.state = State::Cancelled;
        }
    }

    /// Plans a step, or returns false if there is none. The shard runs it at once, but its reply waits for `commit`.
    pub fn plan(&mut self) -> bool {
        let step = self.scheduler.plan();
        for chunk in step.iter().flat_map(|step| &step.chunks) {
            let prompt = &self.clients[&chunk.sequence_id].prompt;
            let length = (chunk.start + chunk.length) as usize + chunk.max_sampled_tokens();
            assert!(length <= prompt.tokens.len() + prompt.max_new_tokens, "planned past the end");
        }
        let has_step = step.is_some();
        if let Some(step) = step {
            for disk in &mut self.disks {
                disk.start_step(&step, &self.shard.cache);
            }
            self.replies.push_back(self.shard.step(step));
        }
        self.observe();
        has_step
    }

    /// Commits the oldest step in flight, or returns false if there is none.
    pub fn commit(&mut self) -> bool {
        let Some(reply) = self.replies.pop_front() else {
            return false;
        };
        self.scheduler.commit(reply).unwrap();
        self.observe();
        true
    }

    /// Delivers a rank's oldest report, or returns false if there is none.
    pub fn report(&mut self, rank: usize) -> bool {
        let Some(report) = self.disks[rank].reports.pop_front() else {
            return false;
        };
        self.scheduler.update_connector(report);
        self.observe();
        true
    }

    /// Plans as far ahead as is allowed, lets the disks work, and commits one step. Returns false once all are idle.
    pub fn step(&mut self) -> bool {
        while self.plan() {}
        let mut has_reported = false;
        for rank in 0..self.disks.len() {
            self.disks[rank].write(&self.shard.cache);
            self.disks[rank].load(&mut self.shard.cache);
            while self.report(rank) {
                has_reported = true;
            }
        }
        self.commit() || has_reported
    }

    pub fn run_steps(&mut self, num_steps: usize) {
        for _ in 0..num_steps {
            self.step();
        }
    }

    /// Runs until a sequence has finished or the scheduler is idle, and returns the number of steps.
    pub fn steps_to_finish(&mut self, id: SequenceId) -> usize {
        for num_steps in 1..10_000 {
            if !self.step() || self.clients[&id].state == State::Finished {
                return num_steps;
            }
        }
        panic!("{id} never finished");
    }

    /// Runs until idle, then checks that each client got what it would get alone, and that no block leaked.
    pub fn finish(&mut self) {
        assert!((0..100_000).any(|_| !self.step()), "the scheduler makes no progress");
        assert!(self.shard.is_empty() && self.scheduler.is_idle());
        let Scheduler { kv_cache, config, .. } = &self.scheduler;
        assert_eq!(kv_cache.full.num_available(), config.num_blocks);
        assert_eq!(kv_cache.sliding_window.num_available(), config.num_sliding_window_blocks);
        if !config.enable_prefix_caching {
            assert_eq!(kv_cache.full.usage().cached + kv_cache.sliding_window.usage().cached, 0);
        }
        for (id, client) in &self.clients {
            let (prompt_logprobs, output) = generate_alone(&client.request, &client.prompt, client.seed);
            let should_fail = client.seed == FAILING_SEED && !output.is_empty();
            assert!(prompt_logprobs.starts_with(&client.prompt_logprobs), "the prompt log-probabilities of {id}");
            assert!(output.starts_with(&client.output), "the output of {id}");
            match client.state {
                State::Finished => assert_eq!((&client.prompt_logprobs, &client.output), (&prompt_logprobs, &output)),
                State::Failed => assert!(should_fail),
                State::Cancelled => {}
                State::Waiting | State::Started => panic!("{id} never ended"),
            }
        }
    }

    /// Audits the scheduler, and delivers its events to the clients.
    fn observe(&mut self) {
        let running = self.scheduler.running.iter();
        assert!(running.len() <= self.scheduler.config.max_running);
        self.scheduler.kv_cache.audit(running.map(|running| &running.block_table));
        for (id, event) in self.scheduler.drain_events() {
            let client = self.clients.get_mut(&id).unwrap();
            match (client.state, event) {
                (State::Waiting, Event::Started { cached_tokens }) => {
                    client.state = State::Started;
                    client.cached_tokens = cached_tokens;
                    for (_, earlier) in self.clients.range_mut(..id) {
                        if earlier.state == State::Waiting {
                            earlier.num_overtakes += 1;
                        }
                    }
                }
                (State::Started, Event::Progress(progress)) => {
                    client.prompt_logprobs.extend(progress.prompt_logprobs);
                    client.output.extend(progress.sampled);
                    if progress.stop_reason.is_some() {
                        client.state = State::Finished;
                    }
                }
                (State::Started, Event::Failed(_)) => client.state = State::Failed,
                (state, event) => panic!("{id} got {event:?} while {state:?}"),
            }
        }
    }
}
