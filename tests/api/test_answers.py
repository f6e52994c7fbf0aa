"""Answers, spans, chats, metrics and the positions that are scored."""

import copy
import json

import pandas as pd
import pytest
import torch
from typer.testing import CliRunner

import optablate_lite as oa
from optablate_lite import minimal
from optablate_lite.cli import app
from optablate_lite.data.ioi import WORDS

pytestmark = pytest.mark.filterwarnings("ignore:For . component")
NAMES = WORDS["names"][:41]


@pytest.fixture(scope="module")
def rows():
    """Answers of one, two and three tokens, after prompts of two lengths."""
    return pd.DataFrame(
        {
            "prompt": [f"Then, {name} went to{' the' * (i % 2)}" for i, name in enumerate(NAMES[:-1])],
            "counterfactual": [f"Then, {name} went to{' the' * (i % 2)}" for i, name in enumerate(NAMES[1:])],
            "answer": [["school", "Mary and", "store to John"][i % 3] for i in range(40)],
            "distractor": "Paul",
            "Subject": NAMES[:-1],
        }
    )


@pytest.fixture(scope="module")
def answered(model, rows):
    return oa.Task.from_prompts(
        model,
        rows.prompt,
        rows.counterfactual,
        answers=rows.answer,
        distractors=rows.distractor,
        spans={"subject": rows.Subject},
    )


@torch.no_grad()
def both_runs(model, tokens, hooks):
    tokens = torch.tensor([tokens])
    return model(tokens)[0].log_softmax(-1), model.run_with_hooks(tokens, fwd_hooks=hooks)[0].log_softmax(-1)


@pytest.mark.parametrize("score_at", ["last", "answer", "all"])
@pytest.mark.parametrize("component", ["a1.h2", "m2"])
def test_gaps_and_metrics_are_those_of_plain_hooks(model, answered, small_budget, score_at, component):
    metrics = "accuracy,logit_diff,answer_log_prob"
    result = oa.ablate(model, answered, component, score_at=score_at, metrics=metrics, budget=small_budget)
    for method in ("mean", "optimal", "cf"):
        found = []
        for prompt in answered.test[:6]:
            answer, last = prompt.answer_tokens, len(prompt.tokens) - 1
            if method == "cf":
                replacement = minimal.values(model, torch.tensor([prompt.counterfactual + answer]))[component]
            else:
                replacement = torch.tensor(result.constant(component, method))
            full, ablated = both_runs(
                model, prompt.tokens + answer, minimal.ablation_hooks(component, replacement)
            )
            scored = {"last": [last], "answer": slice(last, -1), "all": slice(1, last + 1)}[score_at]
            found.append(
                {
                    "gap": minimal.kl_divergence(full, ablated)[scored].mean().item(),
                    "logit_diff": (ablated[last, answer[0]] - ablated[last, prompt.distractor]).item(),
                    "answer_log_prob": ablated[last:-1][range(len(answer)), answer].sum().item(),
                    "unablated": full[last:-1][range(len(answer)), answer].sum().item(),
                }
            )
        expected = pd.DataFrame(found)
        assert result.losses(component, method) == pytest.approx(expected.gap.tolist(), rel=0.005, abs=1e-7)
        for metric in ("logit_diff", "answer_log_prob"):
            assert result.wide(metric)[method].item() == pytest.approx(expected[metric].mean(), abs=1e-4)
    assert result.wide("answer_log_prob").none.item() == pytest.approx(expected.unablated.mean(), abs=1e-4)
    assert len({len(prompt.answer_tokens) for prompt in answered.test[:6]}) > 1


def test_hooks_keep_the_last_token_and_the_donor_of_a_prompt_that_has_its_answer(
    model, answered, small_budget
):
    result = oa.ablate(model, answered, "m0@last,m0@subject", score_at="answer", budget=small_budget)
    for row in result.table.itertuples():
        for index, prompt in enumerate(answered.test[:3]):
            hooks = result.hooks(row.component, row.method)
            runs = both_runs(model, prompt.tokens + prompt.answer_tokens, hooks)
            expected = minimal.kl_divergence(*runs)[len(prompt.tokens) - 1 : -1].mean().item()
            assert result.losses(row.component, row.method)[index] == pytest.approx(
                expected, rel=0.005, abs=1e-7
            )


def test_accuracy_needs_every_token_of_the_answer(model, task, small_budget):
    """The answers are the model's own continuations, and half then get a wrong second token."""
    prompts = []
    for index, prompt in enumerate(task.test[:6]):
        first = int(model(torch.tensor([prompt.tokens]))[0, -1].argmax())
        second = int(model(torch.tensor([(*prompt.tokens, first)]))[0, -1].argmax())
        answer = (first, (second + index % 2) % model.cfg.d_vocab)
        prompts.append(type(prompt)(prompt.text, prompt.tokens, answer=first, answer_tokens=answer))
    own = oa.Task("prompts", task.train[:30], task.validation[:5], prompts, task.encoder, 0)
    assert oa.ablate(model, own, "m0", "zero", budget=small_budget).wide("accuracy").none.item() == 0.5


def test_a_metric_may_be_a_function_and_changes_no_gap(model, answered, small_budget, tmp_path):
    def entropy(log_probs):
        return -(log_probs.exp() * log_probs).sum(-1)

    def kl(full, ablated):
        return minimal.kl_divergence(full, ablated)

    def run(metrics, out=None):
        return oa.ablate(model, answered, "m1", metrics=metrics, budget=small_budget, out=out)

    result = run([entropy, kl, "accuracy"], tmp_path)
    assert result.wide("kl").drop(columns="none").to_numpy() == pytest.approx(
        result.wide().to_numpy(), rel=0.005
    )
    assert result.table.gap.tolist() == pytest.approx(run([]).table.gap.tolist(), rel=1e-3)

    def entropy(log_probs):  # in bits
        return -(log_probs.exp() * log_probs.exp().log2()).sum(-1)

    with pytest.raises(ValueError, match=r"other settings \(metric entropy"):
        run([entropy, kl, "accuracy"], tmp_path)


def test_a_negative_optimal_gap_is_called_steering(model, task):
    def minus_logit_diff(full, ablated, prompts):
        return -ablated[:, 5] + ablated[:, 6]

    budget = oa.Budget("quick", steps=30)
    assert (
        "steering" in oa.ablate(model, task, "m2", "optimal", loss=minus_logit_diff, budget=budget).summary()
    )
    assert "steering" not in oa.ablate(model, task, "m2", "optimal", budget=budget).summary()


def test_a_file_gives_the_same_task_and_the_command_reports_its_answers(
    model, model_folder, answered, rows, small_budget, tmp_path
):
    rows[::-1].to_csv(tmp_path / "rows.csv", sep=";", index=False)
    from_file = oa.Task.from_file(model, tmp_path / "rows.csv")
    assert (from_file.train, from_file.test) == (answered.train, answered.test)
    command = [
        "ablate",
        "--prompts",
        tmp_path / "rows.csv",
        "--components",
        "m0@subject",
        "--score-at",
        "answer",
    ]
    options = ["--model", model_folder(), "--budget", small_budget, "--out", tmp_path / "run"]
    done = CliRunner().invoke(app, list(map(str, command + options)))
    assert all(words in done.stdout for words in ("accuracy ±", "logit_diff ±", "report.html"))
    expected = oa.ablate(model, answered, "m0@subject", score_at="answer", budget=small_budget)
    pd.testing.assert_frame_equal(oa.load_run(tmp_path / "run").tables["metrics"], expected.tables["metrics"])

    for column, change in (("answer", "Anna"), ("Subject", "went")):
        rows.assign(**{column: change}).to_csv(tmp_path / "rows.csv", index=False)
        assert "other settings" in CliRunner().invoke(app, list(map(str, command + options))).stderr


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        (
            {"Subject": "Zebra"},
            {"components": "m0@subject"},
            "row 4: the prompt: the subject 'Zebra' is not among",
        ),
        ({"Subject": ""}, {"components": "m0@subject"}, "row 4: the prompt has no span 'subject'"),
        (
            {"prompt": "to to went to Mary", "counterfactual": "to to went to John", "Subject": "to"},
            {"components": "m0@subject"},
            "row 4.* 3 times",
        ),
        ({"answer": ""}, {}, "row 4: the answer is missing"),
        ({}, {"components": "m0@30"}, "has no position 30"),
        ({}, {"score_at": "first"}, "Choose from: last, answer, all"),
        ({}, {"metrics": "f1"}, "Unknown metric 'f1'"),
    ],
)
def test_bad_input_is_refused_with_its_row(model, rows, tmp_path, changes, options, message):
    rows = rows.copy()
    for column, value in changes.items():
        rows.loc[2, column] = value
    rows.to_csv(tmp_path / "rows.csv", index=False)
    with pytest.raises(ValueError, match=message):
        oa.ablate(model, oa.Task.from_file(model, tmp_path / "rows.csv"), **options, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("options", [{"score_at": "answer"}, {"metrics": "accuracy"}])
def test_what_needs_answers_refuses_prompts_without(model, rows, options):
    with pytest.raises(ValueError, match=r"prompts, row \d+.* no answer"):
        oa.ablate(model, oa.Task.from_prompts(model, rows.prompt), "m0", **options)


def test_chats_go_through_the_models_template(model, tmp_path, monkeypatch):
    chats = [[{"role": "user", "content": f"{name} went"}] for name in NAMES[:6]]
    with pytest.raises(ValueError, match=r"row 1.* no chat template"):
        oa.Task.from_prompts(model, chats)
    messages = "{% for message in messages %}{{ message.content }}.{% endfor %}"
    template = "{{ bos_token }}" + messages + "{{ ' Then' if add_generation_prompt }}"
    monkeypatch.setattr(model.tokenizer, "chat_template", template)
    expected = oa.Task.from_prompts(model, [f"{name} went. Then" for name in NAMES[:6]])
    (tmp_path / "chats.jsonl").write_text("\n".join(json.dumps({"messages": chat}) for chat in chats))
    for task in (
        oa.Task.from_prompts(model, copy.deepcopy(chats)),
        oa.Task.from_file(model, tmp_path / "chats.jsonl"),
    ):
        assert [prompt.tokens for prompt in task.train] == [prompt.tokens for prompt in expected.train]


def test_a_template_cannot_drop_a_message_unseen(model, task, monkeypatch):
    template = "{% for message in messages if message.role == 'user' %}{{ message.content }}{% endfor %}"
    monkeypatch.setattr(model.tokenizer, "chat_template", template)
    assert task.tokenize([{"role": "User ", "content": "Mary went"}]).equal(task.tokenize("Mary went"))
    with pytest.raises(ValueError, match="leaves out the message of the role 'human'"):
        task.tokenize([{"role": "human", "content": "Mary went"}])
    with pytest.raises((TypeError, ValueError), match="The prompt"):
        task.tokenize([{"role": "user", "content": None}])


def test_generating_ablates_at_the_prompts_last_token_and_not_at_the_new_ones(model, task, small_budget):
    result = oa.ablate(model, task, "m0@last", "zero", budget=small_budget)
    tokens = task.tokenize("When Mary and John went to the")
    last = tokens.shape[1] - 1

    def zeroed(output, hook):
        return output.index_fill(1, torch.tensor([last]), 0)

    for _ in range(5):
        logits = model.run_with_hooks(tokens, fwd_hooks=[("blocks.0.hook_mlp_out", zeroed)])
        tokens = torch.cat([tokens, logits[:, -1:].argmax(-1)], dim=1)
    texts = [
        result.generate("m0@last", "When Mary and John went to the", method, max_new_tokens=5)
        for method in ("zero", "none")
    ]
    assert texts[0] == model.tokenizer.decode(tokens[0, last + 1 :]) != texts[1]
