//! Tests of reading the real datasets in each published layout, and task files as people
//! save them.
#![allow(clippy::unwrap_used)]

use std::fs;

use anyhow::Result;
use arc_data::puzzles::{Catalog, PuzzleTask, fingerprint, write_tasks};

const TASK: &str = r#"{
  "train": [{"input": [[1, 2]], "output": [[2], [1]]}],
  "test": [{"input": [[3, 0]], "output": [[0], [3]]}]
}"#;

/// Saves `bytes` in a file called `name`, and loads the file's tasks.
fn read(name: &str, bytes: impl AsRef<[u8]>) -> Result<Vec<PuzzleTask>> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join(name);
    fs::write(&path, bytes).unwrap();
    Catalog::default().tasks(path.to_str().unwrap())
}

/// The number of tasks, and the number of test outputs in all of them.
fn counts(tasks: &[PuzzleTask]) -> (usize, usize) {
    let test_outputs = tasks.iter().map(|task| task.answers.len()).sum();
    (tasks.len(), test_outputs)
}

#[test]
#[ignore = "needs ../shared"]
fn the_real_datasets_have_their_published_counts_and_equal_the_named_ones() {
    let data = arc_testkit::shared("");
    let catalog = Catalog::new(Some(arc_testkit::arckit_data()));
    let from_files = |path: &str| catalog.tasks(data.join(path).to_str().unwrap()).unwrap();

    for (name, expected) in [
        ("arc-agi-1/training", (400, 416)),
        ("arc-agi-1/evaluation", (400, 419)),
        ("arc-agi-2/training", (1000, 1076)),
        ("arc-agi-2/evaluation", (120, 167)),
    ] {
        let tasks = from_files(name);
        assert_eq!(counts(&tasks), expected, "{name}");
        assert_eq!(fingerprint(&tasks), fingerprint(&catalog.tasks(name).unwrap()), "{name}");
    }

    let kaggle = from_files("arc-agi-2-kaggle/arc-agi_evaluation_challenges.json");
    assert_eq!(counts(&kaggle), (120, 172));
    assert_eq!(kaggle, from_files("arc-agi-2-kaggle"));
    assert_ne!(fingerprint(&kaggle), fingerprint(&from_files("arc-agi-2/evaluation")));
}

#[test]
fn a_task_is_the_same_however_it_was_saved() {
    let clean = read("t.json", TASK).unwrap();
    assert_eq!(clean[0].id, "t");
    assert_eq!(clean[0].answers[0].cells(), [0, 3]);

    let with_bom_and_crlf = format!("\u{feff}{}", TASK.replace('\n', "\r\n\r\n"));
    let saved = [
        with_bom_and_crlf.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        with_bom_and_crlf.into_bytes(),
        TASK.replace('\n', "").into_bytes(),
        TASK.replace("\"test\"", "\"name\": null, \"test\"").into_bytes(),
        TASK.replace('3', "3.0").into_bytes(),
        format!("{{\"t\": {TASK}}}").into_bytes(),
    ];
    for bytes in saved {
        assert_eq!(read("t.json", bytes).unwrap(), clean);
    }

    let file = tempfile::Builder::new().suffix(".jsonl").tempfile().unwrap();
    write_tasks(file.path(), &clean).unwrap();
    assert_eq!(read("other.jsonl", fs::read(file.path()).unwrap()).unwrap(), clean);
}

#[test]
fn tasks_that_follow_a_list_of_pairs_are_refused() {
    let pair = r#"{"input": [[1]], "output": [[2]]}"#;
    let task = TASK.replace('\n', "");
    // Three padded tasks together hold too many values to be parsed at once.
    let padded = task.replacen('{', &format!(r#"{{"notes": {:?},"#, vec![0; 1_500_000]), 1);

    for task in [task, padded] {
        let tasks = format!(r#"{{"a": {task}, "b": {task}, "c": {task}}}"#);
        assert_eq!(read("t.jsonl", &tasks).unwrap().len(), 3);

        let error = read("t.jsonl", format!("{pair}\n{pair}\n{tasks}\n")).unwrap_err().to_string();
        assert!(error.contains("t.jsonl:3: it follows a list of pairs"), "{error}");
    }
}

#[test]
fn a_bad_grid_is_refused_with_its_task_and_place() {
    let too_wide = format!("[{:?}]", [0; 101]);
    for (grid, cause) in [
        ("[[3, 0], [1]]", "ragged grid: row 1 has 1 cells"),
        ("[[3, 10]]", "row 0, column 1 holds 10"),
        ("[[-1]]", "row 0, column 0 holds -1"),
        ("[[1.5]]", "row 0, column 0 holds 1.5"),
        ("[[true]]", "row 0, column 0 holds true"),
        ("[[]]", "the grid is empty"),
        (&too_wide, "the grid is 1x101"),
    ] {
        let error = read("abc.json", TASK.replace("[[3, 0]]", grid)).unwrap_err().to_string();
        assert!(error.contains(&format!("task abc: test[0].input: {cause}")), "{error}");
    }
}
