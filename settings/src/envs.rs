//! The environments of a config, and which of them each entry of a list of tasks is played in.

use anyhow::Result;
use arc_data::files::{bad_input, suggest};
use arc_envs::games::{GameSpec, games_of};
use arc_envs::puzzles::PythonTool;
use arc_envs::{EnvConfig, EnvKind, EnvSettings, PUZZLES};
use arc_rollout::Segmenting;
use serde_json::Value;

use crate::config::Config;
use arc_envs::TaskSource;

/// `play` adds an environment of this name to a config that has none for games.
const GAMES: &str = "games";
/// How many contexts an episode has by default, if they are summarised.
const CONTEXTS: usize = 4;

impl Config {
    /// `None` is `[env]`.
    pub fn env_named(&self, name: Option<&str>) -> Result<EnvConfig> {
        let settings = match name.map(|name| (name, self.envs.get(name))) {
            None => self.env.clone(),
            Some((_, Some(settings))) => settings.clone(),
            Some((PUZZLES, None)) => EnvSettings::default(),
            Some((name, None)) => {
                let hint = suggest(name, self.envs.keys().map(String::as_str).chain([PUZZLES]));
                return Err(bad_input(format!("there is no `[envs.{name}]`"), hint));
            }
        };
        let mut env = EnvConfig::new(name, settings, &self.harness);
        env.games = self.games.clone();
        env.rl_steps = self.rl.steps;
        Ok(env)
    }

    /// `[env]`, and all that are defined or named beside it.
    pub fn all_envs(&self) -> Vec<EnvConfig> {
        let mut names: Vec<_> = self.task_sources().map(|source| source.env.as_deref()).collect();
        names.extend(self.envs.keys().map(|name| Some(&name[..])).chain([None]));
        names.sort_unstable();
        names.dedup();
        names.into_iter().flat_map(|name| self.env_named(name)).collect()
    }

    /// What adapters record: that of the one environment, or a list.
    pub fn harness_record(&self) -> Value {
        let mut records: Vec<Value> = self.all_envs().iter().map(EnvConfig::record).collect();
        if records.len() == 1 { records.remove(0) } else { records.into() }
    }

    pub fn segmenting(&self) -> Segmenting<'_> {
        let whole = |context| self.episode.max_tokens.unwrap_or(CONTEXTS * context);
        Segmenting {
            episode_tokens: self.episode.context_tokens.map(whole),
            personas: &self.harness.personas,
        }
    }

    /// Whether an episode can have more than one.
    pub fn has_segments(&self) -> bool {
        self.episode.context_tokens.is_some() || self.harness.personas.len() > 1
    }

    /// The `tasks` of `distill`, `rl` or `eval`. The defaults are puzzles, so with another kind of
    /// `[env]` a list that is left out is empty.
    pub fn tasks_of(&self, stage: &str) -> &[TaskSource] {
        let own = self.list(stage);
        if self.env.kind != EnvKind::PUZZLES && own == Self::default().list(stage) {
            &[]
        } else {
            own
        }
    }

    /// The config of `play`: `eval.tasks` is the games in `folder`, or else its own entries of games.
    pub fn with_games(mut self, folder: Option<&str>) -> Result<Self> {
        let all = self.all_envs();
        let mut names = all.iter().filter(|env| env.has_games()).map(|env| env.name.clone());
        self.eval.tasks = match folder {
            Some(folder) => {
                let env = names.next().unwrap_or_else(|| {
                    let settings = EnvSettings { kind: EnvKind::GAMES, ..EnvSettings::default() };
                    self.envs.insert(GAMES.to_owned(), settings);
                    Some(GAMES.to_owned())
                });
                vec![TaskSource { env, ..folder.into() }]
            }
            None => {
                let names: Vec<_> = names.collect();
                self.tasks_of("eval")
                    .iter()
                    .filter(|each| names.contains(&each.env))
                    .cloned()
                    .collect()
            }
        };
        if self.eval.tasks.is_empty() {
            return Err(bad_input("`eval.tasks` has no games", "name their folder with --games"));
        }
        self.validate().map(|()| self)
    }

    /// The name of the environment that `submit` plays in: the first that has puzzles.
    pub fn puzzle_env(&self) -> Option<String> {
        let own = self.all_envs().into_iter().find(EnvConfig::has_puzzles);
        own.map_or(Some(PUZZLES.to_owned()), |env| env.name)
    }

    /// All of `eval.tasks`, whose entries must be games.
    pub fn eval_games(&self) -> Result<Vec<GameSpec>> {
        Ok(self.eval.tasks.iter().map(games_of).collect::<Result<Vec<_>>>()?.concat())
    }

    /// The entries of all three lists.
    pub fn task_sources(&self) -> impl Iterator<Item = &TaskSource> {
        self.distill.tasks.iter().chain(&self.rl.tasks).chain(&self.eval.tasks)
    }

    pub(crate) fn check_envs(&self) -> Result<()> {
        if self.distill.tasks.iter().chain(&self.eval.tasks).any(|source| source.weight.is_some()) {
            let hint = "leave it out: `distill` and `eval` play every task";
            return Err(bad_input("only entries of `rl.tasks` have a `weight`", hint));
        }
        let all = self.all_envs();
        if let Some((message, hint)) =
            all.iter().find_map(|env| env.settings.conflict(&env.section()))
        {
            return Err(bad_input(message, hint));
        }
        if self.harness.python == PythonTool::None && all.iter().any(EnvConfig::has_games) {
            let message = "games are played from code, and `harness.python` is \"none\"";
            return Err(bad_input(message, "leave that key out"));
        }
        if self.harness != self.harness.without_puzzle_options()
            && !all.iter().any(EnvConfig::has_puzzles)
        {
            let message = "`[harness]` has an option of puzzles, and no environment has puzzles";
            return Err(bad_input(
                message,
                "rows and games use only `prompt`, `python`, `system`, `template`, `tools` and `personas`",
            ));
        }
        Ok(())
    }

    fn list(&self, stage: &str) -> &[TaskSource] {
        match stage {
            "distill" => &self.distill.tasks,
            "rl" => &self.rl.tasks,
            _ => &self.eval.tasks,
        }
    }
}
