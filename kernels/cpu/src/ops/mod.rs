//! The ops other than GEMM and attention: MoE, norms, RoPE, hyper-connections, copies and sampling.

mod copies;
pub mod experts;
pub mod hyper_connections;
pub mod norm;
pub mod rope;
pub mod routing;
mod sampling;
