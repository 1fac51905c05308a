//! arc-train's side of `scripts/bench`: `arc-bench MODEL ADAPTER`.
//!
//! The program reads one workload per line of JSON from stdin, runs the workload with the same calls
//! that the training commands make, and answers with one line of JSON. `bench_work.py` builds the
//! workloads. No product code depends on this crate.

mod rollout;
mod tool_calls;
mod training;

use std::io::Write;
use std::path::PathBuf;
use std::time::Instant;

use anyhow::Result;
use arc_model::{Adapter, Decoder, Precision, Runtime};
use arc_sandbox::{Sandbox, SandboxSettings, Start};
use serde::Deserialize;
use serde_json::{Value, json};

fn main() -> Result<()> {
    let mut arguments = std::env::args().skip(1);
    let model_folder = PathBuf::from(arguments.next().unwrap_or_default());
    let adapter_folder = PathBuf::from(arguments.next().unwrap_or_default());

    let decoder = Decoder::load(&model_folder, Runtime::new(Precision::Bf16, None))?;
    let sandbox = Sandbox::start(&SandboxSettings::default(), Default::default())?;

    for line in std::io::stdin().lines() {
        let work: Value = serde_json::from_str(&line?)?;
        // Training changes the adapter, so each workload loads a fresh copy, outside the timing.
        let adapter = Adapter::load(&adapter_folder, &decoder)?;

        let started = Instant::now();
        let mut answer = match work["kind"].as_str() {
            Some("sft" | "update") => {
                training::run(&decoder, adapter, training::Work::deserialize(&work)?)?
            }
            Some("rollout") => {
                rollout::run(&decoder, &adapter, &rollout::Work::deserialize(&work)?)?
            }
            Some("tool_calls") => {
                tool_calls::run(&model_folder, tool_calls::Work::deserialize(&work)?)?
            }
            _ => run_cells(&sandbox, &work)?,
        };
        answer["seconds"] = started.elapsed().as_secs_f64().into();
        writeln!(std::io::stdout(), "{answer}")?;
    }
    Ok(())
}

/// Runs the same cells in several fresh sandbox sessions. Answers with the last cell's output.
fn run_cells(sandbox: &Sandbox, work: &Value) -> Result<Value> {
    let cells = Vec::<String>::deserialize(&work["cells"])?;
    let session_count = usize::deserialize(&work["sessions"])?;

    let mut printed = String::new();
    for _ in 0..session_count {
        let mut session = sandbox.session(Start::default());
        for cell in &cells {
            printed = session.run(cell)?.printed;
        }
    }
    Ok(json!({"printed": printed.trim()}))
}
