//! Names of earlier releases.

use crate::catalog::Catalog;
#[deprecated(note = "renamed to `Problem`")]
pub use crate::task::Problem as Challenge;

impl Catalog {
    #[deprecated(note = "renamed to `problems`")]
    pub fn challenges(&self, source: &str) -> anyhow::Result<Vec<Challenge>> {
        self.problems(source)
    }
}
