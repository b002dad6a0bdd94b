//! The `x-` headers in which TGI reports a request's size and timings.

use std::time::Duration;

use axum::http::{HeaderMap, HeaderName, HeaderValue};

use crate::api::status::Info;
use crate::generation::Summary;

pub struct StatsHeaders(HeaderMap);

impl StatsHeaders {
    pub fn new(info: &Info, prompt_characters: usize) -> Self {
        let mut headers = Self(HeaderMap::new());
        headers.set("x-compute-type", &info.compute_type);
        headers.set("x-compute-characters", prompt_characters);
        headers
    }

    pub fn for_stream(mut self) -> HeaderMap {
        // Or nginx would hold the events back.
        self.set("x-accel-buffering", "no");
        self.0
    }

    /// Sums over a request's generations.
    pub fn for_full_response(mut self, prompt_tokens: usize, summaries: &[Summary]) -> HeaderMap {
        let sum = |span: fn(&Summary) -> Duration| -> Duration { summaries.iter().map(span).sum() };
        let generated: usize = summaries.iter().map(|summary| summary.generated_tokens).sum();
        let total = sum(|summary| summary.finished - summary.arrived);
        let inference = sum(|summary| summary.finished - summary.started).as_millis();
        self.set("x-prompt-tokens", prompt_tokens);
        self.set("x-generated-tokens", generated);
        self.set("x-compute-time", total.as_secs_f64());
        self.set("x-total-time", total.as_millis());
        self.set("x-validation-time", sum(|summary| summary.queued - summary.arrived).as_millis());
        self.set("x-queue-time", sum(|summary| summary.started - summary.queued).as_millis());
        self.set("x-inference-time", inference);
        self.set("x-time-per-token", inference / generated.max(1) as u128);
        self.0
    }

    fn set(&mut self, name: &'static str, value: impl ToString) {
        if let Ok(value) = HeaderValue::try_from(value.to_string()) {
            self.0.insert(HeaderName::from_static(name), value);
        }
    }
}
