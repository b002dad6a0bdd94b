//! GEMM and GEMV over packed weights: out = x × Wᵀ, where x is `[M, K]` activations and W is `[N, K]` weights.
//!
//! # Blocking
//!
//! W is packed once, at load time. It is cut into *panels* of NR = 32 outputs, and each panel into *blocks* of
//! `K_BLOCK` = 32 inputs, padded with zeros. A panel's blocks follow each other in memory, and so do the panels.
//!
//! ```text
//!            K inputs →                               NR outputs →
//!          ┌─────────┬─────────┬───┐               ┌──────────┬──────────┐
//! panel 0  │ block 0 │ block 1 │ … │      row 0    │ 16 lanes │ 16 lanes │   the micro-kernel's tile:
//!          ├─────────┼─────────┼───┤      …        │          │          │   MR × 2 vectors of sums,
//! panel 1  │ block 0 │ block 1 │ … │      row MR-1 │          │          │   held in registers
//!          └─────────┴─────────┴───┘               └──────────┴──────────┘
//! ```
//!
//! The micro-kernel computes an MR × NR tile of the output. For each input it loads two vectors of weights, and
//! multiplies them by one broadcast activation of each row. The outputs lie across the vector lanes, so no horizontal
//! sums are needed. MR is 6 with AVX-512, and 2 otherwise.
//!
//! # One block's bytes
//!
//! A block of 8-bit codes is 16 vectors of 64 bytes. Each lane holds four consecutive inputs of one output, which is
//! the operand of an int8 dot-product instruction. With `n:k` for output n and input k:
//!
//! ```text
//!             lane 0            lane 1           lane 15
//! vector 0  │ 0:0 0:1 0:2 0:3 │ 1:0 … 1:3    │ … │ 15:0 … 15:3   │
//! vector 1  │ 16:0 … 16:3     │ 17:0 … 17:3  │ … │ 31:0 … 31:3   │
//! vector 2  │ 0:4 … 0:7       │ 1:4 … 1:7    │ … │ 15:4 … 15:7   │
//! …
//! vector 15 │ 16:28 … 16:31   │ 17:28 … 17:31│ … │ 31:28 … 31:31 │
//! ```
//!
//! Narrower codes share bytes: with 4 bits, vector 1 is in the high nibbles of vector 0, and a block takes 8 vectors.
//! A dense block is simply the NR weights of input 0, then those of input 1, and so on. Vectors are stored striped (see
//! `runtime::stripes`), and scales and zero points are stored apart from the codes.
//!
//! # Where things are
//!
//! - `pack` turns an `unpacked` matrix into a packed `matrix`, whose dimensions are in `block` and `k_layout`. A
//!   `quantized` one has `scales`, each level in a `scale_storage`, and either `scalar_codes` or indices into a
//!   `codebook`. `codes` has the bit packing of scalar codes.
//! - `bit_field` reads the values of an unpacked matrix where a checkpoint has them, and `quantize` rounds float weights.
//! - `linear` is the op. It packs the `activations`, as `f32` or `int8`, and divides the panels among the threads.
//! - `driver` computes one `panel_product` at a time, with `gemv` for a few rows and the `microkernel` for more.

pub mod activations;
pub mod bit_field;
pub mod block;
pub mod codebook;
pub mod codes;
pub mod driver;
mod fp8;
mod gemv;
mod int8;
mod k_layout;
pub mod linear;
pub mod matrix;
mod microkernel;
mod pack;
pub mod panel_product;
pub mod quantize;
mod quantized;
mod scalar_codes;
mod scale_packing;
mod scale_storage;
mod scales;
pub mod unpacked;
