//! One connection, with bounds on the time and memory that its client can hold.

use std::convert::Infallible;
use std::num::NonZeroUsize;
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

use super::eviction_queue::{EntryGuard, EvictionQueue};
use super::upload::{Upload, UploadError};
use super::{Phase, Settings};

const MAX_HEADER_BYTES: usize = 64 * 1024;
/// A body's buffer is at most this many times what has come. Smaller steps would leave more holes in the heap.
const GROWTH_FACTOR: usize = 8;

/// Connections with no request being served, beyond two for each slot.
const SPARE_CONNECTIONS: usize = 2048;
/// The time that a new connection has to send its request, however many others arrive.
const MIN_IDLE_AGE: Duration = Duration::from_millis(250);

/// Whole answers that their clients have not yet read. Their slots are already free.
const MAX_UNSENT_BYTES: usize = 256_000_000;
const MIN_UNSENT_AGE: Duration = Duration::from_secs(10);
/// A smaller answer goes into the kernel's buffer at once.
const LARGE_RESPONSE_BYTES: u64 = 64 * 1024;

/// What all connections share.
pub struct Connections {
    settings: Settings,
    routes: TowerToHyperService<Router>,
    idle: Arc<EvictionQueue>,
    /// By the sizes of their buffers. A trickle weighs little, and so evicts nobody.
    uploads: Arc<EvictionQueue>,
    unsent: Arc<EvictionQueue>,
}

impl Connections {
    pub fn new(settings: Settings, routes: Router) -> Arc<Self> {
        Arc::new(Self {
            routes: TowerToHyperService::new(routes),
            idle: EvictionQueue::new(SPARE_CONNECTIONS + 2 * settings.max_concurrent_requests, MIN_IDLE_AGE),
            uploads: EvictionQueue::new(
                settings.max_concurrent_requests.saturating_mul(settings.payload_limit),
                Duration::ZERO,
            ),
            unsent: EvictionQueue::new(MAX_UNSENT_BYTES, MIN_UNSENT_AGE),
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

    /// Frees a file descriptor, and returns whether it could.
    pub fn close_oldest_idle(&self) -> bool {
        self.idle.evict_oldest()
    }
}

struct Connection {
    shared: Arc<Connections>,
    phase: watch::Receiver<Phase>,
    close: Arc<Notify>,
    /// Unset while an admitted request is being answered.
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
            // It runs from the end of one answer to the end of the next request's headers.
            .header_read_timeout(self.shared.settings.idle_timeout)
            .max_header_size(MAX_HEADER_BYTES)
            .max_buf_size(2 * MAX_HEADER_BYTES)
            // Otherwise hyper may copy an answer into its own buffer, where it would not count as unsent.
            .writev(true)
            .serve_connection(TokioIo::new(stream), service_fn(|request| self.clone().handle_request(request)));
        let (mut http, mut phase) = (pin!(http), self.phase.clone());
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

        let mut response = self.shared.routes.call(Request::from_parts(parts, Body::empty())).await?;

        let is_reusable = client.upload.lock().await.take().is_some_and(Upload::discard);
        if !is_reusable || *self.phase.borrow() > Phase::Open {
            response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
        }
        let (parts, body) = response.into_parts();
        Ok(Response::from_parts(parts, self.track_response(body).await))
    }

    /// Makes the connection idle once a stream ends, and counts a large answer until it has been sent.
    async fn track_response(self: Arc<Self>, body: Body) -> Body {
        let idle_on_drop = IdleOnDrop(self.clone());
        match body.size_hint().exact() {
            None => Body::new(body.map_frame(move |frame| {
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

    /// An idle connection goes to the young end of the waitlist, even if it was idle before.
    fn set_idle(&self, is_idle: bool) {
        let mut entry = self.idle.lock().unwrap_or_else(PoisonError::into_inner);
        *entry = None;
        *entry = is_idle.then(|| self.shared.idle.insert(1, &self.close));
    }
}

struct IdleOnDrop(Arc<Connection>);

impl Drop for IdleOnDrop {
    fn drop(&mut self) {
        self.0.set_idle(true);
    }
}

struct UnsentBody {
    bytes: Bytes,
    _entry: EntryGuard,
}

impl AsRef<[u8]> for UnsentBody {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

/// An extension of every request, and the only way to its body. So nothing is buffered unless a route asks.
#[derive(Clone)]
pub struct Client {
    connection: Arc<Connection>,
    upload: Arc<tokio::sync::Mutex<Option<Upload>>>,
}

impl Client {
    /// Once the body has come, and until its answer is complete, the connection is not closed to make room for others.
    pub async fn read_body(&self) -> Result<Bytes, UploadError> {
        let Connections { settings, uploads, .. } = &*self.connection.shared;
        let (limit, mut upload) = (settings.payload_limit, self.upload.lock().await);
        let upload = upload.as_mut().expect("the upload is taken only after the route has answered");
        if upload.declared_length() > limit as u64 {
            return Err(UploadError::TooLarge(limit));
        }
        let max_capacity = NonZeroUsize::new(upload.declared_length() as usize).map_or(limit, NonZeroUsize::get);
        let (mut bytes, evicted) = (Vec::new(), Arc::default());
        let entry = uploads.insert(0, &evicted);
        loop {
            let chunk = tokio::select! {
                chunk = upload.next_chunk() => chunk?,
                () = evicted.notified() => return Err(UploadError::Evicted),
            };
            self.connection.set_idle(chunk.is_some());
            let Some(chunk) = chunk else { return Ok(bytes.into()) };
            let length = bytes.len() + chunk.len();
            if length > limit {
                return Err(UploadError::TooLarge(limit));
            }
            // Reserving the declared length at once would let a caller take memory without sending anything.
            if length > bytes.capacity() {
                let capacity = length.saturating_mul(GROWTH_FACTOR).min(max_capacity);
                entry.grow(capacity - bytes.capacity());
                bytes.reserve_exact(capacity - bytes.len());
            }
            bytes.extend_from_slice(&chunk);
        }
    }
}
