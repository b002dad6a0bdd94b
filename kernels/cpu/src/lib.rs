//! The inner loops of the `cpu` back end.
//!
//! Activations are `f32` views whose last axis is contiguous. Every op checks its shapes and
//! indices, and panics on a mismatch. An op's result for one row depends neither on the other rows
//! nor on the number of threads.

mod attention;
mod element;
mod gemm;
mod isa;
mod math;
mod ops;
#[cfg(feature = "python")]
mod python;
mod roofline;
mod runtime;

use std::sync::atomic::AtomicUsize;

pub use attention::Span;
pub use attention::compressor::Pooling;
pub use attention::paged_cache::{Places, Rows, RowsView};
pub use element::Element;
pub use gemm::linear::Product;
pub use gemm::{Encoding, Matrix, Quantized, Source};
pub use isa::Isa;
pub use ops::experts::Expert;
pub use ops::hyper_connections::StreamGates;
pub use ops::rope::Pairing;
pub use ops::routing::{Routing, Scoring};
pub use roofline::Peaks;

/// How quantised matrices are multiplied.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Precision {
    /// Dequantised exactly, by `f32` activations.
    Exact,
    /// As int8, by activations rounded to int8 in groups of 32.
    Rounded,
}

/// An instruction set and threads. The ops are its methods.
pub struct Engine {
    isa: Isa,
    pool: runtime::pool::Pool,
    precision: Precision,
    /// An index into [`runtime::prefetch::Streaming::CHOICES`].
    streaming: AtomicUsize,
}

impl Engine {
    pub fn new(isa: Isa, threads: usize, precision: Precision) -> Self {
        Self { isa, pool: runtime::pool::Pool::new(threads), precision, streaming: AtomicUsize::new(0) }
    }
}
