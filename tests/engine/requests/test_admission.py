import pickle
from unittest import mock

import pytest

from jax_sampling.engine.errors import ChatTemplateError, EngineLimitError
from tests.engine.helpers import StrictModel, engine_for, make_engine, params


def test_a_refusal_names_its_setting_and_survives_pickling():
    with pytest.raises(EngineLimitError) as caught:
        make_engine(max_n=2).add_request("a", "a", params(n=3))
    error = pickle.loads(pickle.dumps(caught.value))
    assert error.setting == "max_n"
    assert str(error) == "n is 3, over the limit of 2; raise it with Engine(max_n=...)"


class OwnError(ValueError):
    pass


@pytest.mark.parametrize(("raised", "seen"), [(ValueError, ChatTemplateError), (OwnError, OwnError)])
def test_a_tokenizers_refusal_of_a_chat_keeps_its_message_and_its_own_class(raised, seen):
    model = StrictModel()
    model.tokenizer.render_chat = mock.Mock(side_effect=raised("no chats here"))
    with pytest.raises(seen, match=r"^no chats here$"):
        engine_for(model).encode_chat([{"role": "user", "content": "Hi"}])
