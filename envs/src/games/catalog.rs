//! Which games there are: those in a folder, and those of our own families.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::Result;
use arc_data::files::{Fingerprint, bad_input, read_json, read_text, suggest};
use serde::Deserialize;
use serde_json::{Value, json};
use walkdir::WalkDir;

/// Their rules are in `python/arc_train/games`.
pub const FAMILIES: [&str; 10] =
    ["maze", "lava", "coins", "keys", "ice", "boxes", "gates", "toggles", "colours", "sweep"];
const MOST_GAMES: usize = 1_000_000;
const MOST_LEVELS: usize = 20;
const HINT: &str = "a game is a folder with its Python file and a metadata.json, as ARC Prize's toolkit \
    downloads it";

/// A game that can be started.
#[derive(Clone, Debug, PartialEq)]
pub struct GameSpec {
    pub id: String,
    /// What tells it from any other game, wherever its files are.
    pub facts: Value,
    /// A human's actions for each level. Our own games work theirs out when they start.
    pub(crate) baseline: Vec<usize>,
    /// What the driver's `start` takes, or why the game's files cannot be used.
    pub(crate) request: Result<Value, String>,
}

#[derive(Deserialize)]
struct Metadata {
    game_id: String,
    class_name: Option<String>,
    baseline_actions: Option<Vec<Count>>,
    date_downloaded: Option<String>,
}

/// `arc-agi` also takes `32.0` and `"32"`.
#[derive(Deserialize)]
#[serde(try_from = "Value")]
struct Count(usize);

impl TryFrom<Value> for Count {
    type Error = &'static str;

    fn try_from(value: Value) -> Result<Self, Self::Error> {
        let number = value.as_f64().or_else(|| value.as_str()?.trim().parse().ok());
        let whole = number.filter(|number| *number >= 0.0 && number.fract() == 0.0);
        whole.map(|number| Self(number as usize)).ok_or("it is no count of actions")
    }
}

/// All below a folder, by their ids without the version. Of several versions the one that was
/// downloaded last is taken, as `arc-agi` does. A game with broken files fails when it is started.
pub fn find_games(folder: &Path) -> Result<Vec<GameSpec>> {
    if !folder.is_dir() {
        return Err(bad_input(format!("there is no folder {}", folder.display()), HINT));
    }
    let mut newest: BTreeMap<String, (Option<String>, GameSpec)> = BTreeMap::new();
    let entries = WalkDir::new(folder).follow_links(true).sort_by_file_name();
    for entry in entries.into_iter().flatten().filter(|e| e.file_name() == "metadata.json") {
        let (date, game) = read_game(entry.path(), folder);
        if newest.get(&game.id).is_none_or(|(other, _)| date > *other) {
            newest.insert(game.id.clone(), (date, game));
        }
    }
    if newest.is_empty() {
        return Err(bad_input(format!("{} holds no games", folder.display()), HINT));
    }
    Ok(newest.into_values().map(|(_, game)| game).collect())
}

/// With the date of its download.
fn read_game(metadata: &Path, root: &Path) -> (Option<String>, GameSpec) {
    let folder = metadata.parent().unwrap_or(root);
    let Metadata { game_id, class_name, baseline_actions, date_downloaded } =
        match read_json(metadata) {
            Ok(metadata) => metadata,
            Err(error) => {
                let id = folder.strip_prefix(root).ok().filter(|own| *own != Path::new(""));
                let (id, request) = (id.unwrap_or(folder).display(), Err(error.to_string()));
                let (facts, baseline) = (json!({"game": id.to_string()}), Vec::new());
                return (None, GameSpec { id: id.to_string(), facts, baseline, request });
            }
        };
    let class = class_name.unwrap_or_else(|| {
        let mut letters = game_id.chars().take(4);
        letters.next().into_iter().flat_map(char::to_uppercase).chain(letters).collect()
    });
    let files: [PathBuf; 2] =
        [class.to_lowercase(), class.clone()].map(|name| folder.join(format!("{name}.py")));
    let source = match class.chars().all(|letter| letter.is_alphanumeric() || letter == '_') {
        true => read_text(files.iter().find(|file| file.exists()).unwrap_or(&files[0])),
        false => Err(bad_input(format!("`{class}` cannot be the name of a class"), HINT)),
    };
    let baseline = Vec::from_iter(baseline_actions.into_iter().flatten().map(|Count(count)| count));
    let digest = Fingerprint::of(&source);
    let game = GameSpec {
        id: game_id.split('-').next().unwrap_or_default().to_owned(),
        facts: json!({"game": game_id, "source": digest, "baseline_actions": baseline}),
        baseline,
        request: source
            .map(|source| json!({"source": source, "class": class}))
            .map_err(|error| error.to_string()),
    };
    (date_downloaded, game)
}

/// `count` games, of the families in turn, or of all. Each has a level for each of `grades`, on a
/// board of at most `side` cells.
pub fn generate_games(
    families: &[String],
    grades: &[u8],
    (count, side, seed): (usize, usize, u64),
) -> Result<Vec<GameSpec>> {
    if let Some(name) = families.iter().find(|name| !FAMILIES.contains(&&name[..])) {
        return Err(bad_input(format!("no family of games is `{name}`"), suggest(name, FAMILIES)));
    }
    let grades = if grades.is_empty() { &[1, 2, 3] } else { grades };
    let limits = [("count", count, 1..=MOST_GAMES), ("max_side", side, 4..=16)]
        .into_iter()
        .chain([("number of grades", grades.len(), 1..=MOST_LEVELS)])
        .chain(grades.iter().map(|&grade| ("grade", grade.into(), 1..=3)));
    for (name, value, range) in limits {
        if !range.contains(&value) {
            let hint = format!("choose from {} to {}", range.start(), range.end());
            return Err(bad_input(
                format!("generated games cannot have a {name} of {value}"),
                hint,
            ));
        }
    }
    let game = |number: usize| {
        let family = match families.len() {
            0 => FAMILIES[number % FAMILIES.len()],
            length => &families[number % length],
        };
        let id = format!("{family}-{seed}-{number}");
        let facts = json!({"family": family, "seed": id, "side": side, "grades": grades});
        GameSpec { id, request: Ok(facts.clone()), facts, baseline: Vec::new() }
    };
    Ok((0..count).map(game).collect())
}
