//! The router: HTTP in front, gRPC to the shards behind. The launcher starts it.
//!
//! A request passes through `api`, `chat`, `text`, `generation`, `scheduler` and `shards`.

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
use crate::serve::Loaded;

fn main() -> ExitCode {
    let args = Args::parse();
    let (log, is_serving) = (Log::start(args.json_output), args.serve.is_some());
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
    let loaded = Loaded::from_files(&args)?;
    if args.check {
        return Ok(());
    }
    let caps = args.caps;
    let args = args.serve.context("give --check, or the flags to serve with: see --help")?;
    // Few threads: each one that wakes for a token takes a core from the kernels.
    let cores = thread::available_parallelism().map_or(1, usize::from);
    let runtime =
        tokio::runtime::Builder::new_multi_thread().worker_threads((cores / 8).clamp(1, 4)).enable_all().build()?;
    runtime.spawn(log.report_drops());
    // Spawned, so that connections and the step loop share a worker and wake no other thread.
    let outcome = runtime.block_on(runtime.spawn(serve::serve(loaded, args, caps)));
    traces::flush();
    // A template or a tokeniser may still be at work for a client that has gone.
    runtime.shutdown_background();
    outcome?
}

/// Settings for property tests that try the same cases on every run.
#[cfg(test)]
fn fixed_seed(cases: u32) -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(0);
    proptest::test_runner::Config { cases, rng_seed, failure_persistence: None, ..Default::default() }
}
