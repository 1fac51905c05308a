//! Warns about sampling settings that the user has changed but a command would ignore.

use arc_envs::EnvConfig;
use arc_rollout::servers::ServerApi;
use serde_json::json;

use crate::config::Config;
use crate::stages::SamplerChoice;

/// The reason why a command samples episodes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// The student plays rollouts for `rl`.
    Rl,
    /// The student plays in `eval` or `solve`.
    Eval,
    /// The teacher plays in `eval` or `solve`.
    TeacherEval,
}

const ONLY_FOR_PUZZLES: &str = "that is for puzzles, and the tasks are rows";
/// The keys that say how to start a server.
const LAUNCH_KEYS: [&str; 4] =
    ["servers.command", "servers.flags", "servers.gpus_each", "devices.servers"];
/// The keys that only the built-in sampler reads.
const BUILT_IN_KEYS: [&str; 5] = [
    "sampler.memory_gb",
    "sampler.max_episodes",
    "sampler.staleness",
    "sampler.draft_tokens",
    "sampler.graphs",
];

impl Config {
    /// Whether inference servers sample the episodes, in place of the built-in sampler.
    pub fn samples_on_servers(&self, purpose: Purpose) -> bool {
        match purpose {
            Purpose::Rl => self.servers.api != ServerApi::None,
            Purpose::Eval => self.eval.sampler == SamplerChoice::Servers,
            Purpose::TeacherEval => false,
        }
    }

    /// A warning for each group of keys that the user has changed and that have no effect.
    ///
    /// One file serves both RL and evaluation, so RL does not warn about a key that evaluation
    /// uses, and evaluation does not warn about a key that RL uses.
    pub fn ignored_settings(&self, purpose: Purpose) -> Vec<String> {
        let changed_keys = self.changed_keys();
        let mut warnings = Vec::new();
        // A prefix that ends in a dot stands for a whole section.
        let mut ignore = |prefixes: &[&str], reason: &str| {
            let keys: Vec<String> = changed_keys
                .iter()
                .filter(|key| prefixes.iter().any(|prefix| key.starts_with(prefix)))
                .map(|key| format!("`{key}`"))
                .collect();
            if !keys.is_empty() {
                warnings.push(format!("ignoring {}: {reason}", keys.join(", ")));
            }
        };

        let is_rl = purpose == Purpose::Rl;
        let is_eval = purpose == Purpose::Eval;
        let uses_servers = self.samples_on_servers(purpose);
        let eval_uses_servers = self.samples_on_servers(Purpose::Eval);
        let has_puzzles = self.all_envs().iter().any(EnvConfig::has_puzzles);

        if !has_puzzles && is_rl {
            ignore(&["rl.augment"], ONLY_FOR_PUZZLES);
        }
        if is_rl && self.rl.distill.is_on() {
            ignore(&["rl.refills", "rl.prefer_mixed"], "with `rl.distill`, every group teaches");
        }
        if !has_puzzles && !is_rl {
            ignore(&["eval.augment", "eval.attempts", "eval.strategies"], ONLY_FOR_PUZZLES);
        }

        if is_eval && !uses_servers {
            let reason = r#"the built-in sampler evaluates unless `eval.sampler` is "servers""#;
            ignore(&["servers.urls"], reason);
        }
        if is_eval && self.eval.temperature == 0.0 {
            ignore(&["eval.top_k", "eval.top_p", "eval.min_p"], "`eval.temperature` is 0");
        }
        if purpose == Purpose::TeacherEval {
            ignore(
                &["eval.temperature", "eval.top_k", "eval.top_p", "eval.min_p", "eval.sampler"],
                "a teacher samples as `[teacher]` says",
            );
        }
        if is_eval && uses_servers {
            ignore(&["devices.eval"], "servers evaluate");
        }

        if uses_servers && eval_uses_servers {
            ignore(&BUILT_IN_KEYS, "servers do all sampling");
        }
        if uses_servers && !self.servers.urls.is_empty() {
            let reason = "`servers.urls` names servers that are running";
            ignore(&LAUNCH_KEYS, reason);
            if eval_uses_servers {
                ignore(&["sampler.cache_dtype"], reason);
            }
        }

        if is_rl && !uses_servers {
            let reason = r#"`servers.api` is "none", so `[sampler]` applies"#;
            ignore(&["servers.", "devices.servers"], reason);
        }
        if is_rl && uses_servers && !eval_uses_servers {
            ignore(&["sampler.staleness"], "`servers.staleness` applies");
        }
        if is_rl && self.sampler.deterministic {
            ignore(&["sampler.staleness"], "`sampler.deterministic` implies a staleness of 0");
        }
        warnings
    }

    /// The keys whose values differ from their defaults, each as `section.key`.
    fn changed_keys(&self) -> Vec<String> {
        let config = json!(self);
        let defaults = json!(Self::default());
        let mut changed = Vec::new();
        for (section, keys) in config.as_object().into_iter().flatten() {
            for (key, value) in keys.as_object().into_iter().flatten() {
                let full_key = format!("{section}.{key}");
                // A list of GPUs that the user has not given comes from the division of the node.
                let is_users = section != "devices" || self.source.gives(&full_key);
                if is_users && *value != defaults[section][key] {
                    changed.push(full_key);
                }
            }
        }
        changed
    }
}
