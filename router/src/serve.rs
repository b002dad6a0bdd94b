//! Puts the parts together, and runs them until a signal comes or a shard is lost.

use std::convert::Infallible;
use std::io;
use std::net::SocketAddr;
use std::path::Path;
use std::pin::pin;
use std::time::Duration;

use anyhow::{Context, Result};
use axum::Router;
use axum::serve::ListenerExt;
use futures_util::FutureExt;
use tokio::net::{TcpListener, TcpStream};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::oneshot;

use crate::api::{Access, Info, Server};
use crate::args::{Caps, ServeArgs};
use crate::chat::Chat;
use crate::generation::Generator;
use crate::limits::TokenLimits;
use crate::model_config::ModelConfig;
use crate::shards::{Shards, step_loop};
use crate::text::Tokenizer;
use crate::{monitoring, scheduler};

/// How long connections get to close once no request is running. Without a limit, a client that
/// never finished sending one would keep the process alive.
const GRACE: Duration = Duration::from_secs(5);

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
        connected = Shards::connect(&args.shard_address) => connected?,
        () = &mut stop_signal => return Ok(()),
    };
    let limits = TokenLimits::resolve(args.max_input_tokens, args.max_total_tokens, &shard, model.max_length)?;
    tracing::info!("Prompts may have {} tokens, and requests {} in all", limits.input, limits.total);
    if !model.chat.has_template() {
        tracing::warn!("The model has no chat template, so chat requests will be refused");
    }

    let config = scheduler::Config {
        block_size: shard.block_size as usize,
        num_blocks: shard.num_blocks as usize,
        step_budget: args.max_batch_prefill_tokens,
        steps_in_flight: if args.no_overlap { 1 } else { 2 },
        max_drafts: args.speculate,
        max_running: args.max_batch_size.unwrap_or(usize::MAX),
        caches_prefixes: !args.no_prefix_caching,
    };
    let metrics = monitoring::install(limits)?;
    let compiler = shards.compiler();
    let (queue, steps) = step_loop(config, shards);
    let slots = args.max_concurrent_requests;
    let generator = Generator::new(model.tokenizer, limits, caps, shard.vocab_size, slots, queue, compiler);
    let drained = generator.drain();
    let info = Info::new(&args, &caps, shard, limits);
    let access = Access::new(std::env::var_os("API_KEY"), &args.cors_allow_origin);
    let routes = Server::new(generator, model.chat, caps, info, metrics).into_routes(access);

    let address = SocketAddr::new(args.hostname, args.port);
    let listener = TcpListener::bind(address).await.with_context(|| format!("cannot listen on {address}"))?;
    tracing::info!("Connected: listening on http://{}", listener.local_addr()?);
    run(listener, routes, steps, stop_signal, drained).await
}

async fn run(
    listener: TcpListener,
    routes: Router,
    steps: impl Future<Output = Result<Infallible>>,
    stop_signal: impl Future<Output = ()>,
    drained: impl Future<Output = ()>,
) -> Result<()> {
    let listener = listener.tap_io(tune);
    let (accepting, closed) = oneshot::channel::<()>();
    let http = axum::serve(listener, routes).with_graceful_shutdown(closed.map(drop));
    let http = tokio::spawn(http.into_future());

    let stopped = async move {
        stop_signal.await;
        tracing::info!("Stopping: running requests will finish");
        drop(accepting);
        drained.await;
    };
    // Whichever ends, the other is dropped. So the port closes, and waiting requests get errors.
    let outcome = tokio::select! {
        Err(lost) = steps => Err(lost),
        () = stopped => Ok(()),
    };
    let _ = tokio::time::timeout(GRACE, http).await;
    outcome
}

fn tune(connection: &mut TcpStream) {
    // Without this, Nagle's algorithm would bunch up the tokens of a stream.
    let _ = connection.set_nodelay(true);
    // Without this, a client that stopped reading would keep its request's slot for ever.
    #[cfg(target_os = "linux")]
    let _ = socket2::SockRef::from(&*connection).set_tcp_user_timeout(Some(Duration::from_secs(300)));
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
