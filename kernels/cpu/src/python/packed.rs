//! The packed objects that Python builds once, and then passes to many ops.

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::attention::paged::Chunk;
use crate::gemm::matrix::PackedMatrix;
use crate::ops::experts::Expert;
use crate::ops::routing::{Routing, Scoring};

/// A weight matrix that is packed for GEMM.
#[pyclass(frozen, name = "PackedMatrix")]
pub struct PyPackedMatrix(pub PackedMatrix);

#[pymethods]
impl PyPackedMatrix {
    #[getter]
    fn nbytes(&self) -> usize {
        self.0.num_bytes()
    }

    #[getter]
    fn has_finite_scales(&self) -> bool {
        self.0.has_finite_scales()
    }
}

/// An expert's gate, up and down projections.
type Projections = [Py<PyPackedMatrix>; 3];

/// The experts of one MoE layer. A routed expert that is not in memory is `None`.
#[pyclass(frozen, name = "Experts")]
pub struct PyExperts {
    routed: Vec<Option<Projections>>,
    shared: Option<Projections>,
    swiglu_limit: f32,
}

#[pymethods]
impl PyExperts {
    #[new]
    fn new(routed: Vec<Option<Projections>>, shared: Option<Projections>, swiglu_limit: f32) -> Self {
        Self { routed, shared, swiglu_limit }
    }
}

impl PyExperts {
    pub fn routed(&self, id: usize) -> Option<Expert<'_>> {
        self.routed.get(id)?.as_ref().map(|projections| self.expert(projections))
    }

    pub fn shared(&self) -> Option<Expert<'_>> {
        self.shared.as_ref().map(|projections| self.expert(projections))
    }

    fn expert<'a>(&self, [gate, up, down]: &'a Projections) -> Expert<'a> {
        Expert { gate: &gate.get().0, up: &up.get().0, down: &down.get().0, swiglu_limit: self.swiglu_limit }
    }
}

/// The routing rule of one MoE layer.
#[pyclass(frozen, name = "Routing")]
pub struct PyRouting(pub Routing);

#[pymethods]
impl PyRouting {
    #[new]
    fn new(
        scoring: &str,
        bias: Option<Vec<f32>>,
        groups: usize,
        kept_groups: usize,
        group_score_terms: usize,
        normalize: bool,
        scale: f32,
    ) -> PyResult<Self> {
        let scoring = match scoring {
            "softmax" => Scoring::Softmax,
            "sigmoid" => Scoring::Sigmoid,
            "sqrtsoftplus" => Scoring::SqrtSoftplus,
            other => return Err(PyValueError::new_err(format!("there is no scoring {other}"))),
        };
        Ok(Self(Routing { scoring, bias, groups, kept_groups, group_score_terms, normalize, scale }))
    }
}

/// The attention metadata of one step: its chunks, which every layer shares.
#[pyclass(frozen)]
pub struct AttentionMetadata {
    pub chunks: Vec<Chunk>,
}

#[pymethods]
impl AttentionMetadata {
    #[new]
    fn new(chunks: Vec<(usize, usize, Vec<usize>)>) -> Self {
        let to_chunk = |(start, length, block_table)| Chunk { start, length, block_table };
        Self { chunks: chunks.into_iter().map(to_chunk).collect() }
    }
}
