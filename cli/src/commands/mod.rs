//! The commands. Doc comments here are the text of `--help`.

mod audit;
mod augment;
mod check;
mod describe;
mod distill;
mod doctor;
mod eval;
mod export;
mod generate;
mod grade;
mod import;
mod init;
mod iterate;
mod manual;
mod mask;
mod one_task;
mod options;
mod plan;
mod planned_hardware;
mod play;
mod reading;
mod report;
mod rl;
mod score;
mod serve;
mod sft;
mod show;
mod solve;
mod submit;
mod synthesize;

use anyhow::Result;
use clap::{CommandFactory, Parser, Subcommand};

/// Teach open language models to solve ARC-AGI puzzles by thinking and running Python
#[derive(Parser)]
#[command(name = "arc-train", bin_name = "arc-train", version, max_term_width = 100)]
pub(crate) struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Write a commented config to start from
    Init(init::Init),
    /// Check the GPU, the hub, the kernels, the sandbox, the servers and the disk, and say how to mend each
    Doctor(doctor::Doctor),
    /// Collect a teacher's traces that the grader confirms
    Distill(distill::Distill),
    /// Check a config and its data, and report token lengths and memory; train nothing
    Plan(plan::Plan),
    /// Cold-start SFT on traces; run it again to resume
    Sft(sft::Sft),
    /// Multi-turn GRPO from the run's SFT adapter; run it again to resume
    Rl(rl::Rl),
    /// Expert iteration: rounds of distill with the student, and sft; run it again to resume
    Iterate(iterate::Iterate),
    /// Score checkpoints on the config's evaluation tasks
    Eval(eval::Eval),
    /// Write a Kaggle submission by a deadline; run it again to resume
    Submit(submit::Submit),
    /// Play ARC-AGI-3's games, and give the official score
    Play(play::Play),
    /// Play one episode of a task with any checkpoint, and show it as it is written
    Solve(solve::Solve),
    /// Write a run's curves, scores and episodes into one HTML file, or compare several runs
    Report(report::Report),
    /// Write a PEFT adapter or a merged model, with the tokenizer and the chat template
    Export(export::Export),
    /// Run the config's sampling servers on this machine, for `rl` on another
    Serve(serve::Serve),
    /// Work with traces
    #[command(subcommand)]
    Traces(Traces),
    /// Show which tokens of a file's traces are trained
    Mask(mask::Mask),
    /// Run a program on a task as the reward does
    Grade(grade::Grade),
    /// Give a submission its official score
    Score(score::Score),
    /// Work with puzzles
    #[command(subcommand)]
    Puzzles(Puzzles),
    /// Print a script that completes commands and flags in a shell
    Completions(manual::Completions),
    /// Print the reference of the config's keys or of the commands, in Markdown
    Reference(manual::Reference),
}

#[derive(Subcommand)]
enum Puzzles {
    /// Read a set of tasks, count it, and find overlaps by content
    Check(check::Check),
    /// Draw a task in the terminal or as a PNG
    Show(show::Show),
    /// Make seeded puzzles, from built-in families or from Python programs
    Generate(generate::Generate),
    /// Have models invent and write such programs; run it again to resume
    Synthesize(synthesize::Synthesize),
    /// Copy tasks with their grids turned, mirrored and recoloured, and their pairs reordered
    Augment(augment::Augment),
    /// Make SFT samples that describe the objects of a generated scene
    Describe(describe::Describe),
}

#[derive(Subcommand)]
enum Traces {
    /// Convert traces in any known format to ours, filter them, and audit them
    Import(import::Import),
}

impl Arguments {
    pub(crate) fn run(self) -> Result<()> {
        match self.command {
            Command::Init(init) => init.run(),
            Command::Completions(completions) => completions.run(Self::command()),
            Command::Reference(reference) => reference.run(Self::command()),
            Command::Doctor(doctor) => doctor.run(),
            Command::Distill(distill) => distill.run(),
            Command::Plan(plan) => plan.run(),
            Command::Sft(sft) => sft.run(),
            Command::Rl(rl) => rl.run(),
            Command::Iterate(iterate) => iterate.run(),
            Command::Export(export) => export.run(),
            Command::Serve(serve) => serve.run(),
            Command::Eval(eval) => eval.run(),
            Command::Submit(submit) => submit.run(),
            Command::Play(play) => play.run(),
            Command::Solve(solve) => solve.run(),
            Command::Puzzles(Puzzles::Show(show)) => show.run(),
            Command::Report(report) => report.run(),
            Command::Traces(Traces::Import(import)) => import.run(),
            Command::Mask(mask) => mask.run(),
            Command::Grade(grade) => grade.run(),
            Command::Score(score) => score.run(),
            Command::Puzzles(Puzzles::Check(check)) => check.run(),
            Command::Puzzles(Puzzles::Generate(generate)) => generate.run(),
            Command::Puzzles(Puzzles::Synthesize(synthesize)) => synthesize.run(),
            Command::Puzzles(Puzzles::Augment(augment)) => augment.run(),
            Command::Puzzles(Puzzles::Describe(describe)) => describe.run(),
        }
    }
}
