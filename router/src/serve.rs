//! The server's life cycle: start-up, serving until a signal comes or a shard is lost, and graceful shutdown.

use std::net::SocketAddr;
use std::pin::pin;
use std::time::Duration;
use std::{env, io};

use anyhow::Result;
use futures_util::FutureExt;
use tokio::signal::unix::{SignalKind, signal};
use tokio::time;
use tokio_rustls::TlsAcceptor;

use crate::api::{ApiKeys, BrowserAccess, Info, Server, ValidationWorkers};
use crate::args::{Args, ServeArgs};
use crate::chat::{Chat, SpelledTokens};
use crate::engine::step_loop;
use crate::generation::{Generator, SamplingDefaults};
use crate::http::{self, Http};
use crate::limits::{RequestLimits, TokenLimits};
use crate::model_config::{ModelConfig, Replacements};
use crate::protocol::InfoReply;
use crate::scheduler::{DiskConnector, KvConnector};
use crate::shards::Shards;
use crate::text::Tokenizer;
use crate::{monitoring, scheduler, traces};

/// The wait for the step that carries the last requests' blocks to the KV connector. The launcher allows 3 s to exit.
const LAST_STEP_TIMEOUT: Duration = Duration::from_secs(2);

/// Everything that the router loads from files.
///
/// `--check` loads this and exits, so that the launcher finds a faulty file before it loads any weights.
pub struct LoadedFiles {
    tokenizer: Tokenizer,
    chat: Chat,
    defaults: SamplingDefaults,
    keys: ApiKeys,
    tls: Option<TlsAcceptor>,
}

impl LoadedFiles {
    pub fn load(args: &Args) -> Result<Self> {
        let keys = ApiKeys::load(env::var_os("API_KEY"), args.api_key_file.as_deref())?;
        let tls = match (&args.tls_cert, &args.tls_key) {
            (Some(certificate), Some(key)) => Some(http::tls::acceptor(certificate, key)?),
            _ => None,
        };
        let replacements = Replacements {
            tokenizer_config: args.tokenizer_config_path.as_deref(),
            chat_template: args.chat_template.as_deref(),
        };
        let config = ModelConfig::load(&args.model_path, replacements)?;
        let defaults =
            SamplingDefaults::resolve(&config.generation_config, args.override_generation_config.as_deref())?;
        let tokenizer = Tokenizer::load(&args.model_path, &config)?;
        let spelled =
            if args.request_limits.allow_control_tokens { SpelledTokens::Control } else { SpelledTokens::Text };
        let chat = Chat::load(&config, &tokenizer, spelled)?;
        if let Some(path) = &args.save_tokenizer {
            tokenizer.save(path)?;
        }
        Ok(Self { tokenizer, chat, defaults, keys, tls })
    }
}

/// Connects to the shards and serves HTTP. Returns after a graceful shutdown, or with an error if a shard is lost.
pub async fn serve(files: LoadedFiles, args: ServeArgs, request_limits: RequestLimits) -> Result<()> {
    let LoadedFiles { tokenizer, chat, defaults, keys, tls } = files;
    let mut stop_signal = pin!(stop_signal()?);
    let (mut shards, shard_info) = tokio::select! {
        connected = Shards::connect(&args.shard_address, args.step_timeout) => connected?,
        () = &mut stop_signal => return Ok(()),
    };
    let token_limits = TokenLimits::resolve(args.max_input_tokens, args.max_total_tokens, &shard_info)?;
    tracing::info!("Prompts may have {} tokens, and requests {} in all", token_limits.input, token_limits.total);
    tracing::info!("Sampling defaults on /v1: {defaults}");
    tracing::info!("{keys}");
    if !chat.has_renderer() {
        tracing::warn!("The model has no chat template, so chat requests will be refused");
    }

    let metrics = monitoring::install(token_limits, &args.model_id, &shard_info.backend)?;
    if let Some(endpoint) = &args.otlp_endpoint {
        traces::install(endpoint, &args.otlp_service_name)?;
    }
    let grammar_compiler = shards.grammar_compiler();
    let health = shards.health();
    let has_connector = shard_info.has_kv_connector;
    let connector: Option<Box<dyn KvConnector>> =
        if has_connector { Some(Box::new(DiskConnector::new(shards.watch_connectors().await?))) } else { None };
    let (queue, engine) = step_loop(scheduler_config(&args, &shard_info), connector, shards);
    let idle = queue.clone().idle();
    let generator = Generator::new(
        tokenizer,
        token_limits,
        request_limits,
        shard_info.vocab_size,
        args.max_concurrent_requests,
        queue,
        grammar_compiler,
    );
    let drained = generator.drain();
    let info = Info::new(&args, &request_limits, shard_info, token_limits);
    let access = BrowserAccess::new(args.hostname, !keys.is_empty(), &args.allowed_host, &args.cors_allow_origin);
    let server = Server {
        generator,
        chat,
        defaults,
        keys,
        workers: ValidationWorkers::new(&request_limits),
        request_limits,
        info,
        metrics,
        health,
    };

    let settings = http::Settings {
        address: SocketAddr::new(args.hostname, args.port),
        tls,
        read_timeout: Duration::from_secs(args.read_timeout as u64),
        idle_timeout: Duration::from_secs(args.idle_timeout as u64),
        max_concurrent_requests: args.max_concurrent_requests,
        payload_limit: request_limits.payload_limit,
    };
    let health = server.health.clone();
    let http = Http::listen(settings, server.into_routes(access), health).await?;

    let graceful_shutdown = async {
        stop_signal.await;
        tracing::info!("Stopping: running requests will finish");
        let timeout = Duration::from_secs(args.graceful_termination_timeout.into());
        if time::timeout(timeout, http.stop_accepting().then(|()| drained)).await.is_err() {
            tracing::warn!("The requests that are still running after {timeout:?} get an error");
        } else if has_connector {
            let _ = time::timeout(LAST_STEP_TIMEOUT, idle).await;
        }
    };
    // When one future ends, the other is dropped. Dropping the step loop fails every unfinished request.
    let outcome = tokio::select! {
        Err(error) = engine => Err(error),
        () = graceful_shutdown => Ok(()),
    };
    http.close().await;
    outcome
}

fn scheduler_config(args: &ServeArgs, shard_info: &InfoReply) -> scheduler::Config {
    scheduler::Config {
        block_size: shard_info.block_size as usize,
        num_blocks: shard_info.num_blocks as usize,
        window_blocks: shard_info.window_blocks as usize,
        num_sliding_window_blocks: shard_info.num_sliding_window_blocks as usize,
        token_budget: args.token_budget(shard_info),
        max_steps_in_flight: if args.no_overlap { 1 } else { 2 },
        max_drafts: args.speculate,
        max_running: args.max_batch_size.unwrap_or(usize::MAX),
        enable_prefix_caching: !args.no_prefix_caching,
    }
}

/// Installs the handlers of SIGTERM and SIGINT, and returns a future that ends at the first of either.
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
