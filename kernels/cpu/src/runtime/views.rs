//! The rows of array views as slices.

use ndarray::{ArrayView1, ArrayViewMut1};

const STRIDED: &str = "the last axis must be contiguous";

/// Values that one task of an element-wise op should cover, to be worth handing to a thread.
const TASK_VALUES: usize = 1 << 15;

#[inline(always)]
pub fn slice<T>(row: ArrayView1<'_, T>) -> &[T] {
    row.to_slice().expect(STRIDED)
}

#[inline(always)]
pub fn slice_mut<T>(row: ArrayViewMut1<'_, T>) -> &mut [T] {
    row.into_slice().expect(STRIDED)
}

pub fn rows_per_task(row_width: usize) -> usize {
    TASK_VALUES.div_ceil(row_width.max(1))
}
