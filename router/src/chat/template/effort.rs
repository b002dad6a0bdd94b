//! Maps a level of effort that a template refuses to the nearest that it takes.
//!
//! Agents send a level by themselves, and some templates raise an error on all but two or three.

use serde_json::{Map, Value, json};

const VARIABLE: &str = "reasoning_effort";
const NONE: &str = "none";
/// The levels of the APIs, from the lowest.
const LEVELS: [&str; 7] = [NONE, "minimal", "low", "medium", "high", "xhigh", "max"];

/// What a template does with `reasoning_effort`.
pub struct EffortLevels {
    /// The indices of the `LEVELS` that it takes.
    accepted: Vec<usize>,
    /// True if the template reads the level `none`. Mistral's have that in place of a switch for reasoning.
    pub reads_none: bool,
}

impl EffortLevels {
    /// `render` takes the template's variables, and returns `None` if the template fails.
    pub fn probe(render: impl Fn(Map<String, Value>) -> Option<String>) -> Self {
        let render = |level: &str| render(Map::from_iter([(VARIABLE.into(), json!(level))]));
        let accepted = (0..LEVELS.len()).filter(|&index| render(LEVELS[index]).is_some()).collect();
        let without_reasoning = render(NONE);
        Self { accepted, reads_none: without_reasoning.is_some() && without_reasoning != render("high") }
    }

    /// Replaces the level in `variables` with the nearest accepted one, or the higher of two. Reasoning that was asked
    /// for is never turned off.
    pub fn adapt(&self, variables: &mut Map<String, Value>) {
        let Some(level) = variables.get_mut(VARIABLE) else { return };
        let Some(wanted) = LEVELS.iter().position(|name| level == name) else { return };
        let candidates = self.accepted.iter().rev().filter(|&&index| index == wanted || LEVELS[index] != NONE);
        if let Some(&nearest) = candidates.min_by_key(|index| index.abs_diff(wanted)) {
            *level = json!(LEVELS[nearest]);
        }
    }
}
