import optablate_lite as oa
from optablate_lite.data.ioi import WORDS


def test_the_answer_is_named_once_and_the_subject_twice_in_both_orders(task):
    prompts = task.train[:30]
    assert all((p.tokens.count(p.answer), p.tokens.count(p.distractor)) == (1, 2) for p in prompts)
    kinds = {(i % 15, p.tokens.index(p.answer) < p.tokens.index(p.distractor)) for i, p in enumerate(prompts)}
    assert len(kinds) == 2 * len(WORDS["templates"])


def test_a_counterfactual_differs_only_in_three_new_names(task):
    for prompt in task.test[:30]:
        changed = {
            new: old for old, new in zip(prompt.tokens, prompt.counterfactual, strict=True) if old != new
        }
        assert len(changed) == 3
        assert set(changed.values()) == {prompt.answer, prompt.distractor}
        assert not set(changed) & set(prompt.tokens)


def test_no_text_is_in_two_splits_under_any_seed(model, task):
    train = {prompt.text for prompt in task.train[:600]}
    other = oa.ioi(model, seed=1)
    assert other.train[0] != task.train[0] == oa.ioi(model).train[0]
    assert not train & {prompt.text for prompt in task.validation[:60] + task.test[:60] + other.test[:60]}
