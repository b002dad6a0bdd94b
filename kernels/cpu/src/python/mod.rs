//! `text_generation_kernels._native`. Its stub file lists the same signatures.

mod arguments;
mod engine;
mod packed;
mod tensor;

#[pyo3::pymodule]
mod _native {
    #[pymodule_export]
    use super::engine::{Engine, Recording, instruction_sets};
    #[pymodule_export]
    use super::packed::{Experts, Matrix, Routing, Spans};
}
