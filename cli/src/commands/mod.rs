//! The commands. Each has a module with a struct of its arguments, whose `run` method calls the
//! other crates and prints the result.
//!
//! The doc comments on commands and arguments are the text of `--help` and of docs/commands.md.

mod audit;
mod augment;
mod check;
mod config_args;
mod describe;
mod distill;
mod doctor;
mod eval;
mod eval_tables;
mod export;
mod generate;
mod grade;
mod import;
mod init;
mod iterate;
mod job_setup;
mod manual;
mod mask;
mod one_task;
mod output_file;
mod parsers;
mod plan;
mod plan_time;
mod planned_hardware;
mod play;
mod report;
mod rl;
mod score;
mod serve;
mod sft;
mod show;
mod solve;
mod submit;
mod synthesize;
mod trace_input;

use anyhow::Result;
use clap::{CommandFactory, Parser, Subcommand};

/// Teach open language models to solve ARC-AGI puzzles by thinking and running Python
#[derive(Parser)]
#[command(name = "arc-train", bin_name = "arc-train", version, max_term_width = 100)]
pub(crate) struct Arguments {
    #[command(subcommand)]
    command: TopCommand,
}

#[derive(Subcommand)]
enum TopCommand {
    /// Write a commented config to start from
    Init(init::InitArgs),
    /// Check the GPU, model hub, kernels, sandbox, servers and disk, and say how to fix any problem
    Doctor(doctor::DoctorArgs),
    /// Have a teacher attempt the tasks, and keep the traces of its correct solutions
    Distill(distill::DistillArgs),
    /// Check a config and its data, and estimate memory and time, without training
    Plan(plan::PlanArgs),
    /// Fine-tune the model on traces (cold-start SFT). Run it again to resume
    Sft(sft::SftArgs),
    /// Train with multi-turn GRPO, starting from the run's SFT adapter. Run it again to resume
    Rl(rl::RlArgs),
    /// Train the model on its own correct solutions, in rounds (expert iteration). Run it again to
    /// resume
    Iterate(iterate::IterateArgs),
    /// Score checkpoints on the config's evaluation tasks
    Eval(eval::EvalArgs),
    /// Write a Kaggle submission within a time limit. Run it again to resume
    Submit(submit::SubmitArgs),
    /// Play ARC-AGI-3 games, and print the official score
    Play(play::PlayArgs),
    /// Have a checkpoint attempt one task, and show the episode live
    Solve(solve::SolveArgs),
    /// Write a run's curves, scores and episodes into one HTML file, or compare several runs
    Report(report::ReportArgs),
    /// Write a PEFT adapter or a merged model, with the tokenizer and the chat template
    Export(export::ExportArgs),
    /// Run the config's sampling servers on this machine, for an `rl` job on another machine
    Serve(serve::ServeArgs),
    /// Import traces, which are the stored conversations that SFT trains on
    #[command(subcommand)]
    Traces(TracesCommand),
    /// Show the loss mask of each trace: which tokens are trained, and which are not
    Mask(mask::MaskArgs),
    /// Run a program on a task, and print the reward that it would get
    Grade(grade::GradeArgs),
    /// Compute the official ARC score of a submission
    Score(score::ScoreArgs),
    /// Check, draw, generate and augment puzzles
    #[command(subcommand)]
    Puzzles(PuzzlesCommand),
    /// Print a shell script that completes commands and flags
    Completions(manual::CompletionsArgs),
    /// Print the config reference or the command reference, in Markdown
    Reference(manual::ReferenceArgs),
}

#[derive(Subcommand)]
enum PuzzlesCommand {
    /// Validate and count a set of tasks, and find tasks whose grids overlap
    Check(check::CheckArgs),
    /// Draw a task in the terminal or as a PNG
    Show(show::ShowArgs),
    /// Generate puzzles from the built-in families or from Python programs
    Generate(generate::GenerateArgs),
    /// Have models invent puzzles, and write Python programs that generate them. Run it again to resume
    Synthesize(synthesize::SynthesizeArgs),
    /// Write copies of tasks with their grids rotated, mirrored and recoloured, and their pairs shuffled
    Augment(augment::AugmentArgs),
    /// Generate scenes, and write SFT samples that describe the objects in each
    Describe(describe::DescribeArgs),
}

#[derive(Subcommand)]
enum TracesCommand {
    /// Convert traces from any supported format to arc-train's, filter them, and print an audit
    Import(import::ImportArgs),
}

impl Arguments {
    pub(crate) fn run(self) -> Result<()> {
        match self.command {
            TopCommand::Init(args) => args.run(),
            TopCommand::Doctor(args) => args.run(),
            TopCommand::Distill(args) => args.run(),
            TopCommand::Plan(args) => args.run(),
            TopCommand::Sft(args) => args.run(),
            TopCommand::Rl(args) => args.run(),
            TopCommand::Iterate(args) => args.run(),
            TopCommand::Eval(args) => args.run(),
            TopCommand::Submit(args) => args.run(),
            TopCommand::Play(args) => args.run(),
            TopCommand::Solve(args) => args.run(),
            TopCommand::Report(args) => args.run(),
            TopCommand::Export(args) => args.run(),
            TopCommand::Serve(args) => args.run(),
            TopCommand::Traces(TracesCommand::Import(args)) => args.run(),
            TopCommand::Mask(args) => args.run(),
            TopCommand::Grade(args) => args.run(),
            TopCommand::Score(args) => args.run(),
            TopCommand::Puzzles(command) => command.run(),
            TopCommand::Completions(args) => args.run(Self::command()),
            TopCommand::Reference(args) => args.run(Self::command()),
        }
    }
}

impl PuzzlesCommand {
    fn run(self) -> Result<()> {
        match self {
            Self::Check(args) => args.run(),
            Self::Show(args) => args.run(),
            Self::Generate(args) => args.run(),
            Self::Synthesize(args) => args.run(),
            Self::Augment(args) => args.run(),
            Self::Describe(args) => args.run(),
        }
    }
}
