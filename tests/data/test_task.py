import copy
import hashlib
from types import SimpleNamespace

import pytest
from tokenizers.processors import TemplateProcessing

import optablate_lite as oa
from optablate_lite.data.task import Prompt, describe_task, stable_hash, task_to_score

TEXTS = [f"Then {number} walked to the" for number in range(20)]


def with_tokenizer(model, change):
    tokenizer = copy.deepcopy(model.tokenizer)
    change(tokenizer)
    return SimpleNamespace(tokenizer=tokenizer, cfg=model.cfg, original_model=model.original_model)


def adds_bos(tokenizer):
    processor = TemplateProcessing("<|endoftext|> $A", special_tokens=[("<|endoftext|>", 0)])
    tokenizer.backend_tokenizer.post_processor = processor
    assert tokenizer.encode("a")[0] == 0


@pytest.mark.parametrize("change", [lambda _: None, adds_bos, lambda t: setattr(t, "bos_token", None)])
@pytest.mark.parametrize("opening", ["", "<|endoftext|>", "<|endoftext|>" * 2])
def test_a_prompt_gets_exactly_one_bos(model, change, opening):
    task = oa.Task.from_prompts(with_tokenizer(model, change), TEXTS)
    words = model.tokenizer.encode("Then the", add_special_tokens=False)
    assert task.tokenize(opening + "Then the").tolist() == [[0, *words]]


def test_a_split_loses_nothing_keeps_repeats_together_and_ignores_order(model):
    task = oa.Task.from_prompts(model, TEXTS * 2)
    splits = [[prompt.text for prompt in split] for split in (task.train, task.validation, task.test)]
    assert [len(split) for split in splits] == [24, 6, 10]
    assert sum(len(set(split)) for split in splits) == len(TEXTS)
    assert oa.Task.from_prompts(model, TEXTS[::-1] * 2).test == task.test
    assert oa.Task.from_prompts(model, TEXTS * 2, seed=1).test != task.test


def test_given_test_prompts_stay_whole_and_in_order(model):
    task = oa.Task.from_prompts(model, TEXTS[:5], test_prompts=TEXTS[:4:-1])
    assert [prompt.text for prompt in task.test] == TEXTS[:4:-1]


def test_trailing_spaces_are_kept_with_one_warning(model):
    with pytest.warns(
        UserWarning, match=r"2 prompt\(s\) end in a space \(first: prompts, row 21\)"
    ) as caught:
        task = oa.Task.from_prompts(model, [*TEXTS, "to ", "the "])
    assert len(caught) == 1
    assert "to " in [prompt.text for prompt in (*task.train, *task.validation, *task.test)]


@pytest.mark.parametrize(
    ("prompts", "counterfactuals", "message"),
    [
        ([], None, "There are no prompts"),
        (TEXTS[:4] * 3, None, "4 distinct prompts are too few .* at least 5"),
        (
            [*TEXTS, " the" * 48],
            None,
            "row 21: the prompt has 49 tokens with BOS, and the model's context is 48",
        ),
        ([*TEXTS, " "], None, "row 21: the prompt is empty"),
        ([*TEXTS, 3], None, "row 21: the prompt: expected text"),
        ("Then the", None, "not as one string"),
        (TEXTS, TEXTS[1:], "20 prompts but 19 counterfactuals"),
        (TEXTS, [*TEXTS[:19], None], "row 20: the counterfactual is missing"),
        (["Then the"], ["Then"], r"row 1: .* 2 tokens, \['Then', ' the'\], .* has 1, \['Then'\]"),
    ],
)
def test_bad_prompts_are_refused(model, prompts, counterfactuals, message):
    with pytest.raises(ValueError, match=message):
        oa.Task.from_prompts(model, prompts, counterfactuals)


def test_a_task_refuses_a_model_with_another_tokeniser(model, load, task):
    task.encoder.require(load("llama"))
    with pytest.raises(ValueError, match="another tokeniser"):
        task.encoder.require(with_tokenizer(model, lambda tokenizer: tokenizer.add_tokens(["zebra"])))


def test_the_first_few_of_a_split_are_not_copies_of_one_prompt(model):
    task = oa.Task.from_prompts(model, TEXTS * 30)
    assert all(len(set(split[:30])) == len(set(split)) for split in (task.validation, task.test))
    assert len(set(task.train[:30])) > 8


def test_test_prompts_that_are_also_for_training_get_a_warning(model):
    with pytest.warns(UserWarning, match=r"2 test prompt\(s\) are training prompts too"):
        oa.Task.from_prompts(model, TEXTS[:5], test_prompts=TEXTS[3:])


def test_warnings_point_at_the_users_call(model):
    with pytest.warns(UserWarning, match="training prompts too|end in a space") as caught:
        oa.Task.from_prompts(model, ["to ", "the"], test_prompts=["the"])
    assert [warning.filename for warning in caught] == [__file__] * 2


def test_prompts_to_score_are_all_for_testing_in_their_order(model):
    task = task_to_score(model, TEXTS)
    assert [prompt.text for prompt in task.test] == TEXTS
    assert task.train == task.validation == []


def test_a_warning_about_prompts_to_score_points_at_the_users_call(model, task, small_budget):
    fitted = oa.ablate(model, task, ["m1"], ["mean"], budget=small_budget)
    with pytest.warns(UserWarning, match="end in a space") as caught:
        oa.score_constants(model, ["the", "to "], fitted, budget=small_budget)
    assert caught[0].filename == __file__


def test_the_stable_hash_is_the_first_63_bits_of_sha256():
    # From: printf "(0, 'train', 7)" | sha256sum
    assert stable_hash(0, "train", 7) == 0xDF90CE77349B3B28 >> 1


def test_a_manifest_hashes_each_splits_tokens_as_stored_runs_did(task):
    train = [Prompt("secret", (0, 5), (0, 6))]
    test = [Prompt("secret", (0, 7))]
    described = describe_task(oa.Task("prompts", train, [], test, task.encoder, seed=3))
    assert described["sha256"] == hashlib.sha256(b"[((0, 5), (0, 6))][][((0, 7), None)]").hexdigest()
    assert "secret" not in str(described)
