//! The named tuples of the Python op interface, as owned values that a captured graph can keep.
//!
//! Each has a `view` method, which borrows it as the kernels' type of the same name.

use ndarray::{ArrayViewMut4, Ix1, Ix2, Ix4};
use pyo3::prelude::*;

use super::tensor::{Scalar, Tensor};
use crate::attention::compressor::CompressorWeights;
use crate::attention::paged_cache::{BlockTables, PagedCache, PagedCacheView};
use crate::ops::experts::TopK;
use crate::ops::hyper_connections::HyperConnectionGates;
use crate::ops::rope::{RopeStyle, Rotation};
use crate::runtime::views::slice;

#[derive(FromPyObject)]
struct PyBlockTables {
    seq_lens: Tensor<i64, Ix1>,
    table_starts: Tensor<i64, Ix1>,
    block_ids: Tensor<i64, Ix1>,
    block_size: usize,
}

impl PyBlockTables {
    fn view(&self) -> BlockTables<'_> {
        BlockTables {
            seq_lens: slice(self.seq_lens.view()),
            table_starts: slice(self.table_starts.view()),
            block_ids: slice(self.block_ids.view()),
            block_size: self.block_size,
        }
    }
}

/// Python's `PagedCache`, whose tensor holds `E`.
pub struct PyPagedCache<E> {
    cache: Tensor<E, Ix4>,
    block_tables: PyBlockTables,
    compress_ratio: usize,
    window: Option<usize>,
    topk_indices: Option<Tensor<i32, Ix2>>,
}

impl<E: Scalar> PyPagedCache<E> {
    pub fn extract(tuple: &Bound<PyAny>) -> PyResult<Self> {
        let (cache, block_tables, compress_ratio, window, topk_indices) = tuple.extract()?;
        Ok(Self { cache, block_tables, compress_ratio, window, topk_indices })
    }

    pub fn view(&self) -> PagedCacheView<'_, E> {
        PagedCache {
            cache: self.cache.view(),
            block_tables: self.block_tables.view(),
            compress_ratio: self.compress_ratio,
            window: self.window,
            topk_indices: self.topk_indices.as_ref().map(Tensor::view),
        }
    }

    /// Borrows the cache for writing, to which the window and the top-k indices do not apply.
    pub fn view_mut(&mut self) -> PagedCache<'_, ArrayViewMut4<'_, E>> {
        PagedCache {
            cache: self.cache.view_mut(),
            block_tables: self.block_tables.view(),
            compress_ratio: self.compress_ratio,
            window: None,
            topk_indices: None,
        }
    }
}

/// Python's `CompressorWeights`.
#[derive(FromPyObject)]
pub struct PyCompressorWeights {
    bias: Tensor<f32, Ix2>,
    weight: Tensor<f32, Ix1>,
    eps: f32,
}

impl PyCompressorWeights {
    pub fn view(&self) -> CompressorWeights<'_> {
        CompressorWeights { bias: self.bias.view(), weight: slice(self.weight.view()), eps: self.eps }
    }
}

/// Python's `Rotation`.
#[derive(FromPyObject)]
pub struct PyRotation {
    cos: Tensor<f32, Ix2>,
    sin: Tensor<f32, Ix2>,
    style: String,
}

impl PyRotation {
    pub fn view(&self) -> Rotation<'_> {
        Rotation { cos: self.cos.view(), sin: self.sin.view(), style: rope_style(&self.style) }
    }
}

/// Converts Python's `RopeStyle`, which is "interleaved" or "halves".
pub fn rope_style(name: &str) -> RopeStyle {
    if name == "interleaved" { RopeStyle::Interleaved } else { RopeStyle::Halves }
}

/// Python's `HyperConnectionGates`.
#[derive(FromPyObject)]
pub struct PyHyperConnectionGates {
    scale: Tensor<f32, Ix1>,
    base: Tensor<f32, Ix1>,
    norm_eps: f32,
    eps: f32,
    iterations: usize,
}

impl PyHyperConnectionGates {
    pub fn view(&self) -> HyperConnectionGates<'_> {
        let Self { norm_eps, eps, iterations, .. } = *self;
        HyperConnectionGates {
            scale: slice(self.scale.view()),
            base: slice(self.base.view()),
            norm_eps,
            eps,
            iterations,
        }
    }
}

/// Python's `TopK`.
#[derive(FromPyObject)]
pub struct PyTopK {
    pub ids: Tensor<i64, Ix2>,
    pub weights: Tensor<f32, Ix2>,
}

impl PyTopK {
    pub fn view(&self) -> TopK<'_> {
        TopK { ids: self.ids.view(), weights: self.weights.view() }
    }
}
