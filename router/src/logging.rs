//! Logging. A background thread writes the log, so a stalled reader of stdout loses lines and never blocks a request.

use std::sync::mpsc;
use std::time::Duration;
use std::{env, io, panic, thread};

use metrics::counter;
use tracing_appender::non_blocking::{ErrorCounter, NonBlockingBuilder, WorkerGuard};
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::prelude::*;

use crate::monitoring;

const MAX_BUFFERED_LINES: usize = 10_000;
const REPORT_PERIOD: Duration = Duration::from_secs(1);
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);

/// The handle of the process-wide logger.
pub struct Log {
    writer_guard: WorkerGuard,
    dropped: ErrorCounter,
}

impl Log {
    /// Installs the logger. `LOG_LEVEL` is a level, or a list such as `info,text_generation_router=debug`.
    pub fn start(as_json: bool) -> Self {
        let mut filter: Targets = env::var("LOG_LEVEL").ok().and_then(|level| level.parse().ok()).unwrap_or_default();
        if filter.default_level().is_none() {
            filter = filter.with_default(LevelFilter::INFO);
        }
        let (writer, writer_guard) =
            NonBlockingBuilder::default().lossy(true).buffered_lines_limit(MAX_BUFFERED_LINES).finish(io::stdout());
        let dropped = writer.error_counter();
        let format = tracing_subscriber::fmt::layer().with_writer(writer).with_target(as_json);
        let format = if as_json { format.json().flatten_event(true).boxed() } else { format.boxed() };
        // Libraries are held to INFO. Below it they log every frame, and the headers that hold API keys.
        let library_filter =
            Targets::new().with_default(LevelFilter::INFO).with_target(env!("CARGO_CRATE_NAME"), LevelFilter::TRACE);
        tracing_subscriber::registry().with(format).with(filter).with(library_filter).init();
        // The default panic hook writes to stderr, which may be as blocked as stdout.
        panic::set_hook(Box::new(|panic| tracing::error!(panic = panic.to_string(), "Internal error")));
        Self { writer_guard, dropped }
    }

    /// Returns a future that runs for ever, and reports dropped lines in the metrics and in the log.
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

    /// Writes the buffered lines, and gives up after a timeout if nobody reads them.
    pub fn flush(self) {
        // When the buffer is full, the guard's drop prints to stdout and blocks, so it runs on another thread.
        let (done_sender, done_receiver) = mpsc::channel();
        thread::spawn(move || {
            drop(self.writer_guard);
            let _ = done_sender.send(());
        });
        let _ = done_receiver.recv_timeout(FLUSH_TIMEOUT);
    }
}
