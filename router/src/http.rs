//! The HTTP port, and closing it without losing a request that a proxy has already sent.

use std::future::pending;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use axum::extract::State;
use axum::http::{HeaderValue, header};
use axum::response::Response;
use axum::serve::{Listener, ListenerExt};
use axum::{Router, middleware};
use socket2::SockRef;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::JoinHandle;
use tokio::time;

use crate::health::Health;

/// How long open connections are still served after the port closes. A proxy tries another replica
/// when its connection is refused, but not when a POST that it has sent goes unanswered.
const LINGER: Duration = Duration::from_millis(250);
/// How long connections get to close once no request is running. Without a limit, a client that
/// never finished sending one would keep the process alive.
const GRACE: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Phase {
    Open,
    PortClosed,
    /// Each connection closes once it has no request under way.
    Closing,
}

pub struct Http {
    phase: watch::Sender<Phase>,
    health: Arc<Health>,
    task: JoinHandle<()>,
}

impl Http {
    pub async fn listen(address: SocketAddr, routes: Router, health: Arc<Health>) -> Result<Self> {
        let listener = TcpListener::bind(address).await.with_context(|| format!("cannot listen on {address}"))?;
        let address = listener.local_addr()?;
        tracing::info!("Connected: listening on http://{address}");
        let (phase, mut watcher) = watch::channel(Phase::Open);
        let port = Port { listener: Some(listener), address, phase: watcher.clone(), backlog: Vec::new() };
        let routes = routes.layer(middleware::map_response_with_state(health.clone(), last_while_draining));
        let closing = async move { drop(watcher.wait_for(|&phase| phase == Phase::Closing).await) };
        let task = tokio::spawn(async move {
            let _ = axum::serve(port.tap_io(tune), routes).with_graceful_shutdown(closing).await;
        });
        Ok(Self { phase, health, task })
    }

    /// Ends when no more requests can arrive.
    pub async fn stop_accepting(&self) {
        self.health.begin_drain();
        self.phase.send_replace(Phase::PortClosed);
        time::sleep(LINGER).await;
        self.phase.send_replace(Phase::Closing);
    }

    pub async fn close(self) {
        self.phase.send_replace(Phase::Closing);
        let _ = time::timeout(GRACE, self.task).await;
    }
}

async fn last_while_draining(State(health): State<Arc<Health>>, mut response: Response) -> Response {
    if health.is_draining() {
        response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
    }
    response
}

/// A listener that can close while its connections go on.
struct Port {
    listener: Option<TcpListener>,
    address: SocketAddr,
    phase: watch::Receiver<Phase>,
    /// What the kernel had accepted when the port closed, and would have reset.
    backlog: Vec<(TcpStream, SocketAddr)>,
}

impl Listener for Port {
    type Io = TcpStream;
    type Addr = SocketAddr;

    async fn accept(&mut self) -> (TcpStream, SocketAddr) {
        if let Some(listener) = &mut self.listener {
            tokio::select! {
                accepted = Listener::accept(listener) => return accepted,
                _ = self.phase.wait_for(|&phase| phase > Phase::Open) => {}
            }
            // Asked directly, since the runtime may not have heard of them yet.
            while let Ok((socket, peer)) = SockRef::from(&*listener).accept() {
                let connection = socket.set_nonblocking(true).and_then(|()| TcpStream::from_std(socket.into()));
                self.backlog.extend(connection.ok().zip(peer.as_socket()));
            }
            self.listener = None;
        }
        match self.backlog.pop() {
            Some(accepted) => accepted,
            None => pending().await,
        }
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        Ok(self.address)
    }
}

fn tune(connection: &mut TcpStream) {
    // Without this, Nagle's algorithm would bunch up the tokens of a stream.
    let _ = connection.set_nodelay(true);
    // Without this, a client that stopped reading would keep its request's slot for ever.
    #[cfg(target_os = "linux")]
    let _ = SockRef::from(&*connection).set_tcp_user_timeout(Some(Duration::from_secs(300)));
}
