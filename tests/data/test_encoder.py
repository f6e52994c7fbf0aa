import gc
import weakref

import pytest

from optablate_lite.data.encoder import Encoder, needs_space


@pytest.mark.parametrize(
    "written",
    [
        "Rome is in |Italy",
        "Answer: |7",
        "Answer: |正面",
        'He said "no," |and',
        'x = "" |or',
        "the Joneses' |house",
        "It's called 'Rome,' |or",
        "„Rom“ |liegt",
        'a 5" |nail',
        "(in Rome) |is",
        "France - |Paris",
        "C# |is",
        "It runs on |.NET",
        "It is |-5",
        "5 € |each",
        "한국의 수도는 |서울",
        "In Chinese, Tokyo is |东京",
        "Capital:\n|Rome",
        'capital("Italy") = "|Rome',
        '{"capital":"|Rome',
        '["Oslo","|Rome',
        "It's ['Oslo','|Rome",
        "known as “|Rome",
        "Sie heißt „|Rom",
        "Italy's capital (|Rome",
        "call `|print",
        "It costs $|5",
        "She is its co-|founder",
        "Rome est la capitale de l'|Italie",
        "Rome is in Italy|.",
        "Rome is Italy|'s",
        "日本的首都是|东京",
        "日本の首都は、|Tokyo",
        "奥运会是在2008|年",
        "เมืองหลวงของไทยคือ|กรุงเทพ",
    ],
)
def test_a_prompt_and_its_answer_are_joined_as_they_are_written(written):
    opening, answer = written.split("|")
    assert needs_space(opening.removesuffix(" "), answer) == opening.endswith(" ")


def test_an_encoder_does_not_keep_its_model_alive(model):
    class StandIn:
        def __getattr__(self, name):
            return getattr(model, name)

    stand_in = StandIn()
    reference = weakref.ref(stand_in)
    encoder = Encoder(stand_in)
    del stand_in
    gc.collect()
    assert reference() is None
    assert encoder.pieces(encoder("Then the")) == ["Then", " the"]
