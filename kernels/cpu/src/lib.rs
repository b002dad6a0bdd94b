//! The kernels of the `cpu` back end.
//!
//! Every op is a method of [`Engine`], with the name that it has in Python's `Backend` or `MoEOps`. A module uses
//! only those listed after it:
//!
//! | Module | Holds |
//! | --- | --- |
//! | `python` | The PyO3 extension: torch tensors as array views, and graph capture and replay |
//! | `roofline` | Measurement of the machine's peak bandwidth and arithmetic rate |
//! | `attention` | Paged, MLA and sparse attention, the lightning indexer and the KV compressor |
//! | `ops` | MoE, norms, RoPE, hyper-connections, embedding and sampling |
//! | `gemm` | Weight packing, GEMM and GEMV |
//! | `engine` | The instruction set, threads and precision that the ops run with |
//! | `runtime` | The thread pool, memory and prefetching |
//! | `element`, `math` | Float storage types, and scalar functions that vectorise |
//! | `isa` | The `Simd` trait, and its implementation for each instruction set |
//!
//! Activations are `f32` views whose last axis is contiguous. Every op checks its shapes and indices, and panics on a
//! mismatch. The ops are batch-invariant: a row's result depends neither on the other rows nor on the thread count.

mod attention;
mod element;
mod engine;
mod gemm;
mod isa;
mod math;
mod ops;
#[cfg(feature = "python")]
mod python;
mod roofline;
mod runtime;

pub use attention::compressor::CompressorWeights;
pub use attention::paged::Chunk;
pub use attention::paged_cache::{BlockTables, PagedCache, PagedCacheView};
pub use element::Element;
pub use engine::{Engine, Precision};
pub use gemm::bit_field::{BitField, PackedValues, StoredRows};
pub use gemm::codebook::Codebook;
pub use gemm::codes::Encoding;
pub use gemm::linear::Gemm;
pub use gemm::matrix::PackedMatrix;
pub use gemm::quantize::Quantizer;
pub use gemm::unpacked::{Codes, Factors, FloatType, Floats, QuantizedMatrix, ScaleGrid, UnpackedMatrix, VectorCodes};
pub use isa::Isa;
pub use ops::experts::{Expert, TopK};
pub use ops::hyper_connections::HyperConnectionGates;
pub use ops::rope::{RopeStyle, Rotation};
pub use ops::routing::{Routing, Scoring};
pub use roofline::Peaks;
pub use runtime::arena::arena_bytes;
pub use runtime::pool::work_alone;
