//! The scheduler's output: the events of each sequence.

use crate::protocol::Token;

/// An event in a sequence's life. `Started` comes first, and a stop reason or `Failed` comes last.
#[derive(Debug)]
pub enum Event {
    /// The sequence was admitted for the first time, and any load of its prefix has ended. A readmission
    /// after preemption is not reported.
    Started { cached_tokens: usize },
    /// The shards computed more of the sequence.
    Progress(Progress),
    /// The shards reported this error for the sequence.
    Failed(String),
}

impl Event {
    pub fn is_last(&self) -> bool {
        matches!(self, Self::Failed(_) | Self::Progress(Progress { stop_reason: Some(_), .. }))
    }
}

/// The output of one chunk, which may be empty. A chunk yields one more of these for each accepted draft token.
#[derive(Debug)]
pub struct Progress {
    /// The next prompt tokens with their log-probabilities, if the request asked for those.
    pub prompt_logprobs: Vec<Token>,
    pub sampled: Option<Token>,
    /// True if `sampled` is an accepted draft token.
    pub was_drafted: bool,
    /// The reason why the sequence ends here, if it does.
    pub stop_reason: Option<StopReason>,
}

impl Progress {
    /// Makes a report of prompt log-probabilities alone, or returns `None` if there are none.
    pub(super) fn from_prompt_logprobs(prompt_logprobs: Vec<Token>) -> Option<Self> {
        if prompt_logprobs.is_empty() {
            return None;
        }
        Some(Self { prompt_logprobs, sampled: None, was_drafted: false, stop_reason: None })
    }
}

/// The reason why the scheduler stops a sequence. Stop strings are matched later, in `generation`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum StopReason {
    Length,
    StopToken,
}
