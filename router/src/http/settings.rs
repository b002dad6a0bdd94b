//! The settings of the HTTP server.

use std::net::SocketAddr;
use std::time::Duration;

use tokio_rustls::TlsAcceptor;

/// Where the HTTP server listens, and the limits on its connections.
pub struct Settings {
    pub address: SocketAddr,
    /// `None` serves plain HTTP.
    pub tls: Option<TlsAcceptor>,
    /// How long a new connection may take to send its first request's headers, and how long a body may pause.
    pub read_timeout: Duration,
    /// How long a connection may take from one response to the end of the next request's headers.
    pub idle_timeout: Duration,
    pub max_concurrent_requests: usize,
    /// The size limit of a request's body, in bytes.
    pub payload_limit: usize,
}
