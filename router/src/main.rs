//! The router: HTTP in front, gRPC to the shards behind. The launcher starts it.
//!
//! A request passes through `api`, `chat`, `text`, `generation`, `scheduler` and `shards`.

mod api;
mod chat;
mod generation;
mod limits;
mod model_config;
mod protocol;
mod scheduler;
mod serve;
mod shards;
mod text;

use std::net::IpAddr;
use std::path::PathBuf;
use std::process::ExitCode;
use std::{env, thread};

use anyhow::{Context, Result};
use clap::Parser;
use clap::builder::RangedU64ValueParser;
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::prelude::*;

use crate::serve::Model;

/// Serves HTTP for shards that are already running. Use text-generation-launcher to start both.
#[derive(Parser)]
#[command(version)]
struct Args {
    /// The folder with the model's tokenizer and configuration files.
    #[arg(long)]
    model_path: PathBuf,
    /// Only check that the tokenizer, the configuration and the chat template load.
    #[arg(long, conflicts_with = "ServeArgs")]
    check: bool,
    #[command(flatten)]
    serve: Option<ServeArgs>,
}

#[derive(clap::Args)]
struct ServeArgs {
    /// The name that the API reports.
    #[arg(long)]
    model_id: String,
    /// The revision that the API reports.
    #[arg(long)]
    model_sha: Option<String>,
    /// A shard's socket, as unix:PATH. Give one for each rank, in order.
    #[arg(long, required = true)]
    shard_address: Vec<String>,
    /// The IP address to listen on.
    #[arg(long)]
    hostname: IpAddr,
    /// The port to listen on.
    #[arg(long)]
    port: u16,
    /// The longest prompt [default: one less than --max-total-tokens].
    #[arg(long)]
    max_input_tokens: Option<usize>,
    /// The longest prompt and answer together [default: the most that the model and cache allow].
    #[arg(long)]
    max_total_tokens: Option<usize>,
    /// The most tokens that one step computes.
    #[arg(long, value_parser = count())]
    max_batch_prefill_tokens: usize,
    /// How many requests may be queued or running.
    #[arg(long, value_parser = count())]
    max_concurrent_requests: usize,
    /// The most drafted tokens that a sequence verifies in one step.
    #[arg(long, default_value_t = 0)]
    speculate: usize,
    /// Send a step only once the last is answered: slower, and the oracle for overlapped steps.
    #[arg(long, hide = true)]
    no_overlap: bool,
}

fn count() -> RangedU64ValueParser<usize> {
    (1..=u64::from(u32::MAX)).into()
}

fn main() -> ExitCode {
    let args = Args::parse();
    start_logging();
    match run(args) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("{error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run(args: Args) -> Result<()> {
    let model = Model::load(&args.model_path)?;
    if args.check {
        return Ok(());
    }
    let args = args.serve.context("give --check, or the flags to serve with: see --help")?;
    // Few threads: each one that wakes for a token takes a core from the kernels.
    let cores = thread::available_parallelism().map_or(1, usize::from);
    let runtime =
        tokio::runtime::Builder::new_multi_thread().worker_threads((cores / 8).clamp(1, 4)).enable_all().build()?;
    // Spawned, so that connections and the step loop share a worker and wake no other thread.
    runtime.block_on(runtime.spawn(serve::serve(model, args)))?
}

/// `LOG_LEVEL` is a level, or a list such as `info,text_generation_router=debug`.
fn start_logging() {
    let mut filter: Targets = env::var("LOG_LEVEL").ok().and_then(|level| level.parse().ok()).unwrap_or_default();
    if filter.default_level().is_none() {
        filter = filter.with_default(LevelFilter::INFO);
    }
    let format = tracing_subscriber::fmt::layer().with_target(false);
    tracing_subscriber::registry().with(format).with(filter).init();
}

/// Settings for property tests that try the same cases on every run.
#[cfg(test)]
fn fixed_seed(cases: u32) -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(0);
    proptest::test_runner::Config { cases, rng_seed, failure_persistence: None, ..Default::default() }
}
