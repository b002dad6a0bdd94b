//! Middleware that gives every request an id, and logs and counts the requests that are refused.

use std::collections::HashMap;
use std::mem;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use axum::extract::{MatchedPath, Request, State};
use axum::http::{HeaderName, HeaderValue};
use axum::middleware::Next;
use axum::response::Response;
use metrics::counter;

use super::common::error::Refusal;
use super::common::response::ids::unique_id;
use crate::generation::RequestLabel;
use crate::monitoring::{self, REFUSAL_STATUSES};

const REQUEST_ID: HeaderName = HeaderName::from_static("x-request-id");
const MAX_ID_BYTES: usize = 128;
/// The longest path or parameter name in a log line. The caller chooses both.
const MAX_LOGGED_CHARACTERS: usize = 100;

const MAX_LINES_PER_WINDOW: u32 = 20;
const WINDOW: Duration = Duration::from_secs(10);

/// The log of refused requests. Each status has its own rate limit, so that a flood of one kind hides no other.
#[derive(Default)]
pub struct RefusalLog(Mutex<HashMap<&'static str, Window>>);

/// The current window of one status's rate limit.
struct Window {
    started: Instant,
    num_lines: u32,
    /// The number of lines left out since the last one that was written.
    suppressed: u64,
}

impl RefusalLog {
    /// Counts a line against the rate limit. If it may be written, returns how many were left out before it.
    fn try_log(&self, status: &'static str, now: Instant) -> Option<u64> {
        let mut windows = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let window = windows.entry(status).or_insert(Window { started: now, num_lines: 0, suppressed: 0 });
        if now - window.started >= WINDOW {
            window.started = now;
            window.num_lines = 0;
        }
        if window.num_lines == MAX_LINES_PER_WINDOW {
            window.suppressed += 1;
            return None;
        }
        window.num_lines += 1;
        Some(mem::take(&mut window.suppressed))
    }

    /// Counts and logs a response if it is a refusal. The error's message is left out, since it may quote the request.
    fn record(&self, label: &RequestLabel, response: &Response) {
        let refusal = response.extensions().get::<Refusal>();
        let code = refusal.filter(|_| response.status().is_success()).map_or(response.status(), |sent| sent.status);
        let Some(status) = REFUSAL_STATUSES.into_iter().find(|&status| status == code.as_str()) else {
            return;
        };
        counter!(monitoring::REFUSALS, "status" => status).increment(1);
        let Some(suppressed) = self.try_log(status, Instant::now()) else { return };
        let parameter = refusal.and_then(|refusal| refusal.parameter.as_ref());
        tracing::warn!(
            request_id = &*label.id,
            route = &*label.route,
            status = code.as_u16(),
            error_type = refusal.map(|refusal| refusal.error_type),
            parameter = parameter.map(|name| format!("{name:.MAX_LOGGED_CHARACTERS$}")),
            suppressed = (suppressed > 0).then_some(suppressed),
            "Refused"
        );
    }
}

/// Middleware that adds a `RequestLabel` to the request, and its id to the response.
pub async fn label_request(State(log): State<Arc<RefusalLog>>, mut request: Request, next: Next) -> Response {
    let given = request.headers().get(REQUEST_ID).and_then(|id| id.to_str().ok());
    let id = match given {
        Some(id) if (1..=MAX_ID_BYTES).contains(&id.len()) => id.to_owned(),
        _ => unique_id("req_"),
    };
    let route = request.extensions().get::<MatchedPath>().map_or(request.uri().path(), MatchedPath::as_str);
    let label = RequestLabel { id: id.into(), route: format!("{route:.MAX_LOGGED_CHARACTERS$}").into() };
    request.extensions_mut().insert(label.clone());

    let mut response = next.run(request).await;
    log.record(&label, &response);
    let id = HeaderValue::from_str(&label.id).expect("it is hexadecimal, or came from a header");
    response.headers_mut().insert(REQUEST_ID, id);
    response
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_is_cut_off_and_then_counted_and_hides_no_other_status() {
        let log = RefusalLog::default();
        let start = Instant::now();
        let written = (0..100).filter_map(|_| log.try_log("401", start)).count();
        assert_eq!(written, MAX_LINES_PER_WINDOW as usize);
        assert_eq!(log.try_log("429", start), Some(0));
        assert_eq!(log.try_log("401", start + WINDOW), Some(80));
        assert_eq!(log.try_log("401", start + WINDOW), Some(0));
    }
}
