//! The conversion of a kernel's failed check into a Python exception.

use std::panic::{AssertUnwindSafe, catch_unwind};

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

/// Runs `op` without the GIL, and turns a panic into `ValueError`.
///
/// Callers can catch that, whereas PyO3's own `PanicException` is meant to end the process.
pub fn run_checked<R: Send>(py: Python, op: impl FnOnce() -> R + Send) -> PyResult<R> {
    py.detach(|| catch_unwind(AssertUnwindSafe(op))).map_err(|panic| {
        let message = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        PyValueError::new_err(message.unwrap_or("a kernel failed").to_owned())
    })
}
