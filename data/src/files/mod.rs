//! Files as users save them, files that survive a crash, and the error for bad input.
//!
//! Every reader in the workspace opens files through this crate, so that encodings, compression
//! and limits are dealt with once. It knows nothing of what the files mean.

mod checksums;
mod error;
mod fingerprint;
mod json;
mod log;
mod output;
mod parquet_rows;
mod records;
mod splitter;
mod text;
mod write;

pub use checksums::{CHECKSUMS, changed_files, sha256_of, write_checksums};
pub use error::{
    bad_input, failure, failure_from_text, hint_of, is_bad_input, suggest, text_with_hint,
};
pub use fingerprint::Fingerprint;
pub use json::{MAX_NESTING, MAX_VALUES, parse_json, read_json};
pub use log::JsonLog;
pub use output::{Output, check_not_input};
pub use records::{Place, Record, data_files, read_records, read_table};
pub use text::{MAX_RECORD_BYTES, printable, read_text, starts_with_text};
pub use write::{
    AtomicFile, DRAFT_PREFIX, copy_file, remove_folder, write_file, write_folder, write_json,
    write_private_file,
};
