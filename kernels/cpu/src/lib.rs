//! The inner loops of the `cpu` back end.
//!
//! Activations are `f32` views whose last axis is contiguous. Every op checks its shapes and
//! indices, and panics on a mismatch. An op's result for one row depends neither on the other rows
//! nor on the number of threads.

mod arena;
mod attention;
mod compress;
mod copies;
mod draw;
mod element;
mod experts;
mod fp8;
mod isa;
mod linear;
mod lookahead;
mod math;
mod matrix;
mod norm;
mod paging;
mod peaks;
mod pieces;
mod pool;
#[cfg(feature = "python")]
mod python;
mod rotary;
mod routing;
mod scratch;
mod streams;
mod stripes;
mod views;

use std::sync::atomic::AtomicUsize;

pub use attention::Span;
pub use compress::Pooling;
pub use element::Element;
pub use experts::Expert;
pub use isa::Isa;
pub use linear::Product;
pub use matrix::{Encoding, Matrix, Quantized, Source};
pub use paging::{Places, Rows, RowsView};
pub use peaks::Peaks;
pub use rotary::Pairing;
pub use routing::{Routing, Scoring};
pub use streams::StreamGates;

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
    pool: pool::Pool,
    precision: Precision,
    /// An index into [`lookahead::Streaming::CHOICES`].
    streaming: AtomicUsize,
}

impl Engine {
    pub fn new(isa: Isa, threads: usize, precision: Precision) -> Self {
        Self { isa, pool: pool::Pool::new(threads), precision, streaming: AtomicUsize::new(0) }
    }
}
