import pytest

from examples import image_model, scripted_model

pytestmark = [pytest.mark.slow, pytest.mark.real_padding]


def test_it_goes_on_with_the_alphabet_until_the_stop(capsys):
    scripted_model.main()
    assert capsys.readouterr().out == "defghijklmnopqrstuvw\n"


def test_the_image_model_says_what_its_payload_held(capsys):
    image_model.main()
    assert capsys.readouterr().out == "['cat', 'cat']\n"
