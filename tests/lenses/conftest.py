import pytest

from optablate_lite.data.documents import encode_documents, in_turn


@pytest.fixture(scope="session")
def windows(task, documents):
    return in_turn(encode_documents(task.encoder, documents), 0).tokens
