//! The description of the running server that `/info` returns.

use std::env;

use serde::Serialize;
use utoipa::ToSchema;

use super::error::ApiError;
use crate::args::ServeArgs;
use crate::limits::{self, MAX_MODEL_BYTES, RequestLimits, TokenLimits};
use crate::protocol::InfoReply;

// The body of `/info`: the model, the back end and the limits. Routes also read the server's settings from it.
#[derive(Serialize, ToSchema)]
pub struct Info {
    model_id: String,
    model_sha: Option<String>,
    model_pipeline_tag: Option<&'static str>,
    max_concurrent_requests: usize,
    max_best_of: usize,
    max_stop_sequences: usize,
    pub max_input_tokens: usize,
    pub max_total_tokens: usize,
    validation_workers: usize,
    max_client_batch_size: usize,
    /// Clients recognise TGI by this.
    router: &'static str,
    pub version: &'static str,
    sha: Option<&'static str>,
    docker_label: Option<&'static str>,

    // TGI's `/info` does not have the fields from here on.
    pub served_model_name: String,
    pub backend: String,
    device_type: String,
    dtype: String,
    quantize: Option<String>,
    num_shard: u32,
    max_batch_prefill_tokens: usize,
    max_batch_total_tokens: usize,
    speculate: usize,
    /// The value of the `x-compute-type` header.
    #[serde(skip)]
    pub compute_type: String,
}

impl Info {
    pub fn new(args: &ServeArgs, request_limits: &RequestLimits, shard: InfoReply, limits: TokenLimits) -> Self {
        Self {
            model_id: args.model_id.clone(),
            model_sha: args.model_sha.clone(),
            model_pipeline_tag: Some("text-generation"),
            max_concurrent_requests: args.max_concurrent_requests,
            max_best_of: request_limits.max_best_of,
            max_stop_sequences: request_limits.max_stop_sequences,
            max_input_tokens: limits.input,
            max_total_tokens: limits.total,
            validation_workers: request_limits.validation_workers,
            max_client_batch_size: request_limits.max_client_batch_size,
            router: env!("CARGO_PKG_NAME"),
            version: env!("CARGO_PKG_VERSION"),
            sha: None,
            docker_label: None,
            served_model_name: args.served_model_name.as_ref().unwrap_or(&args.model_id).clone(),
            compute_type: env::var("COMPUTE_TYPE")
                .unwrap_or_else(|_| format!("{}-{}", shard.world_size, shard.device_type)),
            max_batch_prefill_tokens: args.token_budget(&shard),
            max_batch_total_tokens: limits::cache_tokens(&shard),
            speculate: args.speculate,
            backend: shard.backend,
            device_type: shard.device_type,
            dtype: shard.dtype,
            quantize: shard.quantization,
            num_shard: shard.world_size,
        }
    }

    pub fn token_limits(&self) -> TokenLimits {
        TokenLimits { input: self.max_input_tokens, total: self.max_total_tokens }
    }

    /// Returns the `model` field of a response. A request may give any name, and always gets the served model's.
    pub fn response_model_name(&self, requested: Option<String>) -> Result<String, ApiError> {
        if requested.is_some_and(|name| name.len() > MAX_MODEL_BYTES) {
            return Err(ApiError::invalid("model", format_args!("must be at most {MAX_MODEL_BYTES} bytes long")));
        }
        Ok(self.served_model_name.clone())
    }
}
