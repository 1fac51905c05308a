//! The settings of sampling that a command would ignore.

use arc_envs::EnvConfig;
use arc_rollout::servers::ServerApi;
use serde_json::Value;

use crate::config::Config;
use crate::stages::SamplerChoice;

/// Whose episodes a command samples, and what for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    Rl,
    /// `eval` or `solve`, of the student.
    Eval,
    /// The same of the teacher.
    TeacherEval,
}

const TRUNCATION: [&str; 3] = ["eval.top_k", "eval.top_p", "eval.min_p"];
const ONLY_PUZZLES: &str = "that is for puzzles, and the tasks are rows";
const LAUNCHING: [&str; 4] =
    ["servers.command", "servers.flags", "servers.gpus_each", "devices.servers"];

impl Config {
    pub fn samples_on_servers(&self, purpose: Purpose) -> bool {
        match purpose {
            Purpose::Rl => self.servers.api != ServerApi::None,
            Purpose::Eval => self.eval.sampler == SamplerChoice::Servers,
            Purpose::TeacherEval => false,
        }
    }

    /// A warning for each group of keys that are set and have no effect. A key that the other of
    /// RL and evaluation uses gets none, as one file serves both.
    pub fn ignored_settings(&self, purpose: Purpose) -> Vec<String> {
        let (is_eval, on_servers) = (purpose == Purpose::Eval, self.samples_on_servers(purpose));
        let has_urls = !self.servers.urls.is_empty();
        let has_only_rows = !self.all_envs().iter().any(EnvConfig::has_puzzles);
        let rules: [(bool, &[&str], &str); 10] = [
            (has_only_rows && purpose == Purpose::Rl, &["rl.augment"], ONLY_PUZZLES),
            (
                has_only_rows && purpose != Purpose::Rl,
                &["eval.augment", "eval.attempts", "eval.strategies"],
                ONLY_PUZZLES,
            ),
            (
                is_eval && !on_servers,
                &["servers.urls"],
                r#"the built-in sampler evaluates unless `eval.sampler` is "servers""#,
            ),
            (is_eval && self.eval.temperature == 0.0, &TRUNCATION, "`eval.temperature` is 0"),
            (
                purpose == Purpose::TeacherEval,
                &["eval.temperature", "eval.top_k", "eval.top_p", "eval.min_p", "eval.sampler"],
                "a teacher samples as `[teacher]` says",
            ),
            (is_eval && on_servers, &["devices.eval"], "servers evaluate"),
            (
                on_servers && self.samples_on_servers(Purpose::Eval),
                &["sampler."],
                "servers do all sampling",
            ),
            (on_servers && has_urls, &LAUNCHING, "`servers.urls` names servers that are running"),
            (
                purpose == Purpose::Rl && !on_servers,
                &["servers.", "devices.servers"],
                r#"`servers.api` is "none", so `[sampler]` applies"#,
            ),
            (
                purpose == Purpose::Rl && on_servers && !self.samples_on_servers(Purpose::Eval),
                &["sampler.staleness"],
                "`servers.staleness` applies",
            ),
        ];
        let changed = self.changed_keys();
        let warning = |(_, starts, reason): (bool, &[&str], &str)| {
            let keys =
                changed.iter().filter(|key| starts.iter().any(|start| key.starts_with(start)));
            let keys: Vec<String> = keys.map(|key| format!("`{key}`")).collect();
            (!keys.is_empty()).then(|| format!("ignoring {}: {reason}", keys.join(", ")))
        };
        rules.into_iter().filter(|(applies, ..)| *applies).filter_map(warning).collect()
    }

    /// Those that do not have their defaults, as `section.key`.
    fn changed_keys(&self) -> Vec<String> {
        let [own, defaults] = [self, &Self::default()].map(|config| serde_json::json!(config));
        let entries = |value: &Value| value.as_object().cloned().into_iter().flatten();
        let mut changed = Vec::new();
        for (section, keys) in entries(&own) {
            let differing = entries(&keys).filter(|(key, value)| *value != defaults[&section][key]);
            changed.extend(differing.map(|(key, _)| format!("{section}.{key}")));
        }
        changed
    }
}
