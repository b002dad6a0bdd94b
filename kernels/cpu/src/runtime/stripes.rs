//! Weights that are read in order, but from several places at once.
//!
//! A core fetches only so far ahead in one run of memory, and that bounds its speed long before the
//! memory's own does. It follows four runs each as far, which on Zen 3 reads up to a third faster.

use std::marker::PhantomData;
use std::ops::Range;

use bytemuck::Pod;

use crate::runtime::arena::Buffer;

pub const STRIPES: usize = 4;

/// Consecutive items of a [`Striped`]: item i is `[i % STRIPES][i / STRIPES]`.
pub type Run<'a, T> = [&'a [T]; STRIPES];

/// Items dealt in turn to [`STRIPES`] equal parts of a buffer.
pub struct Striped<T>(Buffer<T>);

/// Where some items lie, to prefetch them.
#[derive(Clone, Copy)]
pub struct Extent {
    /// In the first stripe.
    pub start: *const u8,
    /// In each stripe.
    pub bytes: usize,
    /// From one stripe to the next.
    pub stride: usize,
}

impl<T: Pod> Striped<T> {
    pub fn zeroed(len: usize) -> Self {
        Self(Buffer::zeroed(len.next_multiple_of(STRIPES)))
    }

    pub fn bytes(&self) -> usize {
        self.0.bytes()
    }

    /// Where an item lies in the buffer.
    #[inline(always)]
    fn place(&self, index: usize) -> usize {
        index % STRIPES * (self.0.len() / STRIPES) + index / STRIPES
    }

    /// Each stripe from the first of the items that follow `start`, to the buffer's end.
    #[inline(always)]
    pub fn from(&self, start: usize) -> Run<'_, T> {
        let (all, mut run): (&[T], _) = (&self.0, [&[][..]; STRIPES]);
        for (index, stripe) in (start..).zip(&mut run) {
            *stripe = &all[self.place(index)..];
        }
        run
    }

    /// From `start` to the end.
    #[inline(always)]
    pub fn items(&self, start: usize) -> Items<'_, T> {
        let all: &[T] = &self.0;
        let len = all.len().checked_sub(start).expect("the start is past the end");
        let mut firsts = [all.as_ptr(); STRIPES];
        for (index, first) in (start..).zip(&mut firsts) {
            *first = first.wrapping_add(self.place(index));
        }
        Items { firsts, len, owner: PhantomData }
    }

    #[inline(always)]
    pub fn extent(&self, items: Range<usize>) -> Extent {
        let (first, end) = (items.start / STRIPES, items.end / STRIPES);
        let start = self.0.as_ptr().wrapping_add(first).cast();
        Extent { start, bytes: (end - first) * size_of::<T>(), stride: self.bytes() / STRIPES }
    }

    /// For threads to fill. `len` is a multiple of [`STRIPES`].
    pub fn chunks_mut(&mut self, len: usize) -> impl Iterator<Item = Chunk<'_, T>> {
        assert!(len.is_multiple_of(STRIPES));
        let stripe = self.0.len() / STRIPES;
        let mut stripes = self.0.chunks_mut(stripe).map(|stripe| stripe.chunks_mut(len / STRIPES));
        let mut stripes: [_; STRIPES] = std::array::from_fn(|_| stripes.next().expect("the parts are equal"));
        (0..stripe * STRIPES / len)
            .map(move |_| Chunk(stripes.each_mut().map(|chunks| chunks.next().expect("counted"))))
    }
}

/// As a [`Run`], but with one bound to check in place of four.
#[derive(Clone, Copy)]
pub struct Items<'a, T> {
    /// Item i, if it is below `len`, is `i / STRIPES` places after `firsts[i % STRIPES]`, in the owner's buffer.
    firsts: [*const T; STRIPES],
    len: usize,
    owner: PhantomData<&'a Striped<T>>,
}

impl<'a, T> Items<'a, T> {
    /// Where an item is, or would be if there were so many.
    #[inline(always)]
    pub fn address(&self, index: usize) -> *const T {
        self.firsts[index % STRIPES].wrapping_add(index / STRIPES)
    }

    #[inline(always)]
    pub fn get(&self, index: usize) -> &'a T {
        assert!(index < self.len);
        // SAFETY: `Striped::items` and `take_first` keep what `firsts` says, and the buffer is borrowed.
        unsafe { &*self.address(index) }
    }

    #[inline(always)]
    pub fn take_first(&mut self, len: usize) -> Self {
        let whole = Self { ..*self };
        self.len = whole.len.checked_sub(len).expect("there are too few items");
        for (index, first) in (len..).zip(&mut self.firsts) {
            *first = whole.address(index);
        }
        Self { len, ..whole }
    }
}

pub struct Chunk<'a, T>([&'a mut [T]; STRIPES]);

impl<T> Chunk<'_, T> {
    #[inline(always)]
    pub fn item(&mut self, index: usize) -> &mut T {
        &mut self.0[index % STRIPES][index / STRIPES]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_run_from_any_item_has_what_was_written() {
        let mut striped = Striped::<usize>::zeroed(24);
        for (first, mut chunk) in (0..).step_by(8).zip(striped.chunks_mut(8)) {
            (0..8).for_each(|index| *chunk.item(index) = first + index);
        }
        for start in 0..20 {
            let run = striped.from(start);
            assert!((0..24 - start).all(|index| run[index % STRIPES][index / STRIPES] == start + index));
            for len in 1..8 {
                let (mut rest, mut read) = (striped.items(start), Vec::new());
                for _ in 0..(24 - start) / len {
                    let items = rest.take_first(len);
                    read.extend((0..len).map(|index| *items.get(index)));
                }
                assert_eq!(read, Vec::from_iter(start..24 - (24 - start) % len));
                assert!(std::panic::catch_unwind(|| *rest.get((24 - start) % len)).is_err());
            }
        }
    }
}
