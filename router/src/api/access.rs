//! Who may call: the API key, and the origins that browsers are told to allow.

use std::ffi::OsString;

use axum::Router;
use axum::extract::{Request, State};
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode, header};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use sha2::{Digest, Sha256};
use tower_http::cors::{AllowHeaders, AllowOrigin, Any, CorsLayer};

use super::error::{ApiError, Dialect};

/// Keys are compared by their hashes, so the time that it takes says nothing of the key.
type KeyHash = [u8; 32];

pub struct Access {
    key: Option<KeyHash>,
    origins: AllowOrigin,
}

impl Access {
    /// An empty key is none. No origins, or `*` among them, allows any.
    pub fn new(key: Option<OsString>, origins: &[HeaderValue]) -> Self {
        let key = key.filter(|key| !key.is_empty()).map(|key| hash(key.as_encoded_bytes()));
        let allows_any = origins.is_empty() || origins.iter().any(|origin| origin == "*");
        Self { key, origins: if allows_any { AllowOrigin::any() } else { AllowOrigin::list(origins.to_vec()) } }
    }

    pub(super) fn guard<S: Clone + Send + Sync + 'static>(&self, routes: Router<S>) -> Router<S> {
        match self.key {
            Some(key) => routes.route_layer(middleware::from_fn_with_state(key, require_key)),
            None => routes,
        }
    }

    pub(super) fn cors(self) -> CorsLayer {
        // Any header, as the official clients send several of their own.
        CorsLayer::new()
            .allow_origin(self.origins)
            .allow_methods([Method::GET, Method::POST])
            .allow_headers(AllowHeaders::mirror_request())
            .expose_headers(Any)
    }
}

/// A header cannot carry white space at its ends, and a key from a file often ends in a newline.
fn hash(key: &[u8]) -> KeyHash {
    Sha256::digest(key.trim_ascii()).into()
}

fn offered_keys(headers: &HeaderMap) -> impl Iterator<Item = &[u8]> {
    let authorization = headers.get(header::AUTHORIZATION).and_then(|value| value.as_bytes().split_at_checked(7));
    let bearer = authorization.and_then(|(scheme, key)| scheme.eq_ignore_ascii_case(b"bearer ").then_some(key));
    bearer.into_iter().chain(headers.get("x-api-key").map(HeaderValue::as_bytes))
}

async fn require_key(State(key): State<KeyHash>, request: Request, next: Next) -> Response {
    if offered_keys(request.headers()).any(|offered| hash(offered) == key) {
        return next.run(request).await;
    }
    let refusal = match Dialect::of(request.uri()) {
        Dialect::Tgi => StatusCode::UNAUTHORIZED.into_response(),
        dialect => dialect.refuse(ApiError::http(StatusCode::UNAUTHORIZED, "The API key is missing or wrong")),
    };
    ([(header::WWW_AUTHENTICATE, "Bearer")], refusal).into_response()
}
