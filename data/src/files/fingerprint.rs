//! Short, stable digests, which identify data and derive seeds.

use sha2::{Digest, Sha256};

/// A short digest of a sequence of byte strings. Runs store fingerprints, so the method must not
/// change. A fingerprint is the first 8 bytes of the SHA-256 over each part's length (64 bits,
/// little-endian) followed by the part's bytes.
#[derive(Default)]
pub struct Fingerprint(Sha256);

impl Fingerprint {
    /// The fingerprint of `parts`, as 16 hexadecimal digits.
    pub fn of(parts: impl IntoIterator<Item = impl AsRef<[u8]>>) -> String {
        let mut fingerprint = Self::default();
        for part in parts {
            fingerprint.add(part);
        }
        fingerprint.hex()
    }

    /// Appends one part to the sequence.
    pub fn add(&mut self, part: impl AsRef<[u8]>) -> &mut Self {
        let part = part.as_ref();
        self.0.update((part.len() as u64).to_le_bytes());
        self.0.update(part);
        self
    }

    /// The digest so far, as a number. Callers also use this to derive one seed from several
    /// values.
    pub fn number(&self) -> u64 {
        let digest = self.0.clone().finalize();
        u64::from_be_bytes(std::array::from_fn(|index| digest[index]))
    }

    /// The digest so far, as 16 hexadecimal digits.
    pub fn hex(&self) -> String {
        format!("{:016x}", self.number())
    }
}

#[cfg(test)]
mod tests {
    use super::Fingerprint;

    #[test]
    fn the_stored_method_is_sha256_over_lengths_and_bytes() {
        // printf '\002\0\0\0\0\0\0\0ab\001\0\0\0\0\0\0\0c' | sha256sum
        assert_eq!(Fingerprint::of(["ab", "c"]), "43ee655579de01ca");
    }
}
