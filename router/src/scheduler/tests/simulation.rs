//! The scheduler and the simulated shard, joined as the step loop joins the real ones.

use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;

use super::fake_shard::{FAULTY_SEED, Shard, solo};
use crate::protocol::{StepReply, Token};
use crate::scheduler::{Config, Event, Prompt, Request, Scheduler, SequenceId};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum State {
    Waiting,
    Started,
    Finished,
    Failed,
    Cancelled,
}

/// What a request's client has seen.
pub struct Client {
    request: Rc<Request>,
    prompt: Prompt,
    seed: u64,
    pub state: State,
    pub cached_tokens: usize,
    /// How many later arrivals started while it waited.
    pub overtaken: usize,
    scores: Vec<Token>,
    pub answer: Vec<Token>,
}

impl Client {
    fn is_live(&self) -> bool {
        matches!(self.state, State::Waiting | State::Started)
    }
}

pub struct Simulation {
    pub scheduler: Scheduler,
    pub shard: Shard,
    replies: VecDeque<StepReply>,
    pub clients: BTreeMap<SequenceId, Client>,
}

impl Simulation {
    pub fn new(config: Config) -> Self {
        let (scheduler, shard) = (Scheduler::new(config), Shard::new(config));
        Self { scheduler, shard, replies: VecDeque::new(), clients: BTreeMap::new() }
    }

    /// Returns the id of the first choice.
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
                overtaken: 0,
                scores: Vec::new(),
                answer: Vec::new(),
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

    /// Plans a step, if there is one. The shard runs it at once, but its reply waits for `commit`.
    pub fn plan(&mut self) -> bool {
        let step = self.scheduler.plan();
        for chunk in step.iter().flat_map(|step| &step.chunks) {
            let prompt = &self.clients[&chunk.sequence_id].prompt;
            let length = (chunk.start + chunk.length) as usize + chunk.most_sampled();
            assert!(length <= prompt.tokens.len() + prompt.max_new_tokens, "planned past the end");
        }
        let planned = step.is_some();
        self.replies.extend(step.map(|step| self.shard.step(step)));
        self.observe();
        planned
    }

    pub fn commit(&mut self) -> bool {
        let Some(reply) = self.replies.pop_front() else {
            return false;
        };
        self.scheduler.commit(reply).unwrap();
        self.observe();
        true
    }

    /// One turn of the step loop. False once there is nothing left to do.
    pub fn turn(&mut self) -> bool {
        while self.plan() {}
        self.commit()
    }

    /// Runs until idle, then checks that all clients got what they would alone, and nothing leaked.
    pub fn finish(&mut self) {
        assert!((0..100_000).any(|_| !self.turn()), "the scheduler makes no progress");
        assert!(self.shard.is_empty() && self.scheduler.groups.is_empty());
        let Scheduler { cache, config, .. } = &self.scheduler;
        assert_eq!(
            (cache.lasting.available(), cache.recent.available()),
            (config.num_blocks, config.num_sliding_window_blocks)
        );
        assert!(config.caches_prefixes || cache.lasting.usage().cached + cache.recent.usage().cached == 0);
        for (id, client) in &self.clients {
            let (scores, answer) = solo(&client.request, &client.prompt, client.seed);
            let is_faulty = client.seed == FAULTY_SEED && !answer.is_empty();
            assert!(scores.starts_with(&client.scores), "the scores of {id}");
            assert!(answer.starts_with(&client.answer), "the answer of {id}");
            match client.state {
                State::Finished => assert_eq!((&client.scores, &client.answer), (&scores, &answer)),
                State::Failed => assert!(is_faulty),
                State::Cancelled => {}
                State::Waiting | State::Started => panic!("{id} never ended"),
            }
        }
    }

    fn observe(&mut self) {
        let running = self.scheduler.running.iter();
        assert!(running.len() <= self.scheduler.config.max_running);
        self.scheduler.cache.audit(running.map(|running| &running.table));
        for (id, event) in self.scheduler.drain_events() {
            let client = self.clients.get_mut(&id).unwrap();
            match (client.state, event) {
                (State::Waiting, Event::Started { cached_tokens }) => {
                    (client.state, client.cached_tokens) = (State::Started, cached_tokens);
                    for (_, earlier) in self.clients.range_mut(..id) {
                        earlier.overtaken += usize::from(earlier.state == State::Waiting);
                    }
                }
                (State::Started, Event::Progress(progress)) => {
                    client.scores.extend(progress.scored);
                    client.answer.extend(progress.sampled);
                    if progress.end.is_some() {
                        client.state = State::Finished;
                    }
                }
                (State::Started, Event::Failed(_)) => client.state = State::Failed,
                (state, event) => panic!("{id} got {event:?} while {state:?}"),
            }
        }
    }
}
