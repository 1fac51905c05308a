/// `text` if it has at most `limit` bytes. Otherwise its start and end, and what was left out.
pub fn excerpt(text: &str, limit: usize) -> String {
    let mut kept = Excerpt::new(limit);
    kept.push(text.as_bytes());
    kept.text()
}

/// The start and the end of a stream of any length.
pub(crate) struct Excerpt {
    limit: usize,
    kept: Vec<u8>,
    left_out: usize,
}

impl Excerpt {
    pub(crate) fn new(limit: usize) -> Self {
        Self { limit, kept: Vec::new(), left_out: 0 }
    }

    pub(crate) fn push(&mut self, bytes: &[u8]) {
        self.kept.extend_from_slice(bytes);
        let excess = self.kept.len().saturating_sub(self.limit);
        if excess > 0 {
            self.kept.drain(self.limit / 2..self.limit / 2 + excess);
            self.left_out += excess;
        }
    }

    pub(crate) fn text(&self) -> String {
        if self.left_out == 0 {
            return String::from_utf8_lossy(&self.kept).into_owned();
        }
        let (start, end) = self.kept.split_at(self.limit / 2);
        let (start, end) = (String::from_utf8_lossy(start), String::from_utf8_lossy(end));
        format!("{start}\n[{} bytes left out]\n{end}", self.left_out)
    }
}
