//! Lists the games that can be played: ARC Prize's games in a folder, and games generated from the
//! built-in families.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::path::Path;

use anyhow::Result;
use arc_data::files::{Fingerprint, bad_input, read_json, read_text, suggest};
use serde::Deserialize;
use serde_json::{Value, json};
use walkdir::WalkDir;

/// The built-in families of games. Their rules are in `python/arc_train/games`.
pub const FAMILIES: [&str; 10] =
    ["maze", "lava", "coins", "keys", "ice", "boxes", "gates", "toggles", "colours", "sweep"];
const MAX_GAMES: usize = 1_000_000;
const MAX_LEVELS: usize = 20;
const FOLDER_HINT: &str = "a game is a folder with its Python file and a metadata.json, as ARC Prize's toolkit \
    downloads it";

/// Everything that is needed to start a game.
#[derive(Clone, Debug, PartialEq)]
pub struct GameSpec {
    pub id: String,
    /// The facts that distinguish this game from every other, wherever its files are stored.
    pub facts: Value,
    /// How many actions a human takes for each level. Empty for a generated game, which computes
    /// its baseline when it starts.
    pub(crate) baseline: Vec<usize>,
    /// The argument of the Python driver's `start`, or the reason why the game's files are
    /// unusable.
    pub(crate) request: Result<Value, String>,
}

/// The fields that we read from a game's `metadata.json`.
#[derive(Deserialize)]
struct Metadata {
    game_id: String,
    class_name: Option<String>,
    baseline_actions: Option<Vec<ActionCount>>,
    date_downloaded: Option<String>,
}

/// A whole number that may also be written as `32.0` or `"32"`, as the `arc-agi` package allows.
#[derive(Deserialize)]
#[serde(try_from = "Value")]
struct ActionCount(usize);

impl TryFrom<Value> for ActionCount {
    type Error = &'static str;

    fn try_from(value: Value) -> Result<Self, Self::Error> {
        match value.as_f64().or_else(|| value.as_str()?.trim().parse().ok()) {
            Some(number) if number >= 0.0 && number.fract() == 0.0 => Ok(Self(number as usize)),
            _ => Err("a count of actions must be a whole number, 0 or more"),
        }
    }
}

/// One version of a game in a folder.
struct Download {
    game: GameSpec,
    date: Option<String>,
}

/// Finds all games below a folder. A game's id omits its version, and among several versions the
/// latest download is taken, as `arc-agi` does. A game with broken files is still listed, and fails
/// when it is started.
pub fn find_games(folder: &Path) -> Result<Vec<GameSpec>> {
    if !folder.is_dir() {
        return Err(bad_input(format!("there is no folder {}", folder.display()), FOLDER_HINT));
    }

    let mut newest: BTreeMap<String, Download> = BTreeMap::new();
    let entries = WalkDir::new(folder).follow_links(true).sort_by_file_name().into_iter().flatten();
    for entry in entries.filter(|entry| entry.file_name() == "metadata.json") {
        let download = read_download(entry.path(), folder);
        if newest.get(&download.game.id).is_none_or(|other| download.date > other.date) {
            newest.insert(download.game.id.clone(), download);
        }
    }

    if newest.is_empty() {
        return Err(bad_input(format!("{} holds no games", folder.display()), FOLDER_HINT));
    }
    Ok(newest.into_values().map(|download| download.game).collect())
}

fn read_download(metadata_path: &Path, root: &Path) -> Download {
    let folder = metadata_path.parent().unwrap_or(root);
    let metadata: Metadata = match read_json(metadata_path) {
        Ok(metadata) => metadata,
        Err(error) => return Download { game: unreadable_game(folder, root, &error), date: None },
    };

    let game_id = metadata.game_id;
    let class = metadata.class_name.unwrap_or_else(|| default_class_name(&game_id));
    let source = read_source(folder, &class);
    let digest = Fingerprint::of(&source);
    let baseline: Vec<usize> =
        metadata.baseline_actions.into_iter().flatten().map(|count| count.0).collect();

    let game = GameSpec {
        id: game_id.split('-').next().unwrap_or_default().to_owned(),
        facts: json!({"game": game_id, "source": digest, "baseline_actions": baseline}),
        baseline,
        request: source
            .map(|source| json!({"source": source, "class": class}))
            .map_err(|error| error.to_string()),
    };
    Download { game, date: metadata.date_downloaded }
}

/// A game whose metadata cannot be read is named after its folder.
fn unreadable_game(folder: &Path, root: &Path, error: &anyhow::Error) -> GameSpec {
    let relative = folder.strip_prefix(root).ok().filter(|path| *path != Path::new(""));
    let id = relative.unwrap_or(folder).display().to_string();
    let facts = json!({"game": id});
    GameSpec { id, facts, baseline: Vec::new(), request: Err(error.to_string()) }
}

/// The id's first four characters, capitalised: the game `ls20-1a2b` has the class `Ls20`.
fn default_class_name(game_id: &str) -> String {
    let mut letters = game_id.chars().take(4);
    let initial = letters.next().into_iter().flat_map(char::to_uppercase);
    initial.chain(letters).collect()
}

/// Reads the Python file that is named after the game's class, preferably in lower case.
fn read_source(folder: &Path, class: &str) -> Result<String> {
    if !class.chars().all(|letter| letter.is_alphanumeric() || letter == '_') {
        return Err(bad_input(format!("`{class}` cannot be the name of a class"), FOLDER_HINT));
    }
    let lower_case = folder.join(format!("{}.py", class.to_lowercase()));
    let exact_case = folder.join(format!("{class}.py"));
    if !lower_case.exists() && exact_case.exists() {
        read_text(&exact_case)
    } else {
        read_text(&lower_case)
    }
}

/// Generates `count` games, cycling through `families`, or through all families if none is named.
/// Each game has one level for each entry of `grades`, on a board of at most `max_side` cells a
/// side.
pub fn generate_games(
    families: &[String],
    grades: &[u8],
    count: usize,
    max_side: usize,
    seed: u64,
) -> Result<Vec<GameSpec>> {
    if let Some(name) = families.iter().find(|name| !FAMILIES.contains(&name.as_str())) {
        return Err(bad_input(format!("no family of games is `{name}`"), suggest(name, FAMILIES)));
    }
    let grades = if grades.is_empty() { &[1, 2, 3] } else { grades };
    check_range("count", count, 1..=MAX_GAMES)?;
    check_range("max_side", max_side, 4..=16)?;
    check_range("number of grades", grades.len(), 1..=MAX_LEVELS)?;
    for &grade in grades {
        check_range("grade", grade.into(), 1..=3)?;
    }

    let game = |number: usize| {
        let family = if families.is_empty() {
            FAMILIES[number % FAMILIES.len()]
        } else {
            &families[number % families.len()]
        };
        let id = format!("{family}-{seed}-{number}");
        let facts = json!({"family": family, "seed": id, "side": max_side, "grades": grades});
        GameSpec { id, request: Ok(facts.clone()), facts, baseline: Vec::new() }
    };
    Ok((0..count).map(game).collect())
}

fn check_range(name: &str, value: usize, allowed: RangeInclusive<usize>) -> Result<()> {
    if allowed.contains(&value) {
        return Ok(());
    }
    let hint = format!("choose from {} to {}", allowed.start(), allowed.end());
    Err(bad_input(format!("generated games cannot have a {name} of {value}"), hint))
}
