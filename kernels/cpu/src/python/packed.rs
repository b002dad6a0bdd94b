//! What Python prepares once, and hands to many ops.

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::{Expert, Scoring, Span};

#[pyclass(frozen)]
pub struct Matrix(pub crate::Matrix);

#[pymethods]
impl Matrix {
    #[getter]
    fn nbytes(&self) -> usize {
        self.0.bytes()
    }
}

/// Gate, up and down.
pub type ExpertMatrices = [Py<Matrix>; 3];

#[pyclass(frozen)]
pub struct Experts {
    pub routed: Vec<ExpertMatrices>,
    pub shared: Option<ExpertMatrices>,
    pub limit: f32,
}

#[pymethods]
impl Experts {
    #[new]
    fn new(routed: Vec<ExpertMatrices>, shared: Option<ExpertMatrices>, limit: f32) -> Self {
        Self { routed, shared, limit }
    }
}

pub fn expert([gate, up, down]: &ExpertMatrices, limit: f32) -> Expert<'_> {
    Expert { gate: &gate.get().0, up: &up.get().0, down: &down.get().0, limit }
}

#[pyclass(frozen)]
pub struct Routing(pub crate::Routing);

#[pymethods]
impl Routing {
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
        Ok(Self(crate::Routing { scoring, bias, groups, kept_groups, group_score_terms, normalize, scale }))
    }
}

#[pyclass(frozen)]
pub struct Spans(pub Vec<Span>);

#[pymethods]
impl Spans {
    #[new]
    fn new(spans: Vec<(usize, usize, Vec<usize>)>) -> Self {
        Self(spans.into_iter().map(|(start, length, blocks)| Span { start, length, blocks }).collect())
    }
}
