import ast

import jsonschema
import pytest

from examples import json_on_device
from tests.models.checkpoints import write_checkpoint

pytestmark = [pytest.mark.slow, pytest.mark.real_padding]


def test_random_weights_give_valid_records(tmp_path, capsys):
    json_on_device.main(["--model", str(write_checkpoint(tmp_path))])
    people = [ast.literal_eval(line) for line in capsys.readouterr().out.splitlines()]
    assert len(people) == len(json_on_device.TEXTS)
    for person in people:
        jsonschema.validate(person, json_on_device.PERSON)


@pytest.mark.real_model
def test_smollm2_finds_the_facts(capsys):
    json_on_device.main([])
    assert [ast.literal_eval(line) for line in capsys.readouterr().out.splitlines()] == [
        {"name": "Maria", "age": 34, "city": "Lisbon"},
        {"name": "Tom", "age": 58, "city": "Oslo"},
    ]
