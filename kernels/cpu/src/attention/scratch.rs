//! The scratch memory of the attention kernels, which each thread keeps between calls.

use std::cell::RefCell;

use crate::runtime::scratch::Scratch;

/// One thread's buffers. Each kernel lays them out in its own way.
#[derive(Default)]
pub struct AttentionScratch {
    pub keys: Scratch,
    pub values: Scratch,
    pub queries: Scratch,
    pub accumulators: Scratch,
}

thread_local!(pub static SCRATCH: RefCell<AttentionScratch> = RefCell::default());
