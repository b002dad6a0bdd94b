//! The named tuples of the op interface, as tensors that a recording can keep.

use ndarray::{ArrayViewMut4, Ix1, Ix2, Ix4};
use pyo3::prelude::*;

use super::tensor::{Scalar, Tensor};
use crate::RowsView;
use crate::runtime::views::slice;

#[derive(FromPyObject)]
struct Places {
    seq_lens: Tensor<i64, Ix1>,
    table_starts: Tensor<i64, Ix1>,
    block_ids: Tensor<i64, Ix1>,
    block_size: usize,
}

impl Places {
    fn view(&self) -> crate::Places<'_> {
        let [ends, firsts, blocks] =
            [&self.seq_lens, &self.table_starts, &self.block_ids].map(|tensor| slice(tensor.view()));
        crate::Places { ends, firsts, blocks, block_size: self.block_size }
    }
}

pub struct Rows<E> {
    cache: Tensor<E, Ix4>,
    places: Places,
    stride: usize,
    window: Option<usize>,
    chosen: Option<Tensor<i32, Ix2>>,
}

impl<E: Scalar> Rows<E> {
    pub fn new(rows: &Bound<PyAny>) -> PyResult<Self> {
        let (cache, places, stride, window, chosen) = rows.extract()?;
        Ok(Self { cache, places, stride, window, chosen })
    }

    pub fn view(&self) -> RowsView<'_, E> {
        let Self { cache, places, stride, window, chosen } = self;
        let chosen = chosen.as_ref().map(Tensor::view);
        crate::Rows { cache: cache.view(), places: places.view(), stride: *stride, window: *window, chosen }
    }

    pub fn view_mut(&mut self) -> crate::Rows<'_, ArrayViewMut4<'_, E>> {
        let Self { cache, places, stride, .. } = self;
        crate::Rows { cache: cache.view_mut(), places: places.view(), stride: *stride, window: None, chosen: None }
    }
}

#[derive(FromPyObject)]
pub struct Pooling {
    bias: Tensor<f32, Ix2>,
    weight: Tensor<f32, Ix1>,
    eps: f32,
}

#[derive(FromPyObject)]
pub struct Rotation {
    cos: Tensor<f32, Ix2>,
    sin: Tensor<f32, Ix2>,
    style: String,
}

impl Pooling {
    pub fn view<'a>(&'a self, rotation: &'a Rotation) -> crate::Pooling<'a> {
        crate::Pooling {
            bias: self.bias.view(),
            gain: slice(self.weight.view()),
            eps: self.eps,
            cos: rotation.cos.view(),
            sin: rotation.sin.view(),
            pairing: if rotation.style == "interleaved" { crate::Pairing::Adjacent } else { crate::Pairing::Halves },
        }
    }
}

#[derive(FromPyObject)]
pub struct StreamGates {
    scale: Tensor<f32, Ix1>,
    base: Tensor<f32, Ix1>,
    norm_eps: f32,
    eps: f32,
    iterations: usize,
}

impl StreamGates {
    pub fn view(&self) -> crate::StreamGates<'_> {
        let Self { norm_eps, eps, iterations, .. } = *self;
        crate::StreamGates { scale: slice(self.scale.view()), base: slice(self.base.view()), norm_eps, eps, iterations }
    }
}
