//! Attention over the paged KV cache, as in FlashAttention: a tile of keys at a time, with an online softmax.
//!
//! The ops:
//!
//! - `paged` is causal attention: MHA, GQA, and MLA in both its absorbed and its expanded form.
//! - `sparse` attends over the rows of a `paged_cache` that a sliding window or the lightning `indexer` picks.
//! - `kv_cache` and `compressor` write to the KV cache.
//!
//! An op groups the `queries` that share a KV head, so that each cached row is read once for all of them, and cuts
//! their `context` into `split_kv` jobs for the threads. `select_kernel` then gives each split to one of three kernels:
//!
//! | Kernel | Used for | Vector lanes run over |
//! | --- | --- | --- |
//! | `few_queries` | GQA decoding | the head dimension |
//! | `mla` | absorbed MLA decoding, in int16 | the query heads |
//! | `many_queries` | prefill, expanded MLA, and absorbed MLA in `f32` | the query rows |

pub mod compressor;
mod context;
mod few_queries;
mod indexer;
mod kv_cache;
mod many_queries;
mod mla;
mod online_softmax;
pub mod paged;
pub mod paged_cache;
mod queries;
mod scratch;
mod select_kernel;
mod sparse;
mod split_kv;
