//! Reading files as users save them, writing files that survive a crash, and errors with hints.
//!
//! Every reader in the workspace opens files through this module, so that encodings, compression
//! and size limits are handled in one place. The module knows nothing of what the files mean.

mod checksums;
mod discovery;
mod error;
mod fingerprint;
mod json;
mod log;
mod nesting;
mod output;
mod parquet_rows;
mod records;
mod splitter;
mod terminal;
mod text;
mod write;

pub use checksums::{CHECKSUMS, changed_files, sha256_of, write_checksums};
pub use discovery::data_files;
pub use error::{
    bad_input, failure, failure_from_text, hint_of, is_bad_input, suggest, text_with_hint,
};
pub use fingerprint::Fingerprint;
pub use json::{MAX_NESTING, MAX_VALUES, parse_json, read_json};
pub use log::JsonLog;
pub use output::{Output, check_not_input};
pub use records::{Place, Record, read_records, read_table};
pub use terminal::printable;
pub use text::{MAX_RECORD_BYTES, read_text, starts_with_text};
pub use write::{
    AtomicFile, DRAFT_PREFIX, copy_file, remove_folder, write_file, write_folder, write_json,
    write_private_file,
};
