"""An adapter is used only as it was trained, and a score names the weights that earned it."""

import shutil

import letters
import pytest
import torch
from conftest import options, wait_for
from letters import checksum, result_of
from peft import LoraConfig, get_peft_model
from records import assistant, labels_of, read_lines, trace, user, write_lines
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

pytestmark = pytest.mark.slow


def test_a_bare_command_reads_the_edited_config_with_the_runs_settings(guesser):
    guesser("sft", "run.toml", "--set=rl.groups=3")
    letters.edit_config(guesser.folder, "steps = 4", "steps = 1")
    text = guesser("rl", "--set=rl.refills=0").stderr

    assert "using run.toml --set rl.groups=3" in text

    (line,) = read_lines(guesser.folder / "run/rl/metrics.jsonl")
    assert line["groups"] == 3


def test_an_adapter_is_refused_on_other_weights_and_in_another_format(guesser, tiny):
    other = shutil.copytree(tiny, guesser.folder / "other")
    tensors = load_file(other / "model.safetensors")
    save_file({name: -tensor for name, tensor in tensors.items()}, other / "model.safetensors")

    guesser("export", "run.toml", "--out=exported")

    elsewhere = ["run.toml", "--set=run.dir=new"]
    for command in (
        ["eval", *elsewhere, "--checkpoint=run/sft"],
        ["rl", *elsewhere, "--set=rl.start_from=exported"],
        ["export", *elsewhere, "--checkpoint=exported", "--out=relabelled"],
    ):
        assert "was trained on" in guesser.refusal(*command, "--set=model.name=other")

    command = ["eval", "run.toml", "--set=run.dir=newer", "--checkpoint=exported"]
    text = guesser.refusal(*command, "--set=model.chat_format=qwen3.5")
    assert "trained in the chat format qwen3," in text


def test_eval_uses_the_adapters_harness_and_stores_results_of_another_separately(guesser):
    guesser("rl", "run.toml", *options(harness={"system": "Go."}, rl={"steps": 1}))
    evaluate = ["eval", "run.toml", "--checkpoint=rl", "--set=eval.samples=1"]
    guesser(*evaluate)

    own = result_of(guesser.folder, "rl")
    assert own["harness"]["system"] == "Go."

    guesser(*evaluate, "--set=harness.system=Stop.")
    (other,) = (guesser.folder / "run/eval").glob("rl-harness-*")
    assert result_of(guesser.folder, "rl") == own
    assert result_of(guesser.folder, other.name)["harness"]["system"] == "Stop."


def test_a_rank_that_conflicts_with_the_starting_adapter_is_refused_by_plan_too(guesser):
    for command in ("plan", "rl"):
        assert "`lora.rank`" in guesser.refusal(command, "run.toml", "--set=lora.rank=4")


def peft_adapter(folder, tiny, **settings):
    """Saves an adapter made by peft as `foreign`, with one trace to train on. Returns its model."""
    torch.manual_seed(0)
    config = LoraConfig(r=4, init_lora_weights=False, **settings)
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(tiny), config)
    model.save_pretrained(folder / "foreign")
    write_lines(folder / "traces.jsonl", [trace(user("Q1"), assistant("A"))])
    letters.edit_config(folder, "[lora]\nrank = 8", "")
    return model


FROM_FOREIGN = options(run={"dir": "new"}, sft={"start_from": "foreign", "steps": 1})


@pytest.mark.parametrize(
    "settings",
    [{}, {"use_rslora": True, "target_modules": "all-linear"}, {"lora_alpha": 2.5}],
    ids=str,
)
def test_an_adapter_from_peft_gives_the_same_loss_as_in_peft(guesser, tiny, settings):
    model = peft_adapter(guesser.folder, tiny, **settings)

    (masked,) = guesser.json("mask", "traces.jsonl", "--model", tiny)
    batch = {"input_ids": torch.tensor([masked["input_ids"]])}
    batch["labels"] = torch.tensor([labels_of(masked)])
    guesser("sft", "run.toml", *FROM_FOREIGN)

    (line,) = read_lines(guesser.folder / "new/sft/metrics.jsonl")
    assert line["loss"] == pytest.approx(model(**batch).loss.item(), rel=1e-4)


@pytest.mark.parametrize(
    "settings", [{"use_dora": True}, {"modules_to_save": ["lm_head"]}], ids=str
)
def test_an_adapter_that_is_no_plain_lora_gets_the_hint_to_merge_it(guesser, tiny, settings):
    peft_adapter(guesser.folder, tiny, **settings)
    assert "merge" in guesser.refusal("plan", "run.toml", *FROM_FOREIGN).partition("hint:")[2]


def test_rl_resumes_after_more_sft_has_replaced_its_start(guesser):
    run = guesser.folder / "run"
    start = checksum(run / "sft/adapter")

    guesser("rl", "run.toml", "--set=rl.steps=2")
    more = options(sft={"steps": 130, "checkpoint_every": 2}, run={"keep_checkpoints": 1})
    guesser("sft", "run.toml", *more)

    assert "resuming after step 2" in guesser("rl", "run.toml").stderr
    assert checksum(run / "rl/start") == start != checksum(run / "sft/adapter")

    guesser("export", "run.toml", "--out=out")
    assert "`sft`, steps 1 to 120:" in (guesser.folder / "out/README.md").read_text()


def test_a_score_names_the_weights_that_played_though_training_has_replaced_them(guesser):
    folder = guesser.folder
    wait_for_go = """
        if n == 224:
            pathlib.Path("playing").touch()
            while not os.path.exists("go"): time.sleep(0.02)
    """
    letters.write_reward(folder, "is_right", before=wait_for_go)

    guesser("rl", "run.toml", "--set=rl.steps=1")
    played = checksum(folder / "run/rl/adapter")
    with guesser.background("eval", "run.toml", "--checkpoint=rl") as evaluation:
        wait_for((folder / "playing").exists, evaluation)
        guesser("rl", "run.toml")
        (folder / "go").touch()
        assert evaluation.wait() == 0

    assert (
        result_of(folder, "rl")["adapter_sha256"] == played != checksum(folder / "run/rl/adapter")
    )


def test_trained_tasks_are_recognised_by_their_text_and_inherited_by_later_runs(guesser):
    write_lines(guesser.folder / "seen.jsonl", letters.rows([307, 308]))
    seen = "--set=eval.tasks=seen.jsonl"

    assert "overlap" in guesser.refusal("sft", "run.toml", seen, "--set=run.dir=first")

    guesser("export", "run.toml", "--out=exported")
    second = ["run.toml", "--set=run.dir=second"]
    guesser("rl", *second, *options(rl={"start_from": "exported", "steps": 1}))
    evaluate = ["eval", *second, seen, "--checkpoint=rl"]
    assert "rl was trained on 1 of the tasks" in guesser.refusal(*evaluate)

    (result,) = guesser.json(*evaluate, "--set=eval.overlaps=allow")
    assert result["sets"][0]["trained_on"] == 1


def test_held_out_tasks_are_kept_from_sft_or_chosen_among_those_it_did_not_see(guesser):
    folder = guesser.folder
    numbers = range(300, 440, 7)
    held_out = options(rl={"validation": 0.2, "validation_samples": 1, "steps": 1})
    # With this many groups, one step draws every training task.
    held_out += options(rl={"groups": 25, "group_size": 4, "refills": 0})

    def played_prompts(run):
        paths = (folder / run).glob("rl/episodes/*")
        return {episode["messages"][0]["content"] for path in paths for episode in read_lines(path)}

    write_lines(folder / "train.jsonl", letters.rows(numbers))
    assert "was trained on all but 0" in guesser.refusal("rl", "run.toml", *held_out)

    unseen = letters.rows(range(100, 105))
    write_lines(folder / "train.jsonl", letters.rows(numbers) + unseen)

    guesser("rl", "run.toml", *held_out)

    assert played_prompts("run") == {f"Q{n}" for n in numbers}

    write_lines(folder / "train.jsonl", letters.rows(numbers))
    anew = ["run.toml", *held_out, "--set=run.dir=anew"]
    # Each prompt has three traces.
    assert "12 dropped" in guesser("sft", *anew).stderr

    guesser("rl", *anew)
    assert len(played_prompts("anew")) == 16

    unplayed = [row for row in letters.rows(numbers) if row["prompt"] not in played_prompts("anew")]
    write_lines(folder / "held.jsonl", unplayed)
    (result,) = guesser.json("eval", *anew, "--checkpoint=rl", "--set=eval.tasks=held.jsonl")
    assert result["tasks"] == 4
    assert result["sets"][0]["trained_on"] == 0
