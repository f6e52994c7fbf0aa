import pytest

from optablate_lite.data.documents import encode_documents, in_turn, split_documents
from optablate_lite.data.encoder import CHUNK, MARGIN


def test_windows_tile_a_document_after_exactly_one_bos(task, documents):
    tokens = task.encoder.tokenizer.encode(documents[0], add_special_tokens=False)
    (windows,) = encode_documents(task.encoder, ["<|endoftext|>" + documents[0], documents[0]])
    assert len(windows) == len(tokens) // 24
    assert windows[1] == (0, *tokens[24:48])


@pytest.mark.parametrize("sentencepiece", [False, True])
def test_a_long_document_is_read_in_chunks_and_has_the_windows_of_the_whole(
    task, documents, encoder_of, tokenised_lengths, sentencepiece
):
    encoder = encoder_of(["▁the", "▁to", "went"]) if sentencepiece else task.encoder
    text = "\n\n日本  😀 ".join(documents * 8)
    assert len(text) > 3 * CHUNK
    tokens = encoder.encode(text)
    lengths = tokenised_lengths(encoder)
    (windows,) = encode_documents(encoder, [text])
    assert max(lengths) == CHUNK + 2 * MARGIN
    assert windows == tuple((0, *tokens[start : start + 24]) for start in range(0, len(tokens) - 23, 24))


def test_short_lines_are_joined_until_they_fill_a_window(task):
    lines = [prompt.text for prompt in task.train[:2]]
    assert encode_documents(task.encoder, lines) == encode_documents(task.encoder, ["\n".join(lines)]) != []


def test_splits_share_no_document_and_their_windows_come_from_many(task, documents):
    splits = split_documents(encode_documents(task.encoder, documents * 2))
    assert [len(split) for split in splits.values()] == [10, 5, 35]
    assert len(set().union(*splits.values())) == 50
    assert in_turn(splits["test"], 0, 12).documents == [*range(10), 0, 1]


def test_too_few_documents_are_refused(task, documents):
    with pytest.raises(ValueError, match=r"makes 4 distinct document.* It takes 5"):
        split_documents(encode_documents(task.encoder, [*documents[:4], "short"]))
