"""Ten JSON schemas of the kinds that programs ask for, each with a question for it."""

from typing import Literal

import pydantic


def record(**properties):
    closed = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties, **closed}


def listing(items, most=3, least=0):
    return {"type": "array", "items": items, "minItems": least, "maxItems": most}


WORD = {"type": "string", "maxLength": 16}
DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}


class Cat(pydantic.BaseModel, extra="forbid"):
    kind: Literal["cat"]
    lives: int = pydantic.Field(ge=1, le=9)


class Dog(pydantic.BaseModel, extra="forbid"):
    kind: Literal["dog"]
    barks: bool


class Owner(pydantic.BaseModel, extra="forbid"):
    pet: Cat | Dog = pydantic.Field(discriminator="kind")
    nickname: str | None = pydantic.Field(default=None, max_length=8)


_POINT, _NODE = {"$ref": "#/$defs/Point"}, {"$ref": "#/$defs/Node"}
SCHEMAS = {
    "Name a person, with an age.": record(name=WORD, age=DIGIT | {"maximum": 120}),
    "Is 'I loved it' positive?": record(mood={"enum": ["positive", "negative", "mixed"]}),
    "Give an address.": record(address=record(city=WORD, house=record(number=DIGIT))),
    "Give a line between two points.": record(start=_POINT, end=_POINT)
    | {"$defs": {"Point": record(x=DIGIT, y=DIGIT)}},
    "Give a short linked list.": _NODE
    | {"$defs": {"Node": record(value=DIGIT, next={"anyOf": [{"type": "null"}, _NODE]})}},
    "Describe a pet.": Owner.model_json_schema(),
    "List some colours.": record(colours=listing({"enum": ["red", "grün", "青", "🟡"]}, least=1)),
    "Give a date and a code.": record(
        day={"type": "string", "format": "date"}, code={"type": "string", "pattern": "^[A-Z]{2}$"}
    ),
    "Order some fruit.": record(
        order=listing(record(fruit={"enum": ["fig", "pear"]}, count=DIGIT), most=2, least=1),
        paid={"type": "boolean"},
    ),
    "Give a small matrix.": listing(listing(DIGIT, most=2, least=2), most=2, least=2),
}
