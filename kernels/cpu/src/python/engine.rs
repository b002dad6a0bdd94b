//! The engine as Python sees it: one method for each op, which converts the arguments and calls the kernel.
//!
//! Outputs are allocated by the caller. The kernels' own comments describe the arguments.

use std::iter::zip;

use ndarray::{Axis, Ix1, Ix2, Ix3, Ix4};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use super::arguments::{PyCompressorWeights, PyHyperConnectionGates, PyPagedCache, PyRotation, PyTopK, rope_style};
use super::errors::run_checked;
use super::graph::{Capture, Graph, Op};
use super::packed::{AttentionMetadata, PyExperts, PyPackedMatrix, PyRouting};
use super::tensor::{NumpyRow, Tensor, dispatch_dtype};
use super::unpacked::PyQuantizedMatrix;
use crate::engine::{Engine, Precision};
use crate::gemm::linear::Gemm;
use crate::gemm::quantize::Quantizer;
use crate::gemm::unpacked::UnpackedMatrix;
use crate::isa::Isa;
use crate::ops::rope::Rotation;
use crate::runtime::views::slice;

type Floats<D> = Tensor<f32, D>;
type Ids<D> = Tensor<i64, D>;

/// Returns the names of the instruction sets that this CPU has and `BENTHIC_MAX_ISA` allows, slowest first.
#[pyfunction]
pub fn instruction_sets() -> PyResult<Vec<&'static str>> {
    Ok(Isa::available().map_err(PyValueError::new_err)?.into_iter().map(Isa::name).collect())
}

/// Returns the memory that this process has taken for packed weights.
#[pyfunction]
pub fn arena_bytes() -> usize {
    crate::runtime::arena::arena_bytes()
}

/// Makes the calling thread run its ops without an engine's other threads, from now on.
#[pyfunction]
pub fn work_alone() {
    crate::runtime::pool::work_alone();
}

/// The native kernels, with their threads and their capture state.
#[pyclass(frozen, name = "Engine")]
pub struct PyEngine {
    engine: Engine,
    capture: Capture,
}

impl PyEngine {
    /// Runs `op`, and adds it to the graph if one is being captured.
    fn launch(&self, py: Python, mut op: impl Op) -> PyResult<()> {
        run_checked(py, || op(&self.engine, None))?;
        self.capture.add(op);
        Ok(())
    }
}

#[pymethods]
impl PyEngine {
    #[new]
    fn new(instruction_set: &str, threads: usize, exact: bool) -> PyResult<Self> {
        let available = Isa::available().map_err(PyValueError::new_err)?;
        let isa = available.into_iter().find(|isa| isa.name() == instruction_set).ok_or_else(|| {
            PyValueError::new_err(format!("this CPU lacks {instruction_set}, or BENTHIC_MAX_ISA rules it out"))
        })?;
        let precision = if exact { Precision::Exact } else { Precision::Rounded };
        Ok(Self { engine: Engine::new(isa, threads, precision), capture: Capture::default() })
    }

    // Packing and GEMM.

    fn pack_dense(&self, py: Python, weight: &Bound<PyAny>, bias: Option<Vec<f32>>) -> PyResult<PyPackedMatrix> {
        dispatch_dtype!(weight, |E| {
            let weight = weight.extract::<Tensor<E, Ix2>>()?;
            let unpacked = UnpackedMatrix::from(weight.view());
            run_checked(py, || PyPackedMatrix(self.engine.pack(&unpacked, bias.as_deref())))
        })
    }

    fn pack_quantized(
        &self,
        py: Python,
        weight: PyQuantizedMatrix,
        bias: Option<Vec<f32>>,
    ) -> PyResult<PyPackedMatrix> {
        run_checked(py, move || {
            PyPackedMatrix(self.engine.pack(&UnpackedMatrix::Quantized(weight.view()), bias.as_deref()))
        })
    }

    fn quantize(
        &self,
        py: Python,
        quantizer: &str,
        weight: &Bound<PyAny>,
        mut codes: Tensor<u8, Ix2>,
        mut scales: Floats<Ix2>,
    ) -> PyResult<bool> {
        let quantizer = match quantizer {
            "fp8" => Quantizer::Fp8Blocks,
            "int8" => Quantizer::Int8Groups,
            "int4" => Quantizer::Int4Groups,
            other => return Err(PyValueError::new_err(format!("there is no quantiser {other}"))),
        };
        dispatch_dtype!(weight, |E| {
            let weight = weight.extract::<Tensor<E, Ix2>>()?;
            run_checked(py, move || self.engine.quantize(quantizer, weight.view(), codes.view_mut(), scales.view_mut()))
        })
    }

    /// Multiplies `x` by each of `parts`, and writes the products side by side in `out`.
    fn linear(&self, py: Python, x: Floats<Ix2>, parts: Vec<Py<PyPackedMatrix>>, mut out: Floats<Ix2>) -> PyResult<()> {
        self.launch(py, move |engine, _| {
            let mut gemms = Vec::new();
            let mut remaining = out.view_mut();
            for PyPackedMatrix(matrix) in parts.iter().map(Py::get) {
                let (out, rest) = remaining.split_at(Axis(1), matrix.num_outputs());
                gemms.push(Gemm { x: x.view(), matrix, out });
                remaining = rest;
            }
            assert_eq!(remaining.ncols(), 0, "the output is wider than the parts");
            engine.linear(gemms)
        })
    }

    fn linear_split_k(
        &self,
        py: Python,
        x: Floats<Ix2>,
        slices: Vec<Py<PyPackedMatrix>>,
        mut out: Floats<Ix2>,
    ) -> PyResult<()> {
        self.launch(py, move |engine, _| {
            let slices: Vec<_> = slices.iter().map(|slice| &slice.get().0).collect();
            engine.linear_split_k(x.view(), &slices, out.view_mut())
        })
    }

    /// Multiplies each head of `x`, `[tokens, heads, inputs]`, by its own matrix.
    fn linear_by_head(
        &self,
        py: Python,
        x: Floats<Ix3>,
        matrices: Vec<Py<PyPackedMatrix>>,
        mut out: Floats<Ix3>,
    ) -> PyResult<()> {
        self.launch(py, move |engine, _| {
            let (x, mut out) = (x.view(), out.view_mut());
            assert_eq!([x.len_of(Axis(1)), out.len_of(Axis(1))], [matrices.len(); 2]);
            let heads = zip(x.axis_iter(Axis(1)), out.axis_iter_mut(Axis(1)));
            let gemms = zip(heads, &matrices).map(|((x, out), matrix)| Gemm { x, matrix: &matrix.get().0, out });
            engine.linear(gemms.collect())
        })
    }

    // MoE.

    fn route(
        &self,
        py: Python,
        logits: Floats<Ix2>,
        routing: Py<PyRouting>,
        given_ids: Option<Ids<Ix2>>,
        mut out: PyTopK,
    ) -> PyResult<()> {
        self.launch(py, move |engine, _| {
            let given_ids = given_ids.as_ref().map(Tensor::view);
            engine.route(logits.view(), &routing.get().0, given_ids, out.ids.view_mut(), out.weights.view_mut())
        })
    }

    fn experts(
        &self,
        py: Python,
        x: Floats<Ix2>,
        experts: Py<PyExperts>,
        topk: Option<PyTopK>,
        mut out: Floats<Ix2>,
    ) -> PyResult<()> {
        self.launch(py, move |engine, _| {
            let experts = experts.get();
            let topk = topk.as_ref().map(PyTopK::view);
            let routed = |id| experts.routed(id).expect("every expert is in memory");
            engine.experts(x.view(), topk, routed, experts.shared(), out.view_mut())
        })
    }

    /// This is never captured, because the experts that it is given change from step to step.
    fn add_experts(
        &self,
        py: Python,
        x: Floats<Ix2>,
        experts: &PyExperts,
        topk: PyTopK,
        mut out: Floats<Ix2>,
    ) -> PyResult<()> {
        run_checked(py, move || {
            self.engine.add_experts(
                x.view(),
                Some(topk.view()),
                |id| experts.routed(id),
                experts.shared(),
                out.view_mut(),
            )
        })
    }

    // Look-ups, norms, hyper-connections and RoPE.

    fn embed(&self, py: Python, ids: Ids<Ix1>, matrix: Py<PyPackedMatrix>, mut out: Floats<Ix2>) -> PyResult<()> {
        self.launch(py, move |engine, _| engine.embed(slice(ids.view()), &matrix.get().0, out.view_mut()))
    }

    fn gather_rows(&self, py: Python, ids: Ids<Ix1>, table: Ids<Ix2>, mut out: Ids<Ix2>) -> PyResult<()> {
        self.launch(py, move |engine, _| engine.gather_rows(slice(ids.view()), table.view(), out.view_mut()))
    }

    fn concat(&self, py: Python, parts: Vec<Floats<Ix3>>, mut out: Floats<Ix3>) -> PyResult<()> {
        self.launch(py, move |engine, _| {
            let parts: Vec<_> = parts.iter().map(Tensor::view).collect();
            engine.concat(&parts, out.view_mut())
        })
    }

    fn rms_norm(
        &self,
        py: Python,
        x: Floats<Ix2>,
        mut residual: Option<Floats<Ix2>>,
        weight: Floats<Ix1>,
        eps: f32,
        mut out: Floats<Ix2>,
    ) -> PyResult<()> {
        self.launch(py, move |engine, _| {
            let residual = residual.as_mut().map(Tensor::view_mut);
            engine.rms_norm(x.view(), residual, slice(weight.view()), eps, out.view_mut())
        })
    }

    fn layer_norm(
        &self,
        py: Python,
        x: Floats<Ix2>,
        weight: Floats<Ix1>,
        bias: Floats<Ix1>,
        eps: f32,
        mut out: Floats<Ix2>,
    ) -> PyResult<()> {
        self.launch(py, move |engine, _| {
            engine.layer_norm(x.view(), slice(weight.view()), slice(bias.view()), eps, out.view_mut())
        })
    }

    fn hc_pre(
        &self,
        py: Python,
        streams: Floats<Ix3>,
        logits: Floats<Ix2>,
        gates: PyHyperConnectionGates,
        mut out: Floats<Ix2>,
        mut mixing: Floats<Ix2>,
    ) -> PyResult<()> {
        self.launch(py, move |engine, _| {
            engine.hc_pre(streams.view(), logits.view(), &gates.view(), out.view_mut(), mixing.view_mut())
        })
    }

    fn hc_post(&self, py: Python, mut streams: Floats<Ix3>, y: Floats<Ix2>, mixing: Floats<Ix2>) -> PyResult<()> {
        self.launch(py, move |engine, _| engine.hc_post(streams.view_mut(), y.view(), mixing.view()))
    }

    fn rope_cos_sin(
        &self,
        py: Python,
        positions: Ids<Ix1>,
        back: i64,
        frequencies: Floats<Ix1>,
        amplitude: f32,
        mut out: [Floats<Ix2>; 2],
    ) -> PyResult<()> {
        self.launch(py, move |engine, _| {
            let [cos, sin] = out.each_mut().map(Tensor::view_mut);
            engine.rope_cos_sin(slice(positions.view()), back, slice(frequencies.view()), amplitude, cos, sin)
        })
    }

    fn apply_rope(
        &self,
        py: Python,
        mut x: Floats<Ix3>,
        cos: Floats<Ix2>,
        sin: Floats<Ix2>,
        style: &str,
    ) -> PyResult<()> {
        let style = rope_style(style);
        self.launch(py, move |engine, _| {
            engine.apply_rope(x.view_mut(), Rotation { cos: cos.view(), sin: sin.view(), style })
        })
    }

    // The KV cache and attention.

    fn write_cache(&self, py: Python, x: Floats<Ix3>, slot_mapping: Ids<Ix1>, cache: &Bound<PyAny>) -> PyResult<()> {
        dispatch_dtype!(cache, |E| {
            let mut cache = cache.extract::<Tensor<E, Ix4>>()?;
            self.launch(py, move |engine, _| engine.write_cache(x.view(), slice(slot_mapping.view()), cache.view_mut()))
        })
    }

    fn attention(
        &self,
        queries: Floats<Ix3>,
        caches: [Bound<PyAny>; 2],
        metadata: Py<AttentionMetadata>,
        scale: f32,
        window: Option<usize>,
        mut out: Floats<Ix3>,
    ) -> PyResult<()> {
        let [keys, values] = &caches;
        let py = keys.py();
        dispatch_dtype!(keys, |E| {
            let keys = keys.extract::<Tensor<E, Ix4>>()?;
            let values = values.extract::<Tensor<E, Ix4>>()?;
            self.launch(py, move |engine, replay_metadata| {
                let chunks = &replay_metadata.unwrap_or(metadata.get()).chunks;
                engine.attention(queries.view(), (keys.view(), values.view()), chunks, scale, window, out.view_mut())
            })
        })
    }

    fn compress(
        &self,
        py: Python,
        projections: &Bound<PyAny>,
        weights: PyCompressorWeights,
        rotation: PyRotation,
        entries: &Bound<PyAny>,
    ) -> PyResult<()> {
        dispatch_dtype!(projections.getattr("cache")?, |P| dispatch_dtype!(entries.getattr("cache")?, |E| {
            let projections = PyPagedCache::<P>::extract(projections)?;
            let mut entries = PyPagedCache::<E>::extract(entries)?;
            self.launch(py, move |engine, _| {
                engine.compress(projections.view(), &weights.view(), rotation.view(), entries.view_mut())
            })
        }))
    }

    fn indexer_topk(
        &self,
        py: Python,
        queries: Floats<Ix3>,
        head_weights: Floats<Ix2>,
        keys: &Bound<PyAny>,
        mut out: Tensor<i32, Ix2>,
    ) -> PyResult<()> {
        dispatch_dtype!(keys.getattr("cache")?, |E| {
            let keys = PyPagedCache::<E>::extract(keys)?;
            self.launch(py, move |engine, _| {
                engine.indexer_topk(queries.view(), head_weights.view(), keys.view(), out.view_mut())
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
        dispatch_dtype!(first.getattr("cache")?, |E| {
            let sources = sources.iter().map(PyPagedCache::<E>::extract).collect::<PyResult<Vec<_>>>()?;
            self.launch(py, move |engine, _| {
                let sources: Vec<_> = sources.iter().map(PyPagedCache::view).collect();
                let sinks = sinks.as_ref().map(|sinks| slice(sinks.view()));
                engine.sparse_attention(queries.view(), &sources, scale, sinks, out.view_mut())
            })
        })
    }

    // Sampling, which is never captured.

    fn argmax(&self, py: Python, scores: NumpyRow) -> PyResult<usize> {
        run_checked(py, || self.engine.argmax(scores.values()))
    }

    fn sample(&self, py: Python, scores: NumpyRow, temperature: f32, key: &[u8]) -> PyResult<usize> {
        run_checked(py, || self.engine.sample(scores.values(), temperature, key))
    }

    // Capture and replay.

    fn begin_capture(&self) {
        self.capture.begin()
    }

    /// Returns the graph of the ops that ran since `begin_capture`, or `None` if there were none.
    fn end_capture(&self) -> Option<Graph> {
        self.capture.end()
    }

    fn replay(&self, py: Python, graph: &Graph, metadata: &AttentionMetadata) -> PyResult<()> {
        run_checked(py, || graph.replay(&self.engine, metadata))
    }

    // Tuning and measurement.

    #[classattr]
    const NUM_PREFETCH_STRATEGIES: usize = Engine::NUM_PREFETCH_STRATEGIES;

    fn set_prefetch_strategy(&self, py: Python, index: usize) -> PyResult<()> {
        run_checked(py, || self.engine.set_prefetch_strategy(index))
    }

    fn measure_peaks(&self, py: Python) -> (f64, f64, f64) {
        let peaks = py.detach(|| self.engine.measure_peaks());
        (peaks.bytes, peaks.float_multiply_adds, peaks.int8_multiply_adds)
    }
}
