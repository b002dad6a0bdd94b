//! The router's command line. Users set these flags on the launcher, which passes on those that it was given.
//!
//! The doc comments on the structs and their fields are the text of `--help`.

use std::net::IpAddr;
use std::path::PathBuf;

use axum::http::HeaderValue;
use axum::http::header::InvalidHeaderValue;

use crate::limits::{RequestLimits, at_least, flag_default};
use crate::protocol::InfoReply;

/// Serves HTTP for shards that are already running. Use text-generation-launcher to start both.
///
/// If API_KEY is set, requests must carry it. COMPUTE_TYPE replaces the x-compute-type header.
/// BENTHIC_SHARD_TOKEN is presented to the shards.
#[derive(clap::Parser)]
#[command(version)]
pub struct Args {
    /// The folder with the model's tokenizer and configuration files.
    #[arg(long)]
    pub model_path: PathBuf,
    /// A file to read in place of tokenizer_config.json. Its chat template beats the model's.
    #[arg(long)]
    pub tokenizer_config_path: Option<PathBuf>,
    /// A Jinja file to use in place of every other chat template.
    #[arg(long)]
    pub chat_template: Option<PathBuf>,
    /// A JSON object whose sampling settings replace those of generation_config.json. A null removes one.
    #[arg(long)]
    pub override_generation_config: Option<String>,
    /// A file with more keys, one on each line.
    #[arg(long)]
    pub api_key_file: Option<PathBuf>,
    /// A PEM certificate chain, with which to serve HTTPS.
    #[arg(long, requires = "tls_key")]
    pub tls_cert: Option<PathBuf>,
    /// The certificate's PEM private key.
    #[arg(long, requires = "tls_cert")]
    pub tls_key: Option<PathBuf>,
    /// Log one JSON object on each line.
    #[arg(long)]
    pub json_output: bool,
    /// Only check that the model's files, the keys and the certificate load.
    #[arg(long, conflicts_with = "ServeArgs")]
    pub check: bool,
    /// Write the tokenizer to this file as a tokenizer.json, which is the one form that the shards read.
    #[arg(long, requires = "check")]
    pub save_tokenizer: Option<PathBuf>,
    #[command(flatten)]
    pub serve: Option<ServeArgs>,
    #[command(flatten)]
    pub request_limits: RequestLimits,
}

/// The flags that only serving needs. They are absent with `--check`.
#[derive(clap::Args)]
pub struct ServeArgs {
    /// The model's id, as /info reports it.
    #[arg(long)]
    pub model_id: String,
    /// The revision that /info reports.
    #[arg(long)]
    pub model_sha: Option<String>,
    /// The model's name under /v1 [default: --model-id].
    #[arg(long)]
    pub served_model_name: Option<String>,
    /// A shard's address, as unix:PATH or http://IP:PORT. Give one for each rank, in order.
    #[arg(long, required = true)]
    pub shard_address: Vec<String>,
    /// The IP address to listen on.
    #[arg(long)]
    pub hostname: IpAddr,
    /// The port to listen on.
    #[arg(long)]
    pub port: u16,
    /// An origin whose pages may call the API. Repeat it for more; * is any [default: none].
    #[arg(long, value_parser = parse_origin)]
    pub cors_allow_origin: Vec<HeaderValue>,
    /// A name that the Host header may have. Repeat it for more; * is any.
    #[arg(long)]
    pub allowed_host: Vec<String>,
    /// Seconds that a new connection has for its headers, and that a body may pause.
    #[arg(long, default_value_t = flag_default("read_timeout"), value_parser = at_least(1))]
    pub read_timeout: usize,
    /// Seconds that a connection is kept between requests.
    #[arg(long, default_value_t = flag_default("idle_timeout"), value_parser = at_least(1))]
    pub idle_timeout: usize,
    /// The longest prompt [default: one less than --max-total-tokens].
    #[arg(long)]
    pub max_input_tokens: Option<usize>,
    /// The longest prompt and answer together [default: the most that the model and cache allow].
    #[arg(long)]
    pub max_total_tokens: Option<usize>,
    /// The most tokens that one step computes [default: the shards' choice].
    #[arg(long, value_parser = at_least(1))]
    pub max_batch_prefill_tokens: Option<usize>,
    /// The most sequences that run together [default: as many as fit].
    #[arg(long, value_parser = at_least(1))]
    pub max_batch_size: Option<usize>,
    /// How many requests may be queued or running.
    #[arg(long, value_parser = at_least(1))]
    pub max_concurrent_requests: usize,
    /// The most drafted tokens that a sequence verifies in one step.
    #[arg(long, default_value_t = 0)]
    pub speculate: usize,
    /// Compute every prompt from its start.
    #[arg(long)]
    pub no_prefix_caching: bool,
    /// Seconds that running requests get to finish after a signal to stop.
    #[arg(long, default_value_t = flag_default("graceful_termination_timeout"))]
    pub graceful_termination_timeout: u32,
    #[arg(long, help = step_timeout_help())]
    pub step_timeout: Option<u32>,
    /// An OTLP/gRPC collector to send traces to, as http://HOST:PORT.
    #[arg(long)]
    pub otlp_endpoint: Option<String>,
    /// The service.name of the router's spans.
    #[arg(long, default_value_t = flag_default::<String>("otlp_service_name"))]
    pub otlp_service_name: String,
    /// Send a step only once the last is answered. This is slower, and tests compare overlapped steps with it.
    #[arg(long, hide = true)]
    pub no_overlap: bool,
}

impl ServeArgs {
    /// The most tokens that one step computes.
    pub fn token_budget(&self, shard: &InfoReply) -> usize {
        self.max_batch_prefill_tokens.unwrap_or(shard.max_step_tokens as usize)
    }
}

/// The default depends on the shards, so clap cannot show it.
fn step_timeout_help() -> String {
    let on_cpu: u32 = flag_default("step_timeout_on_cpu");
    let on_accelerator: u32 = flag_default("step_timeout_on_accelerator");
    let from_disk: u32 = flag_default("step_timeout_with_experts_on_disk");
    format!(
        "Seconds after which an unanswered step stops the server \
         [default: {from_disk} with experts on disk, else {on_cpu} on a CPU, else {on_accelerator}]"
    )
}

/// Spells an origin as a browser sends it: in lower case, and without the slash that the address bar adds.
fn parse_origin(origin: &str) -> Result<HeaderValue, InvalidHeaderValue> {
    origin.trim_end_matches('/').to_ascii_lowercase().parse()
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;

    #[test]
    fn the_flags_and_their_defaults_are_consistent() {
        Args::command().debug_assert();
    }
}
