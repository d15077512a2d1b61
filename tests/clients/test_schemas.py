"""The real model under grammars, judged by the jsonschema library."""

import json
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal

import jsonschema
import openai
import pydantic
import pytest
from conftest import MODEL


def record(**properties: object) -> dict[str, Any]:
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


class Cat(pydantic.BaseModel, extra="forbid"):
    kind: Literal["cat"] = "cat"


class Dog(pydantic.BaseModel, extra="forbid"):
    kind: Literal["dog"] = "dog"
    barks: bool = True


class Owner(pydantic.BaseModel, extra="forbid"):
    pet: Cat | Dog = pydantic.Field(discriminator="kind")


WORD = {"type": "string", "minLength": 1, "maxLength": 12}
LINK = {"anyOf": [{"type": "null"}, {"$ref": "#/$defs/node"}]}
SCHEMAS = [
    record(name=WORD, age={"type": "integer", "minimum": 18, "exclusiveMaximum": 100}),
    record(unit={"enum": ["°C", "K", None, 3]}, ok={"type": "boolean"}),
    record(tags={"type": "array", "items": WORD, "minItems": 2, "maxItems": 3}),
    record(code={"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"}),
    record(day={"type": "string", "format": "date"}, host={"type": "string", "format": "ipv4"}),
    record(size={"type": "integer", "multipleOf": 5, "minimum": -20, "maximum": 50}),
    record(pair={"type": "array", "prefixItems": [{"const": "x"}, {"type": "boolean"}], "items": False}),
    record(pet={"oneOf": [record(cat=WORD), record(dog={"type": ["boolean", "null"]})]}),
    record(head={"$ref": "#/$defs/node"}) | {"$defs": {"node": record(next=LINK)}},
    {"type": "object", "patternProperties": {"^k[0-9]$": {"const": 1}}, "additionalProperties": False},
    record(share={"allOf": [{"type": "number", "minimum": 0}, {"maximum": 1}]}),
    record(
        to=WORD | {"format": "path"}, on={"type": "array", "maxItems": 1, "items": WORD, "uniqueItems": False}
    ),
    record(by={"type": "object", "propertyNames": {"enum": ["a.b", "c"]}, "additionalProperties": WORD}),
    Owner.model_json_schema(),
]


def generate(client: openai.OpenAI, seed: int) -> bool:
    """Checks one generation, and says whether it finished before max_tokens."""
    schemas = {f"save_{index}": SCHEMAS[(seed // 3 + index) % len(SCHEMAS)] for index in range(2)}
    tools = [
        {"type": "function", "function": {"name": name, "parameters": schemas[name]}} for name in schemas
    ]
    ways: list[dict[str, Any]] = [
        {
            "response_format": {
                "type": "json_schema",
                "json_schema": {"name": "it", "schema": schemas["save_0"]},
            }
        },
        {"tools": tools[:1], "tool_choice": {"type": "function", "function": {"name": "save_0"}}},
        {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False},
    ]
    messages: Any = [{"role": "user", "content": "Make up an example, in JSON."}]
    settings = {"model": MODEL, "messages": messages, "seed": seed, "temperature": 1, "max_tokens": 96}
    (choice,) = client.chat.completions.create(**settings | ways[seed % 3]).choices
    if choice.finish_reason == "length":
        return False

    if seed % 3 == 0:
        name, text = "save_0", choice.message.content
    else:
        (call,) = choice.message.tool_calls
        name, text = call.function.name, call.function.arguments
    assert choice.finish_reason == ("tool_calls" if seed % 3 else "stop")
    jsonschema.validate(json.loads(text), schemas[name], format_checker=jsonschema.FormatChecker())
    return True


def test_a_hundred_seeded_generations_validate(client: openai.OpenAI) -> None:
    with ThreadPoolExecutor(50) as pool:
        finished = sum(pool.map(lambda seed: generate(client, seed), range(100)))
    print(f"{finished} of 100 finished and validated")
    assert finished >= 80


def test_a_lenient_request_goes_on_without_what_cannot_be_enforced(client: openai.OpenAI) -> None:
    loose = record(tags={"type": "array", "items": WORD, "maxItems": 2})
    schema = record(tags=loose["properties"]["tags"] | {"uniqueItems": True, "contains": {"const": "a"}})
    request: Any = {
        "model": MODEL,
        "messages": [{"role": "user", "content": "Make up an example, in JSON."}],
        "temperature": 0,
        "response_format": {"type": "json_schema", "json_schema": {"name": "it", "schema": schema}},
    }
    with pytest.raises(openai.BadRequestError, match="response_format.json_schema.schema .* lenient_schemas"):
        client.chat.completions.create(**request)
    reply = client.chat.completions.create(**request, extra_body={"lenient_schemas": True})
    jsonschema.validate(json.loads(reply.choices[0].message.content), loose)
