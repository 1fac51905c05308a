//! The sampler's paged KV cache, and attention over it. The caller decides which sequence owns
//! which page.
//!
//! A *step* is one forward pass of the sampler, and a [`Span`] is the tokens that the step adds to
//! one sequence. A token's *slot* is where the cache stores it: `page * PAGE_TOKENS + offset`.

mod cache;
mod fp8;
mod page_tensors;
mod plain;
mod tiles;
mod triton;

pub use self::cache::{CacheShape, KvCache, MOST_REPLAYED_TOKENS, Span};
pub(crate) use self::cache::{place_spans, slots};
pub use self::fp8::fp8_head_bytes;
pub(crate) use self::plain::PlainCache;
pub(crate) use self::tiles::{TileLimits, plan_tiles};
pub(crate) use self::triton::TritonCache;
