"""The JSON Schema of a suite."""

import json
import tomllib

import jsonschema
import pytest

from orchestrator.suite.format import KernelTable
from orchestrator.suite.schema import schema_text
from tests.support import REPOSITORY


@pytest.fixture(scope="module")
def validator():
    schema = json.loads(schema_text())
    jsonschema.Draft7Validator.check_schema(schema)
    return jsonschema.Draft7Validator(schema)


def test_the_schema_accepts_every_suite_that_we_ship(validator):
    patterns = ("suites/**/*.toml", "examples/*/suite.toml", "orchestrator/starter/*/suite.toml")
    for pattern in patterns:
        paths = [path for path in REPOSITORY.glob(pattern) if path.parent.name != "goldens"]
        assert paths, pattern
        for path in paths:
            validator.validate(tomllib.loads(path.read_text()))


def test_the_schema_accepts_single_values_and_any_letter_case(validator):
    validator.validate({"include": "a", "kernel": {"dtypes": "FP16", "shapes": "2x3"}})


@pytest.mark.parametrize(
    "keys", [{"dtype": "f32"}, {"dtypes": ["f33"]}, {"seeds": 0}, {"xfail": [{"when": "k"}]}]
)
def test_the_schema_refuses_mistakes(validator, keys):
    assert not validator.is_valid({"kernel": [keys]})


def test_the_schema_describes_every_key(validator):
    keys = validator.schema["definitions"]["KernelTable"]["properties"]
    assert set(keys) == set(KernelTable.__struct_fields__)
    assert [key for key, value in keys.items() if "description" not in value] == []
