//! `/playground`: a page on which to chat with the model.

use axum::http::header;
use axum::response::{Html, IntoResponse};

/// The scripts form one module, so each sees what the others declare.
const PAGE: &str = concat!(
    include_str!("page.html"),
    "<style>\n",
    include_str!("page.css"),
    "</style>\n<script type=\"module\">\n",
    include_str!("markdown-inline.js"),
    include_str!("markdown-blocks.js"),
    include_str!("markdown-view.js"),
    include_str!("page.js"),
    "</script>\n",
);

/// The content security policy: the page may load nothing, may talk only to this server, and cannot be framed by
/// another site.
const POLICY: &str = "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data:; \
    connect-src 'self'; frame-ancestors 'self'";

/// `GET /playground`.
pub async fn page() -> impl IntoResponse {
    ([(header::CONTENT_SECURITY_POLICY, POLICY)], Html(PAGE))
}
