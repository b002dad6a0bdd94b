//! `text_generation_kernels._native`. Its stub file lists the same signatures.

mod tensor;

use std::iter::zip;
use std::panic::{AssertUnwindSafe, catch_unwind};

use half::{bf16, f16};
use ndarray::{Axis, Ix1, Ix2, Ix3, Ix4};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use self::tensor::Tensor;
use crate::views::slice;
use crate::{Encoding, Expert, Isa, Pairing, Precision, Product, Quantized, Scoring, Source, Span};

#[pymodule]
mod _native {
    #[pymodule_export]
    use super::{Engine, Experts, Matrix, Routing, Spans, instruction_sets};
}

#[pyfunction]
fn instruction_sets() -> Vec<&'static str> {
    Isa::available().into_iter().map(Isa::name).collect()
}

#[pyclass(frozen)]
struct Matrix(crate::Matrix);

/// Gate, up and down.
type ExpertMatrices = [Py<Matrix>; 3];

#[pyclass(frozen)]
struct Experts {
    routed: Vec<ExpertMatrices>,
    shared: Option<ExpertMatrices>,
}

#[pymethods]
impl Experts {
    #[new]
    fn new(routed: Vec<ExpertMatrices>, shared: Option<ExpertMatrices>) -> Self {
        Self { routed, shared }
    }
}

fn expert([gate, up, down]: &ExpertMatrices) -> Expert<'_> {
    Expert { gate: &gate.get().0, up: &up.get().0, down: &down.get().0 }
}

#[pyclass(frozen)]
struct Routing(crate::Routing);

#[pymethods]
impl Routing {
    #[new]
    fn new(
        sigmoid: bool,
        bias: Option<Vec<f32>>,
        groups: usize,
        kept_groups: usize,
        group_score_terms: usize,
        normalize: bool,
        scale: f32,
    ) -> Self {
        let scoring = if sigmoid { Scoring::Sigmoid } else { Scoring::Softmax };
        Self(crate::Routing { scoring, bias, groups, kept_groups, group_score_terms, normalize, scale })
    }
}

#[pyclass(frozen)]
struct Spans(Vec<Span>);

#[pymethods]
impl Spans {
    #[new]
    fn new(spans: Vec<(usize, usize, Vec<usize>)>) -> Self {
        Self(spans.into_iter().map(|(start, length, blocks)| Span { start, length, blocks }).collect())
    }
}

/// Evaluates `$body` with `$element` as the float type of `$tensor`.
macro_rules! by_element {
    ($tensor:expr, |$element:ident| $body:expr) => {{
        let py = $tensor.py();
        let dtype = $tensor.getattr(pyo3::intern!(py, "dtype"))?;
        if dtype.is(<bf16 as tensor::Scalar>::dtype(py)?) {
            type $element = bf16;
            $body
        } else if dtype.is(<f16 as tensor::Scalar>::dtype(py)?) {
            type $element = f16;
            $body
        } else {
            type $element = f32;
            $body
        }
    }};
}

/// Runs an op without the GIL. A failed check becomes `ValueError`, which callers can catch,
/// whereas PyO3 would raise an exception that is meant to end the process.
fn run<R: Send>(py: Python, op: impl FnOnce() -> R + Send) -> PyResult<R> {
    py.detach(|| catch_unwind(AssertUnwindSafe(op))).map_err(|panic| {
        let message = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        PyValueError::new_err(message.unwrap_or("a kernel failed").to_owned())
    })
}

type Floats<'a, D> = Tensor<'a, f32, D>;

#[pyclass(frozen)]
struct Engine(crate::Engine);

#[pymethods]
impl Engine {
    #[new]
    fn new(instruction_set: &str, threads: usize, exact: bool) -> PyResult<Self> {
        let isa = Isa::available().into_iter().find(|isa| isa.name() == instruction_set);
        let isa = isa.ok_or_else(|| PyValueError::new_err(format!("this CPU lacks {instruction_set}")))?;
        Ok(Self(crate::Engine::new(isa, threads, if exact { Precision::Exact } else { Precision::Rounded })))
    }

    fn pack_dense(&self, py: Python, weight: &Bound<PyAny>, bias: Option<Vec<f32>>) -> PyResult<Matrix> {
        let source = (weight.extract().map(Tensor::view).map(Source::Bf16))
            .or_else(|_| weight.extract().map(Tensor::view).map(Source::F16))
            .or_else(|_| weight.extract().map(Tensor::view).map(Source::F32))?;
        run(py, || Matrix(self.0.pack(&source, bias.as_deref())))
    }

    #[expect(clippy::too_many_arguments, reason = "they are the fields of `Quantized`")]
    fn pack_quantized(
        &self,
        py: Python,
        encoding: &str,
        codes: Tensor<u8, Ix2>,
        groups: Tensor<u32, Ix1>,
        scales: Floats<Ix2>,
        factors: Option<Vec<f32>>,
        zeros: Option<Tensor<i8, Ix2>>,
        bias: Option<Vec<f32>>,
    ) -> PyResult<Matrix> {
        let weight = Quantized {
            encoding: match encoding {
                "integer" => Encoding::Integer,
                "e4m3" => Encoding::E4M3,
                "e5m2" => Encoding::E5M2,
                "e2m1" => Encoding::E2M1,
                other => return Err(PyValueError::new_err(format!("there is no encoding {other}"))),
            },
            codes: codes.view(),
            groups: slice(groups.view()),
            scales: scales.view(),
            factors: factors.as_deref(),
            zeros: zeros.map(Tensor::view),
        };
        run(py, || Matrix(self.0.pack(&Source::Quantized(weight), bias.as_deref())))
    }

    fn embed(&self, py: Python, ids: Tensor<i64, Ix1>, matrix: &Matrix, out: Floats<Ix2>) -> PyResult<()> {
        let (ids, out) = (ids.view(), out.view_mut()?);
        run(py, || self.0.embed(slice(ids), &matrix.0, out))
    }

    /// The parts' outputs lie side by side in `out`.
    fn linear(&self, py: Python, x: Floats<Ix2>, parts: Vec<Py<Matrix>>, out: Floats<Ix2>) -> PyResult<()> {
        let (x, mut out) = (x.view(), out.view_mut()?);
        run(py, || {
            let mut products = Vec::new();
            for Matrix(matrix) in parts.iter().map(Py::get) {
                let own;
                (own, out) = out.split_at(Axis(1), matrix.outputs());
                products.push(Product { x, matrix, out: own });
            }
            assert_eq!(out.ncols(), 0, "the output is wider than the parts");
            self.0.linear(products)
        })
    }

    fn linear_by_head(&self, py: Python, x: Floats<Ix3>, heads: Vec<Py<Matrix>>, out: Floats<Ix3>) -> PyResult<()> {
        let (x, mut out) = (x.view(), out.view_mut()?);
        run(py, || {
            assert_eq!((x.dim().1, out.dim().1), (heads.len(), heads.len()));
            let views = zip(x.axis_iter(Axis(1)), out.axis_iter_mut(Axis(1)));
            self.0
                .linear(zip(views, &heads).map(|((x, out), head)| Product { x, matrix: &head.get().0, out }).collect())
        })
    }

    fn route(
        &self,
        py: Python,
        logits: Floats<Ix2>,
        routing: &Routing,
        ids: Tensor<i64, Ix2>,
        weights: Floats<Ix2>,
    ) -> PyResult<()> {
        let (logits, ids, weights) = (logits.view(), ids.view_mut()?, weights.view_mut()?);
        run(py, || self.0.route(logits, &routing.0, ids, weights))
    }

    fn experts(
        &self,
        py: Python,
        x: Floats<Ix2>,
        experts: &Experts,
        choice: Option<(Bound<PyAny>, Bound<PyAny>)>,
        out: Floats<Ix2>,
    ) -> PyResult<()> {
        let (x, out) = (x.view(), out.view_mut()?);
        let choice = match &choice {
            Some((ids, weights)) => {
                Some((ids.extract::<Tensor<_, _>>()?.view(), weights.extract::<Tensor<_, _>>()?.view()))
            }
            None => None,
        };
        let shared = experts.shared.as_ref().map(expert);
        run(py, || self.0.experts(x, choice, |id| expert(&experts.routed[id]), shared, out))
    }

    fn rms_norm(
        &self,
        py: Python,
        x: Floats<Ix2>,
        residual: Option<Floats<Ix2>>,
        gain: Floats<Ix1>,
        eps: f32,
        out: Floats<Ix2>,
    ) -> PyResult<()> {
        let (x, residual, gain, out) =
            (x.view(), residual.map(Tensor::view_mut).transpose()?, gain.view(), out.view_mut()?);
        run(py, || self.0.rms_norm(x, residual, slice(gain), eps, out))
    }

    fn rotate(&self, py: Python, x: Floats<Ix3>, cos: Floats<Ix2>, sin: Floats<Ix2>, adjacent: bool) -> PyResult<()> {
        let (x, cos, sin) = (x.view_mut()?, cos.view(), sin.view());
        run(py, || self.0.rotate(x, cos, sin, if adjacent { Pairing::Adjacent } else { Pairing::Halves }))
    }

    fn write_cache(&self, py: Python, x: Floats<Ix3>, slots: Tensor<i64, Ix1>, cache: &Bound<PyAny>) -> PyResult<()> {
        let (x, slots) = (x.view(), slots.view());
        by_element!(cache, |E| {
            let cache = cache.extract::<Tensor<E, Ix4>>()?.view_mut()?;
            run(py, || self.0.write_cache(x, slice(slots), cache))
        })
    }

    fn attention(
        &self,
        queries: Floats<Ix3>,
        caches: [Bound<PyAny>; 2],
        spans: &Spans,
        scale: f32,
        window: Option<usize>,
        out: Floats<Ix3>,
    ) -> PyResult<()> {
        let (queries, out) = (queries.view(), out.view_mut()?);
        let [keys, values] = &caches;
        by_element!(keys, |E| {
            let cache = (keys.extract::<Tensor<E, Ix4>>()?.view(), values.extract::<Tensor<E, Ix4>>()?.view());
            run(keys.py(), || self.0.attention(queries, cache, &spans.0, scale, window, out))
        })
    }
}
