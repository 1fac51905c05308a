//! The HTML file. Whatever comes from the run is gzipped JSON in Base64, so it can never be
//! markup, and the browser unpacks only the episodes that are looked at.

use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result};
use arc_data::files::AtomicFile;
use arc_data::puzzles::PALETTE;
use base64::prelude::{BASE64_STANDARD, Engine};
use flate2::Compression;
use flate2::write::GzEncoder;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

const HTML: &str = include_str!("../../page/page.html");
const STYLE: &str = include_str!("../../page/page.css");
const SCRIPT: &str = concat!(
    include_str!("../../page/elements.js"),
    include_str!("../../page/chart.js"),
    include_str!("../../page/curves.js"),
    include_str!("../../page/runs.js"),
    include_str!("../../page/checkpoints.js"),
    include_str!("../../page/verdict.js"),
    include_str!("../../page/episode.js"),
    include_str!("../../page/replay.js"),
    include_str!("../../page/browser.js"),
    include_str!("../../page/main.js"),
);

pub(super) struct Page<'a> {
    file: AtomicFile,
    path: &'a Path,
}

/// JSON as the page holds it: gzipped, and then in Base64.
pub(super) struct EncodedJson(String);

impl EncodedJson {
    pub(super) fn new(value: &Value) -> Result<Self> {
        let mut encoder = GzEncoder::new(Vec::new(), Compression::default());
        encoder.write_all(value.to_string().as_bytes())?;
        Ok(Self(BASE64_STANDARD.encode(encoder.finish()?)))
    }

    /// The number of bytes that it adds to the page.
    pub(super) fn size(&self) -> usize {
        self.0.len()
    }
}

impl<'a> Page<'a> {
    /// Writes the page's head. Its content security policy allows no requests, and no script but
    /// the page's own, which the policy names by its hash.
    pub(super) fn begin(path: &'a Path) -> Result<Self> {
        let digest = BASE64_STANDARD.encode(Sha256::digest(script()));
        let mut page = Self { file: AtomicFile::create(path)?, path };
        page.write(&HTML.replace("{digest}", &digest).replace("/* style */", STYLE))?;
        Ok(page)
    }

    /// Embeds data that the page's script finds by `id`.
    pub(super) fn add(&mut self, id: &str, EncodedJson(text): &EncodedJson) -> Result<()> {
        self.write(&format!("<script type=\"text/plain\" id=\"{id}\">{text}</script>\n"))
    }

    /// Adds the data that the page opens with and the script, and then puts the file in place.
    pub(super) fn finish(mut self, overview: &Value) -> Result<()> {
        self.add("run", &EncodedJson::new(overview)?)?;
        self.write(&format!("<script type=\"module\">{}</script>\n", script()))?;
        self.file.commit()
    }

    fn write(&mut self, text: &str) -> Result<()> {
        let written = self.file.write_all(text.as_bytes());
        written.with_context(|| format!("cannot write {}", self.path.display()))
    }
}

/// The page's script. Carriage returns are removed, because a browser does the same before it
/// checks the script's digest.
fn script() -> String {
    let palettes = json!([PALETTE, arc_envs::games::PALETTE]);
    format!("const [PALETTE, GAME_PALETTE] = {palettes};\n{}", SCRIPT.replace('\r', ""))
}
