//! The HTTP server: it accepts connections, and shuts down without losing a request that a proxy has already sent.

mod connection;
mod inline_media;
mod settings;
mod slow_clients;
pub mod tls;
mod upload;

use std::io::ErrorKind;

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use axum::Router;
use socket2::SockRef;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::{task, time};

pub use self::connection::Client;
use self::connection::{Connections, Phase};
pub use self::settings::Settings;
pub use self::upload::UploadError;
use crate::health::Health;

/// How long open connections are still served after the port closes. A proxy tries another replica
/// when its connection is refused, but not when a POST that it has sent goes unanswered.
const LINGER: Duration = Duration::from_millis(250);
/// How long connections get to close once no request is running. Without a limit, a client that
/// never finished sending one would keep the process alive.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(5);
/// The wait before accepting again, when no file descriptor is left and none can be freed.
const ACCEPT_RETRY: Duration = Duration::from_millis(50);

/// A running HTTP server, and the handle that shuts it down.
pub struct Http {
    /// The accept loop and each open connection hold a receiver, so the channel closes when they have all ended.
    phase: watch::Sender<Phase>,
    health: Arc<Health>,
}

impl Http {
    /// Binds the port, and serves `routes` in the background.
    pub async fn listen(settings: Settings, routes: Router, health: Arc<Health>) -> Result<Self> {
        // The usual soft limit of 1,024 files is only there for programs that call `select`.
        let _ = rlimit::increase_nofile_limit(u64::MAX);
        let address = settings.address;
        let listener = TcpListener::bind(address).await.with_context(|| format!("cannot listen on {address}"))?;
        let scheme = if settings.tls.is_some() { "https" } else { "http" };
        tracing::info!("Connected: listening on {scheme}://{}", listener.local_addr()?);
        let (phase, watcher) = watch::channel(Phase::Open);
        tokio::spawn(accept(listener, Connections::new(settings, routes), watcher));
        Ok(Self { phase, health })
    }

    /// Fails the readiness probe and closes the port. Returns when no more requests can arrive.
    pub async fn stop_accepting(&self) {
        self.health.begin_drain();
        self.phase.send_replace(Phase::PortClosed);
        time::sleep(LINGER).await;
        self.phase.send_replace(Phase::Closing);
    }

    /// Waits for the open connections to close, for at most `CLOSE_TIMEOUT`.
    pub async fn close(self) {
        self.phase.send_replace(Phase::Closing);
        let _ = time::timeout(CLOSE_TIMEOUT, self.phase.closed()).await;
    }
}

async fn accept(listener: TcpListener, connections: Arc<Connections>, mut phase: watch::Receiver<Phase>) {
    loop {
        let accepted = tokio::select! {
            accepted = listener.accept() => accepted,
            _ = phase.wait_for(|&phase| phase > Phase::Open) => break,
        };
        match accepted {
            Ok((socket, _)) => connections.serve(socket, phase.clone()),
            Err(error) if matches!(error.kind(), ErrorKind::ConnectionAborted | ErrorKind::ConnectionReset) => {}
            // Any other error is a lack of file descriptors or of memory.
            Err(_) if connections.close_oldest_idle() => task::yield_now().await,
            Err(_) => time::sleep(ACCEPT_RETRY).await,
        }
    }
    // Closing the port would reset the connections in the kernel's backlog. They are accepted directly, since tokio may
    // not have been notified of them yet.
    while let Ok((socket, _)) = SockRef::from(&listener).accept() {
        if let Ok(socket) = socket.set_nonblocking(true).and_then(|()| TcpStream::from_std(socket.into())) {
            connections.serve(socket, phase.clone());
        }
    }
}
