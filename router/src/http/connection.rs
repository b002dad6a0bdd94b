//! One HTTP connection, with limits on the time and the memory that its client can hold.

use std::convert::Infallible;
use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use axum::Router;
use axum::body::{self, Body, Bytes, HttpBody};
use axum::http::{HeaderValue, Request, header};
use axum::response::Response;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use socket2::SockRef;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::sync::{Notify, watch};
use tokio::time;

use super::inline_media::{MAX_MEDIA_BYTES, MediaFilter};
use super::settings::Settings;
use super::slow_clients::{EntryGuard, SlowClientQueue};
use super::upload::{Upload, UploadError};

const MAX_HEADER_BYTES: usize = 64 * 1024;
/// A body's buffer grows to at most this many times the bytes received. Smaller steps would fragment the heap more.
const GROWTH_FACTOR: usize = 8;

/// The number of idle connections that are allowed, beyond two for each concurrent request.
const SPARE_CONNECTIONS: usize = 2048;
/// An idle connection is not evicted for this long, so a new one has time to send its request however many others
/// arrive.
const MIN_IDLE_AGE: Duration = Duration::from_millis(250);

/// The limit on the bytes of complete responses that their clients have not yet read. Their slots are already free, so
/// nothing else bounds them.
const MAX_UNSENT_BYTES: usize = 256_000_000;
/// A client has at least this long to read a response before it can be evicted.
const MIN_UNSENT_AGE: Duration = Duration::from_secs(10);
/// A smaller response fits in the kernel's buffer at once, and is not counted as unsent.
const LARGE_RESPONSE_BYTES: u64 = 64 * 1024;

/// How far the server's shutdown has gone.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Phase {
    Open,
    /// No connection is accepted, but the open ones are still served.
    PortClosed,
    /// Each connection closes once it has no request under way.
    Closing,
}

/// The routes and the limits that all connections share.
pub struct Connections {
    settings: Settings,
    routes: TowerToHyperService<Router>,
    /// The connections that have no admitted request, each with a weight of 1.
    idle: Arc<SlowClientQueue>,
    /// The bodies that are arriving, weighed by their buffers' sizes. A slow trickle weighs little, and so evicts
    /// nobody.
    uploads: Arc<SlowClientQueue>,
    /// The large responses that have not been sent, weighed by their sizes.
    unsent: Arc<SlowClientQueue>,
}

impl Connections {
    pub fn new(settings: Settings, routes: Router) -> Arc<Self> {
        Arc::new(Self {
            routes: TowerToHyperService::new(routes),
            idle: SlowClientQueue::new(SPARE_CONNECTIONS + 2 * settings.max_concurrent_requests, MIN_IDLE_AGE),
            uploads: SlowClientQueue::new(
                settings.max_concurrent_requests.saturating_mul(settings.payload_limit),
                Duration::ZERO,
            ),
            unsent: SlowClientQueue::new(MAX_UNSENT_BYTES, MIN_UNSENT_AGE),
            settings,
        })
    }

    /// Serves a new connection in the background. It holds `phase` until it closes.
    pub(super) fn serve(self: &Arc<Self>, socket: TcpStream, phase: watch::Receiver<Phase>) {
        // Without this, Nagle's algorithm would bunch up the tokens of a stream.
        let _ = socket.set_nodelay(true);
        // Without this, a client that stopped reading would keep its request's slot for ever.
        #[cfg(target_os = "linux")]
        let _ = SockRef::from(&socket).set_tcp_user_timeout(Some(Duration::from_secs(300)));
        let connection = Arc::new(Connection {
            shared: self.clone(),
            phase,
            close: Arc::default(),
            idle: Mutex::default(),
            has_had_request: AtomicBool::new(false),
        });
        connection.set_idle(true);
        tokio::spawn(connection.run(socket));
    }

    /// Closes the connection that has been idle longest, to free a file descriptor. Returns false if there is none to
    /// close.
    pub fn close_oldest_idle(&self) -> bool {
        self.idle.evict_oldest()
    }
}

struct Connection {
    shared: Arc<Connections>,
    phase: watch::Receiver<Phase>,
    /// Notified when an eviction queue evicts this connection.
    close: Arc<Notify>,
    /// The connection's entry in the idle queue. `None` while an admitted request is being answered.
    idle: Mutex<Option<EntryGuard>>,
    has_had_request: AtomicBool,
}

impl Connection {
    async fn run(self: Arc<Self>, socket: TcpStream) {
        let Settings { tls, read_timeout, .. } = &self.shared.settings;
        let serve = async {
            match tls {
                None => self.serve_http(socket).await,
                Some(tls) => match tls.accept(socket).await {
                    Ok(stream) => self.serve_http(stream).await,
                    Err(error) => tracing::debug!("A TLS handshake failed: {error}"),
                },
            }
        };
        // This covers the TLS handshake too, which hyper's own time-out does not.
        let first_request_is_late = async {
            time::sleep(*read_timeout).await;
            !self.has_had_request.load(Ordering::Relaxed)
        };
        tokio::select! {
            () = serve => {}
            true = first_request_is_late => {}
            () = self.close.notified() => {}
        }
    }

    async fn serve_http(self: &Arc<Self>, stream: impl AsyncRead + AsyncWrite + Unpin) {
        let http = http1::Builder::new()
            .timer(TokioTimer::new())
            // This timer runs from the end of one response to the end of the next request's headers.
            .header_read_timeout(self.shared.settings.idle_timeout)
            .max_header_size(MAX_HEADER_BYTES)
            .max_buf_size(2 * MAX_HEADER_BYTES)
            // Otherwise hyper may copy a response into its own buffer, where it would not count as unsent.
            .writev(true)
            .serve_connection(TokioIo::new(stream), service_fn(|request| self.clone().handle_request(request)));
        let mut http = pin!(http);
        let mut phase = self.phase.clone();
        tokio::select! {
            _ = &mut http => return,
            _ = phase.wait_for(|&phase| phase == Phase::Closing) => http.as_mut().graceful_shutdown(),
        }
        let _ = http.await;
    }

    async fn handle_request(self: Arc<Self>, request: Request<Incoming>) -> Result<Response, Infallible> {
        self.has_had_request.store(true, Ordering::Relaxed);
        self.set_idle(true);
        let (mut parts, body) = request.into_parts();
        let upload = Upload::new(&parts.headers, body, self.shared.settings.read_timeout);
        let client = Client { connection: self.clone(), upload: Arc::new(Some(upload).into()) };
        parts.extensions.insert(client.clone());

        // The route gets an empty body, and reads the real one through `Client` if it admits the request.
        let mut response = self.shared.routes.call(Request::from_parts(parts, Body::empty())).await?;

        let is_reusable = client.upload.lock().await.take().is_some_and(Upload::discard);
        if !is_reusable || *self.phase.borrow() > Phase::Open {
            response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
        }
        let (parts, body) = response.into_parts();
        Ok(Response::from_parts(parts, self.track_response(body).await))
    }

    /// Wraps a response's body, so that the connection becomes idle when a stream ends, and so that a large response
    /// counts as unsent until it has been written.
    async fn track_response(self: Arc<Self>, body: Body) -> Body {
        let idle_on_drop = IdleOnDrop(self.clone());
        match body.size_hint().exact() {
            None => Body::new(body.map_frame(move |frame| {
                // The closure owns the guard, which is therefore dropped with the stream.
                let _ = &idle_on_drop;
                frame
            })),
            Some(length) if length < LARGE_RESPONSE_BYTES => body,
            Some(_) => {
                let bytes = body::to_bytes(body, usize::MAX).await.expect("a body of known length is in memory");
                let entry = self.shared.unsent.insert(bytes.len(), &self.close);
                Bytes::from_owner(UnsentBody { bytes, _entry: entry }).into()
            }
        }
    }

    /// Updates the connection's entry in the idle queue. An idle connection becomes the newest entry, even if it was
    /// idle before.
    fn set_idle(&self, is_idle: bool) {
        let mut entry = self.idle.lock().unwrap_or_else(PoisonError::into_inner);
        // The old entry is dropped first, so that it does not count against the new one.
        *entry = None;
        *entry = is_idle.then(|| self.shared.idle.insert(1, &self.close));
    }
}

/// A guard that makes its connection idle when it is dropped.
struct IdleOnDrop(Arc<Connection>);

impl Drop for IdleOnDrop {
    fn drop(&mut self) {
        self.0.set_idle(true);
    }
}

/// A response's bytes, which stay in the queue of unsent responses until hyper drops them.
struct UnsentBody {
    bytes: Bytes,
    _entry: EntryGuard,
}

impl AsRef<[u8]> for UnsentBody {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

/// A route's handle on its connection. It is an extension of every request and the only way to the request's body, so
/// nothing is buffered unless a route asks.
#[derive(Clone)]
pub struct Client {
    connection: Arc<Connection>,
    upload: Arc<tokio::sync::Mutex<Option<Upload>>>,
}

impl Client {
    /// Reads the whole body. From then until its response is complete, the connection is not evicted to make room for
    /// others. A conversation that is over the payload limit loses the data of its images first.
    pub async fn read_body(&self, is_conversation: bool) -> Result<Bytes, UploadError> {
        let Connections { settings, uploads, .. } = &*self.connection.shared;
        let limit = settings.payload_limit;
        let mut upload = self.upload.lock().await;
        let upload = upload.as_mut().expect("the upload is taken only after the route has answered");
        let max_length = if is_conversation { limit.saturating_add(MAX_MEDIA_BYTES) } else { limit };
        if upload.declared_length() > max_length as u64 {
            return Err(UploadError::TooLarge(limit));
        }
        let max_capacity = match upload.declared_length() {
            0 => limit,
            declared => limit.min(declared as usize),
        };
        let mut bytes = Vec::new();
        let mut media = MediaFilter::default();
        let evicted = Arc::default();
        let entry = uploads.insert(0, &evicted);
        loop {
            let chunk = tokio::select! {
                chunk = upload.next_chunk() => chunk?,
                () = evicted.notified() => return Err(UploadError::Evicted),
            };
            // The connection counts as idle until its body is complete, and each chunk renews its entry.
            self.connection.set_idle(chunk.is_some());
            let Some(chunk) = chunk else { return Ok(bytes.into()) };
            let length = bytes.len() + chunk.len();
            if length > limit && !is_conversation {
                return Err(UploadError::TooLarge(limit));
            }
            // Reserving the declared length at once would let a caller take memory without sending anything.
            if length > bytes.capacity() {
                let capacity = length.saturating_mul(GROWTH_FACTOR).min(max_capacity).max(length);
                entry.grow(capacity - bytes.capacity());
                bytes.reserve_exact(capacity - bytes.len());
            }
            bytes.extend_from_slice(&chunk);
            if length > limit && !(media.apply(&mut bytes) && bytes.len() <= limit) {
                return Err(UploadError::TooLarge(limit));
            }
        }
    }
}
