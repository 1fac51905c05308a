use std::ops::{Deref, DerefMut};

const LINE: usize = 64;

/// Zeros that begin at a cache line. A load across two lines costs twice as much.
pub(crate) struct Aligned<T> {
    numbers: Vec<T>,
    start: usize,
}

impl<T: Copy + Default> Aligned<T> {
    pub(crate) fn zeros(count: usize) -> Self {
        let mut numbers = vec![T::default(); count + LINE];
        let start = numbers.as_ptr().align_offset(LINE).min(LINE);
        numbers.truncate(start + count);
        Self { numbers, start }
    }
}

impl<T: Copy + Default> Clone for Aligned<T> {
    fn clone(&self) -> Self {
        let mut copy = Self::zeros(self.len());
        copy.copy_from_slice(self);
        copy
    }
}

impl<T> Deref for Aligned<T> {
    type Target = [T];

    #[inline(always)]
    fn deref(&self) -> &[T] {
        &self.numbers[self.start..]
    }
}

impl<T> DerefMut for Aligned<T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [T] {
        &mut self.numbers[self.start..]
    }
}
