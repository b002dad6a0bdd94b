//! CORS and the `Host` check, which keep other sites' pages from calling the server through their visitors' browsers.
//!
//! A page has two ways in. It can send a cross-origin request, which needs CORS headers. Or it can point its own name
//! at this server's address (DNS rebinding), which shows in the `Host` header.

use std::net::IpAddr;
use std::sync::Arc;

use axum::Router;
use axum::extract::{Request, State};
use axum::http::uri::Authority;
use axum::http::{HeaderValue, Method, StatusCode, Uri, header};
use axum::middleware::{self, Next};
use axum::response::Response;
use tower_http::cors::{AllowHeaders, AllowOrigin, Any, CorsLayer};

use crate::api::common::error::ApiError;

/// Builds the response for an error, in the dialect of the request's URI.
type ErrorResponse = fn(&Uri, ApiError) -> Response;

/// The `Host` names and the CORS origins that the server accepts.
pub struct BrowserAccess {
    /// `None` if any `Host` is accepted.
    hosts: Option<AllowedHosts>,
    origins: Vec<HeaderValue>,
}

/// The names of `--allowed-host`, which are accepted beside the server's own.
struct AllowedHosts {
    names: Vec<String>,
    is_on_loopback: bool,
}

impl BrowserAccess {
    /// `*` among `hosts` or `origins` allows any.
    pub fn new(address: IpAddr, needs_key: bool, hosts: &[String], origins: &[HeaderValue]) -> Self {
        let is_on_loopback = address.is_loopback();
        let checks_host = if hosts.is_empty() {
            // An API key already stops a foreign page. Beyond loopback, only the operator knows the server's names.
            is_on_loopback && !needs_key
        } else {
            !hosts.iter().any(|host| host == "*")
        };
        let names = hosts.iter().map(|host| host_name(host)).collect();
        Self { hosts: checks_host.then_some(AllowedHosts { names, is_on_loopback }), origins: origins.to_vec() }
    }

    /// Wraps the routes in the middleware that enforces these rules.
    pub fn add_layers<S: Clone + Send + Sync + 'static>(
        self,
        mut routes: Router<S>,
        error_response: ErrorResponse,
    ) -> Router<S> {
        if !self.origins.is_empty() {
            routes = routes.layer(cors(self.origins));
        }
        if let Some(hosts) = self.hosts {
            routes = routes.layer(middleware::from_fn_with_state((Arc::new(hosts), error_response), check_host));
        }
        routes
    }
}

fn cors(origins: Vec<HeaderValue>) -> CorsLayer {
    let allows_any = origins.iter().any(|origin| origin == "*");
    CorsLayer::new()
        .allow_origin(if allows_any { AllowOrigin::any() } else { AllowOrigin::list(origins) })
        .allow_methods([Method::GET, Method::POST])
        // Any header is allowed, as the official clients send several of their own.
        .allow_headers(AllowHeaders::mirror_request())
        .expose_headers(Any)
}

impl AllowedHosts {
    fn contains(&self, host: &str) -> bool {
        let name = host_name(host);
        let is_own = match name.parse::<IpAddr>() {
            // Probes and scrapes call a pod by its address.
            Ok(address) => address.is_loopback() || address.is_unspecified() || !self.is_on_loopback,
            Err(_) => name == "localhost" || name.ends_with(".localhost"),
        };
        is_own || self.names.contains(&name)
    }
}

/// Normalises a `Host` value to its name: in lower case, with no port, brackets or trailing dot.
fn host_name(host: &str) -> String {
    let authority = host.parse::<Authority>();
    let name = authority.as_ref().map_or(host, Authority::host);
    name.trim_matches(['[', ']']).trim_end_matches('.').to_ascii_lowercase()
}

async fn check_host(
    State((hosts, error_response)): State<(Arc<AllowedHosts>, ErrorResponse)>,
    request: Request,
    next: Next,
) -> Response {
    // A request without the header passes: every browser sends it, and some health checks do not.
    let host = request.headers().get(header::HOST).map(|host| String::from_utf8_lossy(host.as_bytes()).into_owned());
    let Some(host) = host.filter(|host| !hosts.contains(host)) else {
        return next.run(request).await;
    };
    let message = format!(
        "The Host header is `{host:.100}`, which is not this server's. \
         If a proxy in front of it has that name, give the name to --allowed-host"
    );
    error_response(request.uri(), ApiError::http(StatusCode::FORBIDDEN, message))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn allows(address: &str, needs_key: bool, listed: &[&str], host: &str) -> bool {
        let listed = Vec::from_iter(listed.iter().map(|&host| host.into()));
        BrowserAccess::new(address.parse().unwrap(), needs_key, &listed, &[])
            .hosts
            .is_none_or(|hosts| hosts.contains(host))
    }

    #[test]
    fn an_open_server_on_loopback_answers_only_to_this_machines_names() {
        for own in ["localhost", "LocalHost.:3000", "app.localhost", "127.0.0.1:3000", "[::1]:3000", "0.0.0.0:80"] {
            assert!(allows("127.0.0.1", false, &[], own), "{own}");
        }
        for foreign in ["site.example", "localhost.site.example", "127.0.0.1.site.example", "192.0.2.1", ""] {
            assert!(!allows("127.0.0.1", false, &[], foreign), "{foreign}");
            assert!(allows("127.0.0.1", true, &[], foreign) && allows("0.0.0.0", false, &[], foreign));
            assert!(allows("127.0.0.1", false, &["*"], foreign));
        }
    }

    #[test]
    fn listed_names_are_enforced_on_any_server() {
        let allows = |host| allows("0.0.0.0", true, &["LLM.example:443"], host);
        assert_eq!(["llm.example", "192.0.2.1:80", "site.example"].map(allows), [true, true, false]);
    }
}
