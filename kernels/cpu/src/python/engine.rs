//! The ops as Python calls them, and recording them to be replayed without it.

use std::iter::zip;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Mutex;

use half::{bf16, f16};
use ndarray::{Axis, Ix1, Ix2, Ix3, Ix4};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use super::arguments::{Pooling, Rotation, Rows, StreamGates};
use super::packed::{Experts, Matrix, Routing, Spans, expert};
use super::tensor::{Row, Scalar, Tensor};
use crate::runtime::views::slice;
use crate::{Encoding, Isa, Pairing, Precision, Product, Quantized, Source};

#[pyfunction]
pub fn instruction_sets() -> PyResult<Vec<&'static str>> {
    Ok(Isa::available().map_err(PyValueError::new_err)?.into_iter().map(Isa::name).collect())
}

/// Evaluates `$body` with `$element` as the float type of `$tensor`.
macro_rules! by_element {
    ($tensor:expr, |$element:ident| $body:expr) => {{
        let tensor = &$tensor;
        let py = tensor.py();
        let dtype = tensor.getattr(pyo3::intern!(py, "dtype"))?;
        if dtype.is(<bf16 as Scalar>::dtype(py)?) {
            type $element = bf16;
            $body
        } else if dtype.is(<f16 as Scalar>::dtype(py)?) {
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

type Floats<D> = Tensor<f32, D>;
/// Expert ids and their weights.
type Choice = (Tensor<i64, Ix2>, Floats<Ix2>);
/// A call with its arguments. When it is replayed, it gets the spans of the new step.
type Op = Box<dyn FnMut(&crate::Engine, Option<&Spans>) + Send>;

#[pyclass(frozen)]
pub struct Recording(Mutex<Vec<Op>>);

#[pyclass(frozen)]
pub struct Engine {
    kernels: crate::Engine,
    recorded: Mutex<Option<Vec<Op>>>,
}

#[pymethods]
impl Engine {
    #[new]
    fn new(instruction_set: &str, threads: usize, exact: bool) -> PyResult<Self> {
        let available = Isa::available().map_err(PyValueError::new_err)?;
        let isa = available.into_iter().find(|isa| isa.name() == instruction_set).ok_or_else(|| {
            PyValueError::new_err(format!("this CPU lacks {instruction_set}, or BENTHIC_MAX_ISA rules it out"))
        })?;
        let precision = if exact { Precision::Exact } else { Precision::Rounded };
        Ok(Self { kernels: crate::Engine::new(isa, threads, precision), recorded: Mutex::default() })
    }

    fn pack_dense(&self, py: Python, weight: &Bound<PyAny>, bias: Option<Vec<f32>>) -> PyResult<Matrix> {
        by_element!(weight, |E| {
            let weight = weight.extract::<Tensor<E, Ix2>>()?;
            let source = Source::from(weight.view());
            run(py, || Matrix(self.kernels.pack(&source, bias.as_deref())))
        })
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
        is_embedding: bool,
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
            zeros: zeros.as_ref().map(Tensor::view),
            is_embedding,
        };
        run(py, || Matrix(self.kernels.pack(&Source::Quantized(weight), bias.as_deref())))
    }

    fn embed(&self, py: Python, ids: Tensor<i64, Ix1>, matrix: Py<Matrix>, mut out: Floats<Ix2>) -> PyResult<()> {
        self.submit(py, move |engine, _| engine.embed(slice(ids.view()), &matrix.get().0, out.view_mut()))
    }

    fn look_up(
        &self,
        py: Python,
        ids: Tensor<i64, Ix1>,
        table: Tensor<i64, Ix2>,
        mut out: Tensor<i64, Ix2>,
    ) -> PyResult<()> {
        self.submit(py, move |engine, _| engine.look_up(slice(ids.view()), table.view(), out.view_mut()))
    }

    fn join(&self, py: Python, parts: Vec<Floats<Ix3>>, mut out: Floats<Ix3>) -> PyResult<()> {
        self.submit(py, move |engine, _| {
            engine.join(&parts.iter().map(Tensor::view).collect::<Vec<_>>(), out.view_mut())
        })
    }

    /// The parts' outputs lie side by side in `out`.
    fn linear(&self, py: Python, x: Floats<Ix2>, parts: Vec<Py<Matrix>>, mut out: Floats<Ix2>) -> PyResult<()> {
        self.submit(py, move |engine, _| {
            let (mut products, mut rest) = (Vec::new(), out.view_mut());
            for Matrix(matrix) in parts.iter().map(Py::get) {
                let out;
                (out, rest) = rest.split_at(Axis(1), matrix.outputs());
                products.push(Product { x: x.view(), matrix, out });
            }
            assert_eq!(rest.ncols(), 0, "the output is wider than the parts");
            engine.linear(products)
        })
    }

    fn linear_in_slices(
        &self,
        py: Python,
        x: Floats<Ix2>,
        slices: Vec<Py<Matrix>>,
        mut out: Floats<Ix2>,
    ) -> PyResult<()> {
        self.submit(py, move |engine, _| {
            let slices: Vec<_> = slices.iter().map(|slice| &slice.get().0).collect();
            engine.linear_in_slices(x.view(), &slices, out.view_mut())
        })
    }

    fn linear_by_head(&self, py: Python, x: Floats<Ix3>, heads: Vec<Py<Matrix>>, mut out: Floats<Ix3>) -> PyResult<()> {
        self.submit(py, move |engine, _| {
            let (x, mut out) = (x.view(), out.view_mut());
            assert_eq!((x.dim().1, out.dim().1), (heads.len(), heads.len()));
            let views = zip(x.axis_iter(Axis(1)), out.axis_iter_mut(Axis(1)));
            engine
                .linear(zip(views, &heads).map(|((x, out), head)| Product { x, matrix: &head.get().0, out }).collect())
        })
    }

    fn route(
        &self,
        py: Python,
        logits: Floats<Ix2>,
        routing: Py<Routing>,
        given: Option<Tensor<i64, Ix2>>,
        choice: Choice,
    ) -> PyResult<()> {
        let (mut ids, mut weights) = choice;
        self.submit(py, move |engine, _| {
            engine.route(
                logits.view(),
                &routing.get().0,
                given.as_ref().map(Tensor::view),
                ids.view_mut(),
                weights.view_mut(),
            )
        })
    }

    fn experts(
        &self,
        py: Python,
        x: Floats<Ix2>,
        experts: Py<Experts>,
        choice: Option<Choice>,
        mut out: Floats<Ix2>,
    ) -> PyResult<()> {
        self.submit(py, move |engine, _| {
            let Experts { routed, shared, limit } = experts.get();
            let shared = shared.as_ref().map(|shared| expert(shared, *limit));
            let choice = choice.as_ref().map(|(ids, weights)| (ids.view(), weights.view()));
            engine.experts(x.view(), choice, |id| expert(&routed[id], *limit), shared, out.view_mut())
        })
    }

    fn best(&self, py: Python, scores: Row) -> PyResult<usize> {
        run(py, || self.kernels.best(scores.values()))
    }

    fn draw(&self, py: Python, scores: Row, temperature: f32, key: &[u8]) -> PyResult<usize> {
        run(py, || self.kernels.draw(scores.values(), temperature, key))
    }

    fn rms_norm(
        &self,
        py: Python,
        x: Floats<Ix2>,
        mut residual: Option<Floats<Ix2>>,
        gain: Floats<Ix1>,
        eps: f32,
        mut out: Floats<Ix2>,
    ) -> PyResult<()> {
        self.submit(py, move |engine, _| {
            engine.rms_norm(x.view(), residual.as_mut().map(Tensor::view_mut), slice(gain.view()), eps, out.view_mut())
        })
    }

    fn layer_norm(
        &self,
        py: Python,
        x: Floats<Ix2>,
        gain: Floats<Ix1>,
        bias: Floats<Ix1>,
        eps: f32,
        mut out: Floats<Ix2>,
    ) -> PyResult<()> {
        self.submit(py, move |engine, _| {
            engine.layer_norm(x.view(), slice(gain.view()), slice(bias.view()), eps, out.view_mut())
        })
    }

    fn read_streams(
        &self,
        py: Python,
        streams: Floats<Ix3>,
        logits: Floats<Ix2>,
        gates: StreamGates,
        mut out: Floats<Ix2>,
        mut mixing: Floats<Ix2>,
    ) -> PyResult<()> {
        self.submit(py, move |engine, _| {
            engine.read_streams(streams.view(), logits.view(), &gates.view(), out.view_mut(), mixing.view_mut())
        })
    }

    fn write_streams(&self, py: Python, mut streams: Floats<Ix3>, y: Floats<Ix2>, mixing: Floats<Ix2>) -> PyResult<()> {
        self.submit(py, move |engine, _| engine.write_streams(streams.view_mut(), y.view(), mixing.view()))
    }

    fn angles(
        &self,
        py: Python,
        positions: Tensor<i64, Ix1>,
        back: i64,
        frequencies: Floats<Ix1>,
        amplitude: f32,
        mut out: [Floats<Ix2>; 2],
    ) -> PyResult<()> {
        self.submit(py, move |engine, _| {
            let [cos, sin] = out.each_mut().map(Tensor::view_mut);
            engine.angles(slice(positions.view()), back, slice(frequencies.view()), amplitude, cos, sin)
        })
    }

    fn rotate(
        &self,
        py: Python,
        mut x: Floats<Ix3>,
        cos: Floats<Ix2>,
        sin: Floats<Ix2>,
        adjacent: bool,
    ) -> PyResult<()> {
        let pairing = if adjacent { Pairing::Adjacent } else { Pairing::Halves };
        self.submit(py, move |engine, _| engine.rotate(x.view_mut(), cos.view(), sin.view(), pairing))
    }

    fn write_cache(&self, py: Python, x: Floats<Ix3>, slots: Tensor<i64, Ix1>, cache: &Bound<PyAny>) -> PyResult<()> {
        by_element!(cache, |E| {
            let mut cache = cache.extract::<Tensor<E, Ix4>>()?;
            self.submit(py, move |engine, _| engine.write_cache(x.view(), slice(slots.view()), cache.view_mut()))
        })
    }

    fn attention(
        &self,
        queries: Floats<Ix3>,
        caches: [Bound<PyAny>; 2],
        spans: Py<Spans>,
        scale: f32,
        window: Option<usize>,
        mut out: Floats<Ix3>,
    ) -> PyResult<()> {
        by_element!(caches[0], |E| {
            let (keys, values): (Tensor<E, Ix4>, Tensor<E, Ix4>) = (caches[0].extract()?, caches[1].extract()?);
            self.submit(caches[0].py(), move |engine, replayed| {
                let spans = &replayed.unwrap_or(spans.get()).0;
                engine.attention(queries.view(), (keys.view(), values.view()), spans, scale, window, out.view_mut())
            })
        })
    }

    fn compress(
        &self,
        py: Python,
        projections: &Bound<PyAny>,
        pooling: Pooling,
        rotation: Rotation,
        entries: &Bound<PyAny>,
    ) -> PyResult<()> {
        by_element!(projections.getattr("cache")?, |P| by_element!(entries.getattr("cache")?, |E| {
            let (projections, mut entries) = (Rows::<P>::new(projections)?, Rows::<E>::new(entries)?);
            self.submit(py, move |engine, _| {
                engine.compress(projections.view(), &pooling.view(&rotation), entries.view_mut())
            })
        }))
    }

    fn select_rows(
        &self,
        py: Python,
        queries: Floats<Ix3>,
        weights: Floats<Ix2>,
        keys: &Bound<PyAny>,
        mut chosen: Tensor<i32, Ix2>,
    ) -> PyResult<()> {
        by_element!(keys.getattr("cache")?, |E| {
            let keys = Rows::<E>::new(keys)?;
            self.submit(py, move |engine, _| {
                engine.select_rows(queries.view(), weights.view(), keys.view(), chosen.view_mut())
            })
        })
    }

    fn sparse_attention(
        &self,
        py: Python,
        queries: Floats<Ix3>,
        sources: Vec<Bound<PyAny>>,
        scale: f32,
        sinks: Option<Floats<Ix1>>,
        mut out: Floats<Ix3>,
    ) -> PyResult<()> {
        let first = sources.first().ok_or_else(|| PyValueError::new_err("attention needs a source"))?;
        by_element!(first.getattr("cache")?, |E| {
            let sources = sources.iter().map(Rows::<E>::new).collect::<PyResult<Vec<_>>>()?;
            self.submit(py, move |engine, _| {
                let sources: Vec<_> = sources.iter().map(Rows::view).collect();
                let sinks = sinks.as_ref().map(|sinks| slice(sinks.view()));
                engine.sparse_attention(queries.view(), &sources, scale, sinks, out.view_mut())
            })
        })
    }

    #[classattr]
    const STREAMINGS: usize = crate::Engine::STREAMINGS;

    fn choose_streaming(&self, py: Python, index: usize) -> PyResult<()> {
        run(py, || self.kernels.choose_streaming(index))
    }

    fn measure_peaks(&self, py: Python) -> (f64, f64, f64) {
        let peaks = py.detach(|| self.kernels.measure_peaks());
        (peaks.bytes, peaks.float_multiply_adds, peaks.int8_multiply_adds)
    }

    /// Returns the ops since the last call if it asked to `record`, and then starts afresh.
    fn cut_recording(&self, record: bool) -> Option<Recording> {
        let recorded = std::mem::replace(&mut *self.recorded.lock().unwrap(), record.then(Vec::new));
        recorded.filter(|ops| !ops.is_empty()).map(|ops| Recording(Mutex::new(ops)))
    }

    /// Runs the ops again on the same tensors, attending over `spans`.
    fn replay(&self, py: Python, recording: &Recording, spans: &Spans) -> PyResult<()> {
        run(py, || recording.0.lock().unwrap().iter_mut().for_each(|op| op(&self.kernels, Some(spans))))
    }
}

impl Engine {
    fn submit(&self, py: Python, mut op: impl FnMut(&crate::Engine, Option<&Spans>) + Send + 'static) -> PyResult<()> {
        run(py, || op(&self.kernels, None))?;
        if let Some(recorded) = &mut *self.recorded.lock().unwrap() {
            recorded.push(Box::new(op));
        }
        Ok(())
    }
}
