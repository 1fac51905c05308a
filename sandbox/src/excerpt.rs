//! Shortens long text by leaving out its middle.

/// Returns `text` whole if it has at most `limit` bytes. Otherwise returns its start and its end,
/// with a note between them that says how many bytes were left out.
pub fn excerpt(text: &str, limit: usize) -> String {
    let mut excerpt = Excerpt::new(limit);
    excerpt.push(text.as_bytes());
    excerpt.text()
}

/// Keeps the start and the end of a stream of any length, in at most `limit` bytes.
pub(crate) struct Excerpt {
    limit: usize,
    kept: Vec<u8>,
    bytes_left_out: usize,
}

impl Excerpt {
    pub(crate) fn new(limit: usize) -> Self {
        Self { limit, kept: Vec::new(), bytes_left_out: 0 }
    }

    pub(crate) fn push(&mut self, bytes: &[u8]) {
        self.kept.extend_from_slice(bytes);
        let excess = self.kept.len().saturating_sub(self.limit);
        if excess > 0 {
            let middle = self.limit / 2;
            self.kept.drain(middle..middle + excess);
            self.bytes_left_out += excess;
        }
    }

    pub(crate) fn text(&self) -> String {
        if self.bytes_left_out == 0 {
            return String::from_utf8_lossy(&self.kept).into_owned();
        }
        let (start, end) = self.kept.split_at(self.limit / 2);
        let start = String::from_utf8_lossy(start);
        let end = String::from_utf8_lossy(end);
        format!("{start}\n[{} bytes left out]\n{end}", self.bytes_left_out)
    }
}
