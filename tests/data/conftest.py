import copy
import string

import pytest
from tokenizers import Tokenizer, decoders, models, normalizers
from transformers import PreTrainedTokenizerFast


@pytest.fixture
def encoder_of(task):
    """An encoder like Llama 2's, which puts a space before any text. It knows characters and these tokens."""

    def encoder_of(tokens):
        characters = sorted(set(string.printable + "▁日😀" + "".join(tokens)))
        merges = [(token[:end], token[end]) for token in tokens for end in range(1, len(token))]
        vocabulary = dict.fromkeys(["<s>", *characters, *map("".join, merges)])
        ids = {token: index for index, token in enumerate(vocabulary)}
        tokenizer = Tokenizer(models.BPE(ids, list(dict.fromkeys(merges)), unk_token="?"))
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        tokenizer.decoder = decoders.Metaspace()
        encoder = copy.copy(task.encoder)
        encoder.tokenizer = PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>")
        encoder.context = 1000
        return encoder

    return encoder_of


@pytest.fixture
def tokenised_lengths(monkeypatch):
    """Returns a list that gains the length of each text that an encoder's tokeniser is given from now on."""

    def watch(encoder):
        lengths = []
        tokenizer = encoder.tokenizer

        class Watched:
            def __call__(self, text, **options):
                lengths.append(len(text))
                return tokenizer(text, **options)

            def encode(self, text, **options):
                return self(text, **options)["input_ids"]

            def __getattr__(self, name):
                return getattr(tokenizer, name)

        monkeypatch.setattr(encoder, "tokenizer", Watched())
        return lengths

    return watch
