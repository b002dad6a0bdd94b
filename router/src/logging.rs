//! The log. A thread of its own writes it, so a reader that stalls costs lines and never a request.

use std::sync::mpsc;
use std::time::Duration;
use std::{env, io, panic, thread};

use metrics::counter;
use tracing_appender::non_blocking::{ErrorCounter, NonBlockingBuilder, WorkerGuard};
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::prelude::*;

use crate::monitoring;

const MAX_WAITING_LINES: usize = 10_000;
const REPORT_PERIOD: Duration = Duration::from_secs(1);
const FLUSH_TIME: Duration = Duration::from_secs(2);

pub struct Log {
    writer: WorkerGuard,
    dropped: ErrorCounter,
}

impl Log {
    /// `LOG_LEVEL` is a level, or a list such as `info,text_generation_router=debug`.
    pub fn start(as_json: bool) -> Self {
        let mut filter: Targets = env::var("LOG_LEVEL").ok().and_then(|level| level.parse().ok()).unwrap_or_default();
        if filter.default_level().is_none() {
            filter = filter.with_default(LevelFilter::INFO);
        }
        let (lines, writer) =
            NonBlockingBuilder::default().lossy(true).buffered_lines_limit(MAX_WAITING_LINES).finish(io::stdout());
        let dropped = lines.error_counter();
        let format = tracing_subscriber::fmt::layer().with_writer(lines).with_target(as_json);
        let format = if as_json { format.json().flatten_event(true).boxed() } else { format.boxed() };
        // Below this level, libraries log every frame, and the headers that hold keys.
        let libraries =
            Targets::new().with_default(LevelFilter::INFO).with_target(env!("CARGO_CRATE_NAME"), LevelFilter::TRACE);
        tracing_subscriber::registry().with(format).with(filter).with(libraries).init();
        // The default hook writes to stderr, which may be as full as stdout.
        panic::set_hook(Box::new(|panic| tracing::error!(panic = panic.to_string(), "Internal error")));
        Self { writer, dropped }
    }

    /// A future that never ends, and tells the metrics and the log of the lines that are dropped.
    pub fn report_drops(&self) -> impl Future<Output = ()> + use<> {
        let dropped = self.dropped.clone();
        async move {
            let mut reported = 0;
            loop {
                tokio::time::sleep(REPORT_PERIOD).await;
                let total = dropped.dropped_lines();
                if total > reported {
                    counter!(monitoring::DROPPED_LOG_LINES).absolute(total as u64);
                    // If this line is dropped too, the count rises and it is tried again.
                    tracing::warn!("{total} log lines have been dropped so far, because the log was not being read");
                    reported = total;
                }
            }
        }
    }

    /// Writes the lines that are waiting, unless nobody reads them.
    pub fn flush(self) {
        let (done, is_done) = mpsc::channel::<()>();
        // When the queue is full, the guard's drop prints to stdout, and blocks.
        thread::spawn(move || drop((self.writer, done)));
        let _ = is_done.recv_timeout(FLUSH_TIME);
    }
}
