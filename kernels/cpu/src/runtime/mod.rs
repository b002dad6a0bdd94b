//! The threads and the memory that the kernels run on. Nothing here knows of any op.

pub mod arena;
pub mod pool;
pub mod prefetch;
pub mod scratch;
pub mod stripes;
pub mod views;
