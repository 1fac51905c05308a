//! The lines of `arc-train plan` about time: the stages' hours, the sandboxes, and a simulation.

use arc_jobs::{Placement, RunPlan, SandboxPlan, SimulatedRl, StageHours};

use crate::figures::gib;
use crate::table::Fact;

pub(super) fn time_facts(plan: &RunPlan) -> Vec<Fact<'static>> {
    let mut lines = Vec::new();
    if plan.gpus.all > 1 {
        lines.push(("GPUs", describe_gpus(plan.gpus)));
    }

    lines.push(("time", format!("assuming {}", plan.time.assumes)));
    for stage in &plan.time.stages {
        lines.extend(describe_stage(stage, plan.gpus).into_iter().map(|line| ("", line)));
    }
    lines.extend(plan.simulated_rl.iter().flat_map(simulation_facts));
    lines.extend(
        plan.sandboxes.iter().map(|sandboxes| ("sandboxes", describe_sandboxes(sandboxes))),
    );
    lines
}

fn describe_gpus(Placement { all, sft, rl, servers, eval }: Placement) -> String {
    let rl = if servers == 0 {
        format!("{rl} sample and train in turn")
    } else {
        format!("{rl} train and {servers} serve")
    };
    format!("of {all}: sft has {sft}, eval has {eval}, and in rl {rl}")
}

fn describe_stage(stage: &StageHours, gpus: Placement) -> Vec<String> {
    let total = stage.hours.map_or("not estimated".to_owned(), duration);
    let mut lines = vec![format!("{}: {total} ({})", stage.stage, stage.assumes)];

    let checks = [(stage.held_out_hours, "held-out checks"), (stage.eval_hours, "evaluations")];
    for (hours, name) in checks {
        lines.extend(hours.map(|hours| format!("  and up to {} for {name}", duration(hours))));
    }
    if let Some(idle_share) = stage.idle_share.filter(|_| gpus.all > 1) {
        lines.push(format!("  the GPUs are idle for {} of the time", whole_percent(idle_share)));
    }
    lines.extend(stage.advice.iter().map(|advice| format!("  {advice}")));
    lines
}

fn simulation_facts(simulated: &SimulatedRl) -> [Fact<'static>; 4] {
    let SimulatedRl {
        episodes_per_step, trained_groups_per_step, written_tokens, staleness, ..
    } = simulated;
    let busy_shares: Vec<String> =
        simulated.busy_shares.iter().copied().map(whole_percent).collect();
    let batches = format!(
        "{:.0} episodes at once, in {} of the KV cache; {:.2} tokens are prefilled for each sampled",
        simulated.episodes_at_once,
        whole_percent(simulated.cache_fill),
        simulated.prefilled_per_sampled,
    );
    let steps = format!(
        "{episodes_per_step:.0} episodes that write {written_tokens:.0} tokens, \
         {trained_groups_per_step:.1} groups trained on, a staleness of up to {staleness}"
    );
    [
        ("simulated rl", format!("{}, with any held-out checks", duration(simulated.hours))),
        ("  each GPU is busy", busy_shares.join(", ")),
        ("  a sampler has", batches),
        ("  a step has", steps),
    ]
}

fn describe_sandboxes(plan: &SandboxPlan) -> String {
    let SandboxPlan { sessions, max_sessions, cores, assumes, .. } = plan;
    let noun = if *cores == 1 { "core" } else { "cores" };
    format!(
        "about {sessions} at once in rl, and at most {max_sessions}; they need {cores} {noun} and {} \
         on the first node, assuming {assumes}",
        gib(plan.memory_bytes)
    )
}

fn duration(hours: f64) -> String {
    if hours < 1.0 { format!("{:.1} minutes", 60.0 * hours) } else { format!("{hours:.1} hours") }
}

fn whole_percent(share: f64) -> String {
    format!("{:.0}%", 100.0 * share)
}
