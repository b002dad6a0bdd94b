//! Puts the parts together, and runs them until a signal comes or a shard is lost.

use std::io;
use std::net::SocketAddr;
use std::path::Path;
use std::pin::pin;
use std::time::Duration;

use anyhow::Result;
use futures_util::FutureExt;
use tokio::signal::unix::{SignalKind, signal};
use tokio::time;

use crate::api::{Access, Info, Server};
use crate::args::{Caps, ServeArgs};
use crate::chat::Chat;
use crate::generation::Generator;
use crate::http::Http;
use crate::limits::TokenLimits;
use crate::model_config::ModelConfig;
use crate::shards::{Shards, step_loop};
use crate::text::Tokenizer;
use crate::{monitoring, scheduler, traces};

/// The parts of a model that the router uses.
pub struct Model {
    tokenizer: Tokenizer,
    chat: Chat,
    max_length: Option<usize>,
}

impl Model {
    pub fn load(folder: &Path, tokenizer_config: Option<&Path>) -> Result<Self> {
        let config = ModelConfig::load(folder, tokenizer_config)?;
        let tokenizer = Tokenizer::load(folder, &config)?;
        Ok(Self { chat: Chat::load(&config, &tokenizer)?, tokenizer, max_length: config.model_max_length })
    }
}

pub async fn serve(model: Model, args: ServeArgs, caps: Caps) -> Result<()> {
    let mut stop_signal = pin!(stop_signal()?);
    let (shards, shard) = tokio::select! {
        connected = Shards::connect(&args.shard_address, args.step_timeout) => connected?,
        () = &mut stop_signal => return Ok(()),
    };
    let limits = TokenLimits::resolve(args.max_input_tokens, args.max_total_tokens, &shard, model.max_length)?;
    tracing::info!("Prompts may have {} tokens, and requests {} in all", limits.input, limits.total);
    if !model.chat.has_encoding() {
        tracing::warn!("The model has no chat template, so chat requests will be refused");
    }

    let config = scheduler::Config {
        block_size: shard.block_size as usize,
        num_blocks: shard.num_blocks as usize,
        recent_reach: shard.recent_reach as usize,
        num_recent_blocks: shard.num_recent_blocks as usize,
        step_budget: args.max_batch_prefill_tokens,
        steps_in_flight: if args.no_overlap { 1 } else { 2 },
        max_drafts: args.speculate,
        max_running: args.max_batch_size.unwrap_or(usize::MAX),
        caches_prefixes: !args.no_prefix_caching,
    };
    let metrics = monitoring::install(limits, &args.model_id, &shard.backend)?;
    if let Some(endpoint) = &args.otlp_endpoint {
        traces::install(endpoint, &args.otlp_service_name)?;
    }
    let (compiler, health) = (shards.compiler(), shards.health());
    let (queue, steps) = step_loop(config, shards);
    let slots = args.max_concurrent_requests;
    let generator = Generator::new(model.tokenizer, limits, caps, shard.vocab_size, slots, queue, compiler);
    let drained = generator.drain();
    let info = Info::new(&args, &caps, shard, limits);
    let access = Access::new(std::env::var_os("API_KEY"), &args.cors_allow_origin);
    let routes = Server::new(generator, model.chat, caps, info, metrics, health.clone()).into_routes(access);

    let http = Http::listen(SocketAddr::new(args.hostname, args.port), routes, health).await?;

    let stopped = async {
        stop_signal.await;
        tracing::info!("Stopping: running requests will finish");
        let deadline = Duration::from_secs(args.graceful_termination_timeout.into());
        if time::timeout(deadline, http.stop_accepting().then(|()| drained)).await.is_err() {
            tracing::warn!("The requests that are still running after {deadline:?} get an error");
        }
    };
    // Whichever ends, the other is dropped. Without the step loop, all waiting requests get errors.
    let outcome = tokio::select! {
        Err(lost) = steps => Err(lost),
        () = stopped => Ok(()),
    };
    http.close().await;
    outcome
}

fn stop_signal() -> io::Result<impl Future<Output = ()>> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}
