//! Buffers that start at a cache line, since a vector load across two lines costs twice as much.

use std::ops::{Deref, DerefMut};

const CACHE_LINE_BYTES: usize = 64;

/// A fixed-length buffer whose first element is aligned to a cache line. It dereferences to a
/// slice.
pub(crate) struct Aligned<T> {
    storage: Vec<T>,
    /// The index in `storage` of the first aligned element.
    start: usize,
}

impl<T: Copy + Default> Aligned<T> {
    pub(crate) fn zeros(count: usize) -> Self {
        // The spare elements leave room to skip ahead to an aligned address.
        let mut storage = vec![T::default(); count + CACHE_LINE_BYTES];
        let start = storage.as_ptr().align_offset(CACHE_LINE_BYTES).min(CACHE_LINE_BYTES);
        storage.truncate(start + count);
        Self { storage, start }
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
        &self.storage[self.start..]
    }
}

impl<T> DerefMut for Aligned<T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [T] {
        &mut self.storage[self.start..]
    }
}
