//! Helpers for array views: their rows as slices, and how many rows make one task for a thread.

use ndarray::{ArrayView1, ArrayViewMut1};

const NOT_CONTIGUOUS: &str = "the last axis must be contiguous";

/// The number of values that a task of an element-wise op must cover to be worth handing to a thread.
const VALUES_PER_TASK: usize = 1 << 15;

#[inline(always)]
pub fn slice<T>(row: ArrayView1<'_, T>) -> &[T] {
    row.to_slice().expect(NOT_CONTIGUOUS)
}

#[inline(always)]
pub fn slice_mut<T>(row: ArrayViewMut1<'_, T>) -> &mut [T] {
    row.into_slice().expect(NOT_CONTIGUOUS)
}

pub fn rows_per_task(row_len: usize) -> usize {
    VALUES_PER_TASK.div_ceil(row_len.max(1))
}
