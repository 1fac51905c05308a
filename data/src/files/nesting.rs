//! Tracks the brackets and strings of JSON text one byte at a time, without parsing the text.

/// The state of JSON text after the bytes that were fed so far.
#[derive(Default)]
pub(crate) struct Nesting {
    /// The number of open lists and objects.
    pub(crate) depth: usize,
    pub(crate) in_string: bool,
    /// Whether the previous byte was a backslash that escapes the next byte.
    escaped: bool,
}

impl Nesting {
    pub(crate) fn feed(&mut self, byte: u8) {
        match byte {
            // JSON strings cannot contain a raw newline. Ending the string here keeps a missing
            // quote from affecting later lines.
            b'\n' => {
                self.in_string = false;
                self.escaped = false;
            }
            _ if self.escaped => self.escaped = false,
            b'\\' if self.in_string => self.escaped = true,
            b'"' => self.in_string = !self.in_string,
            _ if self.in_string => {}
            b'[' | b'{' => self.depth += 1,
            b']' | b'}' => self.depth = self.depth.saturating_sub(1),
            _ => {}
        }
    }
}
