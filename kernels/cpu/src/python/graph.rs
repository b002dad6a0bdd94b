//! Capture and replay of native ops, the CPU's counterpart of a CUDA graph.

use std::sync::Mutex;

use pyo3::prelude::*;

use super::packed::AttentionMetadata;
use crate::engine::Engine;

/// A call of an op, which owns its arguments. In a replay it is also given the new step's attention metadata.
pub trait Op: FnMut(&Engine, Option<&AttentionMetadata>) + Send + 'static {}

impl<F: FnMut(&Engine, Option<&AttentionMetadata>) + Send + 'static> Op for F {}

/// A captured graph: a sequence of ops that can be run again without Python.
#[pyclass(frozen)]
pub struct Graph(Mutex<Vec<Box<dyn Op>>>);

impl Graph {
    /// Runs the ops again on the same tensors, with attention over `metadata`.
    pub fn replay(&self, engine: &Engine, metadata: &AttentionMetadata) {
        for op in self.0.lock().unwrap().iter_mut() {
            op(engine, Some(metadata));
        }
    }
}

/// An engine's capture state: the ops that have run since the capture began, or `None` outside a capture.
#[derive(Default)]
pub struct Capture(Mutex<Option<Vec<Box<dyn Op>>>>);

impl Capture {
    pub fn begin(&self) {
        *self.0.lock().unwrap() = Some(Vec::new());
    }

    /// Keeps `op` if a capture is in progress.
    pub fn add(&self, op: impl Op) {
        if let Some(ops) = &mut *self.0.lock().unwrap() {
            ops.push(Box::new(op));
        }
    }

    /// Ends the capture, and returns its graph unless no op ran.
    pub fn end(&self) -> Option<Graph> {
        let ops = self.0.lock().unwrap().take();
        ops.filter(|ops| !ops.is_empty()).map(|ops| Graph(Mutex::new(ops)))
    }
}
