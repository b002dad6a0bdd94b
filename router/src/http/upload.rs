//! `Upload`, which reads a request's body under deadlines.

use std::time::Duration;

use axum::body::{Bytes, HttpBody};
use axum::http::{HeaderMap, header};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use tokio::time::{self, Instant};

/// The lowest average speed of a body, once the read time-out has passed. Without it, a byte now and then would keep an
/// upload open for ever.
const MIN_BYTES_PER_SECOND: f64 = 4000.0;

/// How much of a refused body is read and thrown away to keep its connection usable.
const MAX_DISCARDED_BYTES: u64 = 64_000_000;

/// Why a request's body could not be read.
#[derive(Debug, thiserror::Error)]
pub enum UploadError {
    #[error("The request body is over {0} bytes")]
    TooLarge(usize),
    #[error("The request body paused for {0} s, or came at under {MIN_BYTES_PER_SECOND} bytes a second")]
    TooSlow(u64),
    #[error("Too many request bodies are arriving at once, and this one had taken the longest")]
    Evicted,
    #[error("The request body could not be read: {0}")]
    Broken(#[from] hyper::Error),
}

/// A request's body while it is being received.
pub struct Upload {
    body: Incoming,
    read_timeout: Duration,
    started: Instant,
    received: u64,
    state: State,
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    /// The client waits for `100 Continue`, which the first read sends.
    AwaitingContinue,
    Arriving,
    Ended,
    /// A read failed or was cancelled, so the connection cannot be reused.
    Abandoned,
}

impl Upload {
    pub fn new(headers: &HeaderMap, body: Incoming, read_timeout: Duration) -> Self {
        let state = if body.is_end_stream() {
            State::Ended
        } else if headers.contains_key(header::EXPECT) {
            State::AwaitingContinue
        } else {
            State::Arriving
        };
        Self { body, read_timeout, started: Instant::now(), received: 0, state }
    }

    /// The bytes still to come by `Content-Length`, or 0 for a chunked body.
    pub fn declared_length(&self) -> u64 {
        self.body.size_hint().lower()
    }

    /// Reads the next bytes of the body, or `None` at its end.
    pub async fn next_chunk(&mut self) -> Result<Option<Bytes>, UploadError> {
        // This state remains if the read fails or is cancelled.
        self.state = State::Abandoned;
        // deadline = min(now, start + bytes received / MIN_BYTES_PER_SECOND) + read_timeout
        let due_at_min_speed = self.started + Duration::from_secs_f64(self.received as f64 / MIN_BYTES_PER_SECOND);
        let deadline = due_at_min_speed.min(Instant::now()) + self.read_timeout;
        let frame = time::timeout_at(deadline, self.body.frame()).await;
        let frame = frame.map_err(|_| UploadError::TooSlow(self.read_timeout.as_secs()))?.transpose()?;
        let chunk = frame.map(|frame| frame.into_data().unwrap_or_default());
        self.received += chunk.as_ref().map_or(0, |chunk| chunk.len() as u64);
        self.state = if chunk.is_some() { State::Arriving } else { State::Ended };
        Ok(chunk)
    }

    /// Throws the rest away in the background, and returns whether the connection can then be reused.
    ///
    /// Closing a socket with unread bytes resets it. Most clients send a whole body before they read,
    /// and would see a broken pipe in place of the refusal.
    pub fn discard(mut self) -> bool {
        if self.state != State::Arriving {
            return self.state == State::Ended;
        }
        let is_reusable = self.declared_length() <= MAX_DISCARDED_BYTES;
        let max_received = self.received + MAX_DISCARDED_BYTES;
        tokio::spawn(async move {
            while self.received <= max_received {
                let Ok(Some(_)) = self.next_chunk().await else { break };
            }
        });
        is_reusable
    }
}
