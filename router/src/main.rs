//! The router: HTTP in front, gRPC to the shards behind. The launcher starts it.
//!
//! A request passes through `api`, `chat`, `text`, `generation`, `scheduler` and `shards`.

mod api;
mod args;
mod chat;
mod generation;
mod grammar;
mod health;
mod http;
mod limits;
mod model_config;
mod monitoring;
mod protocol;
mod scheduler;
mod serve;
mod shards;
mod text;
mod traces;

use std::process::ExitCode;
use std::{env, thread};

use anyhow::{Context, Result};
use clap::Parser;
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::prelude::*;

use crate::args::Args;
use crate::serve::Model;

fn main() -> ExitCode {
    let args = Args::parse();
    start_logging(args.json_output);
    let is_serving = args.serve.is_some();
    match run(args) {
        Ok(()) => return ExitCode::SUCCESS,
        Err(error) if is_serving => tracing::error!("{error:#}"),
        Err(error) => eprintln!("{error:#}"),
    }
    ExitCode::FAILURE
}

fn run(args: Args) -> Result<()> {
    let model = Model::load(&args.model_path, args.tokenizer_config_path.as_deref())?;
    if args.check {
        return Ok(());
    }
    let caps = args.caps;
    let args = args.serve.context("give --check, or the flags to serve with: see --help")?;
    // Few threads: each one that wakes for a token takes a core from the kernels.
    let cores = thread::available_parallelism().map_or(1, usize::from);
    let runtime =
        tokio::runtime::Builder::new_multi_thread().worker_threads((cores / 8).clamp(1, 4)).enable_all().build()?;
    // Spawned, so that connections and the step loop share a worker and wake no other thread.
    let outcome = runtime.block_on(runtime.spawn(serve::serve(model, args, caps)));
    traces::flush();
    // A template or a tokeniser may still be at work for a client that has gone.
    runtime.shutdown_background();
    outcome?
}

/// `LOG_LEVEL` is a level, or a list such as `info,text_generation_router=debug`.
fn start_logging(as_json: bool) {
    let mut filter: Targets = env::var("LOG_LEVEL").ok().and_then(|level| level.parse().ok()).unwrap_or_default();
    if filter.default_level().is_none() {
        filter = filter.with_default(LevelFilter::INFO);
    }
    let format = tracing_subscriber::fmt::layer().with_target(as_json);
    let format = if as_json { format.json().flatten_event(true).boxed() } else { format.boxed() };
    // Below this level, libraries log every frame, and the headers that hold keys.
    let libraries =
        Targets::new().with_default(LevelFilter::INFO).with_target(env!("CARGO_CRATE_NAME"), LevelFilter::TRACE);
    tracing_subscriber::registry().with(format).with(filter).with(libraries).init();
}

/// Settings for property tests that try the same cases on every run.
#[cfg(test)]
fn fixed_seed(cases: u32) -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(0);
    proptest::test_runner::Config { cases, rng_seed, failure_persistence: None, ..Default::default() }
}
