//! The ops other than GEMM and attention: MoE, norms, RoPE, hyper-connections, embedding, copies and sampling.

mod copies;
mod embedding;
pub mod experts;
pub mod hyper_connections;
pub mod norm;
pub mod rope;
pub mod routing;
mod sampling;
