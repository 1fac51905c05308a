//! A config's environments, and the lists of tasks that are played in them.

use anyhow::Result;
use arc_data::files::{bad_input, suggest};
use arc_envs::games::{GameSpec, games_of};
use arc_envs::puzzles::PythonTool;
use arc_envs::{EnvConfig, EnvKind, EnvSettings, PUZZLES, TaskSource};
use serde_json::Value;

use crate::config::Config;

/// The name of the environment that `play` adds to a config that has no environment for games.
const GAMES: &str = "games";

impl Config {
    /// The environment `[envs.NAME]`, or `[env]` if `name` is `None`.
    pub fn env_named(&self, name: Option<&str>) -> Result<EnvConfig> {
        let mut env = EnvConfig::new(name, self.env_settings(name)?, &self.harness);
        env.games = self.games.clone();
        env.rl_steps = self.rl.steps;
        Ok(env)
    }

    fn env_settings(&self, name: Option<&str>) -> Result<EnvSettings> {
        let Some(name) = name else { return Ok(self.env.clone()) };
        if let Some(settings) = self.envs.get(name) {
            return Ok(settings.clone());
        }
        if name == PUZZLES {
            return Ok(EnvSettings::default());
        }
        let known_names = self.envs.keys().map(String::as_str).chain([PUZZLES]);
        Err(bad_input(format!("there is no `[envs.{name}]`"), suggest(name, known_names)))
    }

    /// `[env]` first, and then, sorted by name, each environment that `[envs]` defines or a list of
    /// tasks selects. Unknown names are skipped here, and [`Config::validate`] reports them.
    pub fn all_envs(&self) -> Vec<EnvConfig> {
        let mut names = vec![None];
        names.extend(self.envs.keys().map(|name| Some(name.as_str())));
        names.extend(self.task_sources().map(|entry| entry.env.as_deref()));
        names.sort_unstable();
        names.dedup();
        names.into_iter().filter_map(|name| self.env_named(name).ok()).collect()
    }

    /// The description of the harness that is stored with an adapter: the record of the only
    /// environment, or a list with one record for each environment.
    pub fn harness_record(&self) -> Value {
        let mut records: Vec<Value> = self.all_envs().iter().map(EnvConfig::record).collect();
        if records.len() == 1 { records.remove(0) } else { records.into() }
    }

    /// The `tasks` of the stage `distill`, `rl` or `eval`. The default lists hold puzzles, so if
    /// `[env]` is of another kind, a list that has its default value counts as empty.
    pub fn tasks_of(&self, stage: &str) -> &[TaskSource] {
        let entries = self.task_list(stage);
        if self.env.kind != EnvKind::PUZZLES && entries == Self::default().task_list(stage) {
            return &[];
        }
        entries
    }

    fn task_list(&self, stage: &str) -> &[TaskSource] {
        match stage {
            "distill" => &self.distill.tasks,
            "rl" => &self.rl.tasks,
            _ => &self.eval.tasks,
        }
    }

    /// The entries of `distill.tasks`, `rl.tasks` and `eval.tasks`.
    pub fn task_sources(&self) -> impl Iterator<Item = &TaskSource> {
        self.distill.tasks.iter().chain(&self.rl.tasks).chain(&self.eval.tasks)
    }

    /// Adjusts the config for `play`. `eval.tasks` becomes the games in `folder`. Without a folder,
    /// `eval.tasks` keeps only its entries that are games.
    pub fn with_games(mut self, folder: Option<&str>) -> Result<Self> {
        let game_envs = self.all_envs().into_iter().filter(EnvConfig::has_games);
        let mut env_names: Vec<Option<String>> = game_envs.map(|env| env.name).collect();

        if let Some(folder) = folder {
            if env_names.is_empty() {
                let settings = EnvSettings { kind: EnvKind::GAMES, ..EnvSettings::default() };
                self.envs.insert(GAMES.to_owned(), settings);
                env_names.push(Some(GAMES.to_owned()));
            }
            self.eval.tasks = vec![TaskSource { env: env_names.remove(0), ..folder.into() }];
        } else {
            self.eval.tasks = self.tasks_of("eval").to_vec();
            self.eval.tasks.retain(|entry| env_names.contains(&entry.env));
        }

        if self.eval.tasks.is_empty() {
            return Err(bad_input("`eval.tasks` has no games", "name their folder with --games"));
        }
        self.validate()?;
        Ok(self)
    }

    /// The name of the environment that `submit` plays in, which is the first that has puzzles.
    /// `None` means `[env]`.
    pub fn puzzle_env(&self) -> Option<String> {
        match self.all_envs().into_iter().find(EnvConfig::has_puzzles) {
            Some(env) => env.name,
            None => Some(PUZZLES.to_owned()),
        }
    }

    /// The games of `eval.tasks`. Every entry of that list must be a source of games.
    pub fn eval_games(&self) -> Result<Vec<GameSpec>> {
        let mut games = Vec::new();
        for entry in &self.eval.tasks {
            games.extend(games_of(entry)?);
        }
        Ok(games)
    }

    /// Checks that the lists of tasks, the environments and `[harness]` fit together.
    pub(crate) fn check_envs(&self) -> Result<()> {
        if self.distill.tasks.iter().chain(&self.eval.tasks).any(|entry| entry.weight.is_some()) {
            let hint = "leave it out: `distill` and `eval` play every task";
            return Err(bad_input("only entries of `rl.tasks` have a `weight`", hint));
        }

        let envs = self.all_envs();
        for env in &envs {
            if let Some((message, hint)) = env.settings.conflict(&env.section()) {
                return Err(bad_input(message, hint));
            }
        }

        if self.harness.python == PythonTool::None && envs.iter().any(EnvConfig::has_games) {
            let message = "games are played from code, and `harness.python` is \"none\"";
            return Err(bad_input(message, "leave that key out"));
        }
        let has_puzzle_options = self.harness != self.harness.without_puzzle_options();
        if has_puzzle_options && !envs.iter().any(EnvConfig::has_puzzles) {
            let message = "`[harness]` has an option of puzzles, and no environment has puzzles";
            let hint = "rows and games use only `prompt`, `python`, `system`, `template`, `tools` \
                        and `personas`";
            return Err(bad_input(message, hint));
        }
        Ok(())
    }
}
