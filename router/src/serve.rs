//! Puts the parts together, and runs them until a signal comes or a shard is lost.

use std::net::SocketAddr;
use std::pin::pin;
use std::time::Duration;
use std::{env, io};

use anyhow::Result;
use futures_util::FutureExt;
use tokio::signal::unix::{SignalKind, signal};
use tokio::time;
use tokio_rustls::TlsAcceptor;

use crate::api::{Access, Info, Keys, Server, Workers};
use crate::args::{Args, ServeArgs};
use crate::chat::{Chat, SpelledTokens};
use crate::engine::step_loop;
use crate::generation::{Generator, SamplingDefaults};
use crate::http::{self, Http};
use crate::limits::RequestLimits;
use crate::limits::TokenLimits;
use crate::model_config::ModelConfig;
use crate::shards::Shards;
use crate::text::Tokenizer;
use crate::{monitoring, scheduler, traces};

/// All that the router reads from files. `--check` goes no further, so a fault here is found before any weight loads.
pub struct Loaded {
    tokenizer: Tokenizer,
    chat: Chat,
    max_length: Option<usize>,
    defaults: SamplingDefaults,
    keys: Keys,
    tls: Option<TlsAcceptor>,
}

impl Loaded {
    pub fn from_files(args: &Args) -> Result<Self> {
        let keys = Keys::load(env::var_os("API_KEY"), args.api_key_file.as_deref())?;
        let tls = args.tls_cert.as_ref().zip(args.tls_key.as_ref());
        let tls = tls.map(|(certificate, key)| http::tls::acceptor(certificate, key)).transpose()?;
        let config = ModelConfig::load(&args.model_path, args.tokenizer_config_path.as_deref())?;
        let defaults = SamplingDefaults::resolve(&config.generation, args.override_generation_config.as_deref())?;
        let tokenizer = Tokenizer::load(&args.model_path, &config)?;
        let spelled = if args.caps.allow_control_tokens { SpelledTokens::Control } else { SpelledTokens::Text };
        let chat = Chat::load(&config, &tokenizer, spelled)?;
        Ok(Self { tokenizer, chat, max_length: config.model_max_length, defaults, keys, tls })
    }
}

pub async fn serve(loaded: Loaded, args: ServeArgs, caps: RequestLimits) -> Result<()> {
    let Loaded { tokenizer, chat, max_length, defaults, keys, tls } = loaded;
    let mut stop_signal = pin!(stop_signal()?);
    let (shards, shard) = tokio::select! {
        connected = Shards::connect(&args.shard_address, args.step_timeout) => connected?,
        () = &mut stop_signal => return Ok(()),
    };
    let limits = TokenLimits::resolve(args.max_input_tokens, args.max_total_tokens, &shard, max_length)?;
    tracing::info!("Prompts may have {} tokens, and requests {} in all", limits.input, limits.total);
    tracing::info!("Sampling defaults on /v1: {defaults}");
    tracing::info!("{keys}");
    if !chat.has_encoding() {
        tracing::warn!("The model has no chat template, so chat requests will be refused");
    }

    let config = scheduler::Config {
        block_size: shard.block_size as usize,
        num_blocks: shard.num_blocks as usize,
        window_blocks: shard.window_blocks as usize,
        num_sliding_window_blocks: shard.num_sliding_window_blocks as usize,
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
    let generator = Generator::new(tokenizer, limits, caps, shard.vocab_size, slots, queue, compiler);
    let drained = generator.drain();
    let info = Info::new(&args, &caps, shard, limits);
    let access = Access::new(args.hostname, !keys.is_empty(), &args.allowed_host, &args.cors_allow_origin);
    let server = Server { generator, chat, defaults, keys, workers: Workers::new(&caps), caps, info, metrics, health };

    let settings = http::Settings {
        address: SocketAddr::new(args.hostname, args.port),
        tls,
        read_timeout: Duration::from_secs(args.read_timeout as u64),
        idle_timeout: Duration::from_secs(args.idle_timeout as u64),
        max_concurrent_requests: slots,
        payload_limit: caps.payload_limit,
    };
    let health = server.health.clone();
    let http = Http::listen(settings, server.into_routes(access), health).await?;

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
