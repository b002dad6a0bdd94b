//! The Python extension module, `text_generation_kernels._native`. Its stub, `_native.pyi`, lists the same signatures.

mod arguments;
mod engine;
mod errors;
mod graph;
mod packed;
mod tensor;
mod unpacked;

#[pyo3::pymodule]
mod _native {
    #[pymodule_export]
    use super::engine::{PyEngine, arena_bytes, instruction_sets, work_alone};
    #[pymodule_export]
    use super::graph::Graph;
    #[pymodule_export]
    use super::packed::{AttentionMetadata, PyExperts, PyPackedMatrix, PyRouting};
    #[pymodule_export]
    use super::unpacked::{PyBitField, PyCodebook};
}
