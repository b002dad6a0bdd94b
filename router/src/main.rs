//! The router: the HTTP server and the scheduler, in front of the shards. The launcher starts it.
//!
//! A request passes through these modules:
//! 1. `http` accepts the connection, and `api` parses the request.
//! 2. `chat` renders a conversation into a prompt, and `text` tokenises it.
//! 3. `generation` validates the request and queues it for the `engine`.
//! 4. The `engine` asks the `scheduler` for each step, and sends it to the `shards` over gRPC.
//! 5. `generation` detokenises the sampled tokens, and `api` writes the response.

mod api;
mod args;
mod chat;
mod engine;
mod files;
mod generation;
mod grammar;
mod health;
mod http;
mod limits;
mod logging;
mod model_config;
mod monitoring;
mod protocol;
mod scheduler;
mod serve;
mod shards;
mod text;
mod traces;

use std::process::ExitCode;
use std::thread;

use anyhow::{Context, Result};
use clap::Parser;

use crate::args::Args;
use crate::logging::Log;
use crate::serve::LoadedFiles;

fn main() -> ExitCode {
    let args = Args::parse();
    let log = Log::start(args.json_output);
    let is_serving = args.serve.is_some();
    let outcome = run(args, &log);
    match &outcome {
        Ok(()) => {}
        Err(error) if is_serving => tracing::error!("{error:#}"),
        Err(error) => eprintln!("{error:#}"),
    }
    log.flush();
    if outcome.is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

fn run(args: Args, log: &Log) -> Result<()> {
    let files = LoadedFiles::load(&args)?;
    if args.check {
        return Ok(());
    }
    let serve_args = args.serve.context("give --check, or the flags to serve with: see --help")?;
    // The router uses few threads, because each one that wakes for a token takes a core from the kernels.
    let num_cores = thread::available_parallelism().map_or(1, usize::from);
    let num_workers = (num_cores / 8).clamp(1, 4);
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(num_workers).enable_all().build()?;
    runtime.spawn(log.report_drops());
    // The server is spawned, so that connections and the step loop share a worker and wake no other thread.
    let outcome = runtime.block_on(runtime.spawn(serve::serve(files, serve_args, args.request_limits)));
    traces::flush();
    // Blocking tasks are not awaited: one may still be rendering or tokenising for a client that has gone.
    runtime.shutdown_background();
    outcome?
}

/// The configuration for a property test that tries the same cases on every run.
#[cfg(test)]
fn fixed_seed(cases: u32) -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(0);
    proptest::test_runner::Config { cases, rng_seed, failure_persistence: None, ..Default::default() }
}
