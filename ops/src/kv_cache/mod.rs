//! The sampler's keys and values in pages, and attention over them. The caller decides which
//! sequence has which page.

mod cache;
mod plain;
mod tiles;
mod triton;

pub use self::cache::{CacheShape, KvCache, MOST_REPLAYED_TOKENS, Span};
pub(crate) use self::cache::{placed, slots};
pub(crate) use self::plain::PlainCache;
pub(crate) use self::tiles::{TileLimits, tiles};
pub(crate) use self::triton::TritonCache;
