//! The `x-` headers in which TGI reports a request's size and timings.

use std::time::Duration;

use axum::http::{HeaderMap, HeaderName, HeaderValue};

use crate::api::common::info::Info;
use crate::generation::Summary;

/// The `x-` headers of one response. Those that are known before generation are set at once.
pub struct StatsHeaders(HeaderMap);

impl StatsHeaders {
    pub fn new(info: &Info, prompt_characters: usize) -> Self {
        let mut headers = Self(HeaderMap::new());
        headers.set("x-compute-type", &info.compute_type);
        headers.set("x-compute-characters", prompt_characters);
        headers
    }

    /// The headers of a streamed response, which are sent before any timing is known.
    pub fn for_stream(mut self) -> HeaderMap {
        // Without this, nginx would buffer the events.
        self.set("x-accel-buffering", "no");
        self.0
    }

    /// The headers of a response that is not streamed. Counts and times are summed over the request's generations.
    pub fn for_full_response(mut self, prompt_tokens: usize, summaries: &[Summary]) -> HeaderMap {
        let sum = |duration_of: fn(&Summary) -> Duration| -> Duration { summaries.iter().map(duration_of).sum() };
        let generated_tokens: usize = summaries.iter().map(|summary| summary.generated_tokens).sum();
        let total = sum(|summary| summary.finished - summary.arrived);
        let inference_millis = sum(|summary| summary.finished - summary.started).as_millis();
        self.set("x-prompt-tokens", prompt_tokens);
        self.set("x-generated-tokens", generated_tokens);
        self.set("x-compute-time", total.as_secs_f64());
        self.set("x-total-time", total.as_millis());
        self.set("x-validation-time", sum(|summary| summary.queued - summary.arrived).as_millis());
        self.set("x-queue-time", sum(|summary| summary.started - summary.queued).as_millis());
        self.set("x-inference-time", inference_millis);
        self.set("x-time-per-token", inference_millis / generated_tokens.max(1) as u128);
        self.0
    }

    fn set(&mut self, name: &'static str, value: impl ToString) {
        if let Ok(value) = HeaderValue::try_from(value.to_string()) {
            self.0.insert(HeaderName::from_static(name), value);
        }
    }
}
