//! Striped storage for weights: consecutive items are dealt in turn to four regions of memory, as in RAID 0.
//!
//! A core prefetches only so far ahead in one sequential range of addresses, and that limits its bandwidth long before
//! the memory's own limit does. It follows four ranges each just as far, so it reads striped weights faster.

use std::marker::PhantomData;
use std::ops::Range;

use bytemuck::Pod;

use super::arena::Buffer;
use crate::isa::CACHE_LINE;

pub const STRIPES: usize = 4;

/// A matrix's stripes would usually be a whole number of pages apart, and compete for the same cache sets. Each is
/// padded by a quarter of a page and a line, which spreads them out.
const PADDING_BYTES: usize = 1024 + CACHE_LINE;
/// Shorter stripes are not padded, so that the padding stays a small share of the memory.
const MIN_PADDED_STRIPE_BYTES: usize = 128 << 10;

/// An array whose item i is at offset `i / STRIPES` of stripe `i % STRIPES`. The stripes are equal parts of one buffer.
pub struct Striped<T>(Buffer<T>);

/// Consecutive items of a [`Striped`], as a slice for each stripe. Item i is at `[i % STRIPES][i / STRIPES]`.
pub type Stripes<'a, T> = [&'a [T]; STRIPES];

/// The addresses of some striped items, for prefetching.
#[derive(Clone, Copy)]
pub struct Extent {
    /// Where the items start in the first stripe.
    pub start: *const u8,
    /// The bytes that they take in each stripe.
    pub bytes: usize,
    /// The bytes from one stripe to the next.
    pub stride: usize,
}

impl Extent {
    pub const EMPTY: Self = Self { start: std::ptr::null(), bytes: 0, stride: 0 };
}

impl<T: Pod> Striped<T> {
    /// Returns an array of at least `len` items, whose values are arbitrary.
    pub fn uninitialized(len: usize) -> Self {
        let stripe_len = len.div_ceil(STRIPES);
        let is_padded = stripe_len * size_of::<T>() >= MIN_PADDED_STRIPE_BYTES;
        let padding = if is_padded { PADDING_BYTES.div_ceil(size_of::<T>()) } else { 0 };
        Self(Buffer::uninitialized((stripe_len + padding) * STRIPES))
    }

    pub fn num_bytes(&self) -> usize {
        self.0.num_bytes()
    }

    /// Returns an item's offset in the buffer.
    #[inline(always)]
    fn offset(&self, index: usize) -> usize {
        index % STRIPES * (self.0.len() / STRIPES) + index / STRIPES
    }

    /// Returns the items from `start` on. Each slice runs past its own stripe, to the end of the buffer.
    #[inline(always)]
    pub fn stripes_from(&self, start: usize) -> Stripes<'_, T> {
        let buffer: &[T] = &self.0;
        let mut stripes = [&[][..]; STRIPES];
        for (index, stripe) in (start..).zip(&mut stripes) {
            *stripe = &buffer[self.offset(index)..];
        }
        stripes
    }

    /// Returns the items from `start` on.
    #[inline(always)]
    pub fn slice_from(&self, start: usize) -> StripedSlice<'_, T> {
        let buffer: &[T] = &self.0;
        let len = buffer.len().checked_sub(start).expect("the start is past the end");
        let mut starts = [buffer.as_ptr(); STRIPES];
        for (index, pointer) in (start..).zip(&mut starts) {
            *pointer = pointer.wrapping_add(self.offset(index));
        }
        StripedSlice { starts, len, owner: PhantomData }
    }

    #[inline(always)]
    pub fn extent(&self, items: Range<usize>) -> Extent {
        let (first, end) = (items.start / STRIPES, items.end / STRIPES);
        let start = self.0.as_ptr().wrapping_add(first).cast();
        Extent { start, bytes: (end - first) * size_of::<T>(), stride: self.num_bytes() / STRIPES }
    }

    /// Splits the array into slices of `len` items, for threads to fill. `len` must be a multiple of [`STRIPES`].
    pub fn chunks_mut(&mut self, len: usize) -> impl Iterator<Item = StripedSliceMut<'_, T>> {
        assert!(len.is_multiple_of(STRIPES));
        let stripe_len = self.0.len() / STRIPES;
        let num_slices = self.0.len() / len;
        let mut stripes = self.0.chunks_mut(stripe_len).map(|stripe| stripe.chunks_mut(len / STRIPES));
        let mut stripes: [_; STRIPES] = std::array::from_fn(|_| stripes.next().expect("the stripes are equal"));
        (0..num_slices).map(move |_| {
            StripedSliceMut(stripes.each_mut().map(|parts| parts.next().expect("each stripe has a part of each slice")))
        })
    }
}

/// A slice of a [`Striped`]. Unlike [`Stripes`], it has one bound to check instead of four.
#[derive(Clone, Copy)]
pub struct StripedSlice<'a, T> {
    /// Invariant: for each i below `len`, `starts[i % STRIPES] + i / STRIPES` points at item i, in the owner's buffer.
    starts: [*const T; STRIPES],
    len: usize,
    owner: PhantomData<&'a Striped<T>>,
}

impl<'a, T> StripedSlice<'a, T> {
    /// Returns the address of an item. `index` may be out of bounds, for prefetching.
    #[inline(always)]
    pub fn address(&self, index: usize) -> *const T {
        self.starts[index % STRIPES].wrapping_add(index / STRIPES)
    }

    #[inline(always)]
    pub fn get(&self, index: usize) -> &'a T {
        assert!(index < self.len);
        // SAFETY: `Striped::slice_from` and `take_first` uphold the invariant of `starts`, and the buffer is borrowed.
        unsafe { &*self.address(index) }
    }

    /// Removes the first `len` items from this slice, and returns them.
    #[inline(always)]
    pub fn take_first(&mut self, len: usize) -> Self {
        let whole = Self { ..*self };
        self.len = whole.len.checked_sub(len).expect("there are too few items");
        for (index, pointer) in (len..).zip(&mut self.starts) {
            *pointer = whole.address(index);
        }
        Self { len, ..whole }
    }
}

/// A mutable slice of a [`Striped`].
pub struct StripedSliceMut<'a, T>([&'a mut [T]; STRIPES]);

impl<T> StripedSliceMut<'_, T> {
    #[inline(always)]
    pub fn get_mut(&mut self, index: usize) -> &mut T {
        &mut self.0[index % STRIPES][index / STRIPES]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn padded_stripes_keep_their_items_in_order() {
        let len = STRIPES * MIN_PADDED_STRIPE_BYTES / size_of::<usize>();
        let mut striped = Striped::<usize>::uninitialized(len);
        assert_eq!(striped.num_bytes(), STRIPES * (MIN_PADDED_STRIPE_BYTES + PADDING_BYTES));
        for (first, mut slice) in (0..len).step_by(64).zip(striped.chunks_mut(64)) {
            (0..64).for_each(|index| *slice.get_mut(index) = first + index);
        }
        let items = striped.slice_from(0);
        assert!((0..len).all(|index| *items.get(index) == index));
    }

    #[test]
    fn a_slice_from_any_item_has_what_was_written() {
        let mut striped = Striped::<usize>::uninitialized(24);
        for (first, mut slice) in (0..).step_by(8).zip(striped.chunks_mut(8)) {
            (0..8).for_each(|index| *slice.get_mut(index) = first + index);
        }
        for start in 0..20 {
            let num_items = 24 - start;
            let stripes = striped.stripes_from(start);
            assert!((0..num_items).all(|index| stripes[index % STRIPES][index / STRIPES] == start + index));
            for len in 1..8 {
                let mut rest = striped.slice_from(start);
                let mut read = Vec::new();
                for _ in 0..num_items / len {
                    let items = rest.take_first(len);
                    read.extend((0..len).map(|index| *items.get(index)));
                }
                let num_left = num_items % len;
                assert_eq!(read, Vec::from_iter(start..24 - num_left));
                assert!(std::panic::catch_unwind(|| *rest.get(num_left)).is_err());
            }
        }
    }
}
