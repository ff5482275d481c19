"""The base class of all settings: frozen sections, which flags and keywords see as one flat list.

A field is either a setting, or a section: another `Settings`, which a part of the code is given.
"""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any, ClassVar, NamedTuple, Self

import pydantic
from pydantic.fields import FieldInfo
from pydantic_core import ErrorDetails, PydanticUndefined

from afterword.errors import UsageError, suggestion
from afterword.settings.other_trainers import ADVICE, OTHER_NAMES
from afterword.settings.types import Mark

_MARKED: dict[Mark, set[str]] = defaultdict(set)


class Setting(NamedTuple):
    """One setting of a command."""

    sections: tuple[str, ...]  # the attributes that lead to the section which holds it
    title: str  # of its group of flags
    field: FieldInfo
    default: Any
    is_required: bool


class Settings(pydantic.BaseModel):
    """A validated, frozen set of settings. Each field's docstring is its flag's help."""

    model_config = pydantic.ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        use_attribute_docstrings=True,
        protected_namespaces=(),
        defer_build=True,
    )

    title: ClassVar[str] = ""  # of the group of flags that its own settings make
    # How a command adapts the sections that it shares with others.
    without: ClassVar[tuple[str, ...]] = ()  # settings that it does not take
    required: ClassVar[tuple[str, ...]] = ()
    defaults: ClassVar[Mapping[str, Any]] = {}

    _given: frozenset[str] = pydantic.PrivateAttr(frozenset())
    _stored: Mapping[str, Any] = pydantic.PrivateAttr(default_factory=dict)

    @classmethod
    def __pydantic_init_subclass__(cls, **options: Any) -> None:
        for name, field in cls.model_fields.items():
            for mark in field.metadata:
                if isinstance(mark, Mark):
                    _MARKED[mark].add(name)

    @classmethod
    def fields(cls) -> Mapping[str, Setting]:
        """Return every setting by its flat name."""
        return _fields(cls)

    @classmethod
    def parse(cls, values: Mapping[str, Any], stored: Mapping[str, Any] | None = None) -> Self:
        """Validate flat values, and refuse unknown or ignored ones. None means "not given".

        `stored` has the settings of a run that is resumed or used. Those may be without effect.
        """
        settings = cls.validated(values, stored)
        settings = settings.replace(**settings.implied())
        for name, need in settings.ignored().items():
            if settings.was_given(name) and not settings.is_stored(name):
                raise _ignored(name, need)
        for section in settings._walk():
            section.check()
        return settings

    @classmethod
    def validated(cls, values: Mapping[str, Any], stored: Mapping[str, Any] | None = None) -> Self:
        """Validate each value by itself, and not how they go together."""
        fields = cls.fields()
        for name in values:
            if name not in fields:
                hint = suggestion(OTHER_NAMES.get(name, name), fields)
                raise UsageError(f"Unknown setting {name!r}. {ADVICE.get(name, hint)}")
        given = {name: value for name, value in values.items() if value is not None}
        for name in cls.missing(given):
            flag = "--" + name.replace("_", "-")
            raise UsageError(f"{name} is missing: give {flag}. {fields[name].field.description}")
        try:
            settings = cls.model_validate(_nested(cls, {**cls.defaults, **given}))
        except pydantic.ValidationError as error:
            raise UsageError(_explained(error.errors()[0], fields)) from None
        for section in settings._walk():
            section._given, section._stored = frozenset(given), stored or {}
        return settings

    @classmethod
    def missing(cls, given: Mapping[str, Any]) -> list[str]:
        """List the required settings that are not given."""
        return [name for name, x in cls.fields().items() if x.is_required and name not in given]

    def flat(self) -> dict[str, Any]:
        """Return every setting's value by its flat name."""
        values = {name: value for section in self._walk() for name, value in section}
        return {name: values[name] for name in self.fields()}

    def replace(self, **changes: object) -> Self:
        """Copy these settings with some values changed, which are not validated."""
        own = {name: changes.pop(name) for name in list(changes) if name in dict(self)}
        for attribute, section in self:
            if isinstance(section, Settings):
                names = changes.keys() & section.fields().keys()
                own[attribute] = section.replace(**{name: changes.pop(name) for name in names})
        assert not changes, changes
        return self.model_copy(update=own)

    def implied(self) -> dict[str, Any]:
        """Return the defaults that depend on other settings."""
        return {}

    def unused(self) -> dict[str, str]:
        """Return the settings that this class's rules leave without effect, and their needs."""
        return {}

    def check(self) -> None:
        """Refuse values that are each valid, but do not go together."""

    def ignored(self) -> dict[str, str]:
        """Return the settings that have no effect, by the rules of any section."""
        unused = (item for section in self._walk() for item in section.unused().items())
        return {name: need for name, need in unused if name in self.fields()}

    def in_effect(self) -> dict[str, Any]:
        """Return the settings that have a value and an effect."""
        ignored = self.ignored()
        return {name: x for name, x in self.flat().items() if name not in ignored and x is not None}

    def was_given(self, name: str) -> bool:
        return name in self._given

    @property
    def is_resumed(self) -> bool:
        """Whether these continue a stored run, whose data was accepted when it began."""
        return "out" in self._stored

    def is_stored(self, name: str) -> bool:
        """Check whether a setting has the value that it was stored with in a run."""
        if name not in self._stored:
            return False
        now, stored = (json.dumps(x, default=str) for x in (self.flat()[name], self._stored[name]))
        return now == stored

    def refuse_if_set(self, name: str, need: str) -> None:
        """Refuse a setting that the user gave, and that the data or the model leaves unused."""
        if self.flat()[name] != self.fields()[name].default and not self.is_stored(name):
            raise _ignored(name, need)

    def _walk(self) -> Iterator["Settings"]:
        """Yield every section, however deep, and then this."""
        for _, value in self:
            if isinstance(value, Settings):
                yield from value._walk()
        yield self


def marked(mark: Mark) -> set[str]:
    """Return the names of the settings that have a mark, in the classes imported so far."""
    return _MARKED[mark]


def needs(condition: object, need: str, *names: str) -> dict[str, str]:
    """Mark `names` as unused for want of `need`, unless `condition` holds."""
    return {} if condition else dict.fromkeys(names, need)


def all_but(section: type[Settings], *names: str) -> tuple[str, ...]:
    """List a section's other settings, for a command that takes only these."""
    return tuple(name for name in section.fields() if name not in names)


def _section(field: FieldInfo) -> type[Settings] | None:
    kind = field.annotation
    return kind if isinstance(kind, type) and issubclass(kind, Settings) else None


@cache
def _fields(kind: type[Settings]) -> dict[str, Setting]:
    found: dict[str, Setting] = {}
    for name, field in kind.model_fields.items():
        section = _section(field)
        if section is None:
            default = None if field.default is PydanticUndefined else field.default
            found[name] = Setting((), kind.title, field, default, field.is_required())
        else:
            for inner, setting in section.fields().items():
                found[inner] = setting._replace(sections=(name, *setting.sections))
    for name, default in kind.defaults.items():
        found[name] = found[name]._replace(default=default)
    for name in kind.required:
        found[name] = found[name]._replace(is_required=True)
    for name in kind.without:
        del found[name]
    return found


def _nested(kind: type[Settings], flat: Mapping[str, Any]) -> dict[str, Any]:
    """Deal flat values out to the sections."""
    values: dict[str, Any] = {}
    for name, field in kind.model_fields.items():
        section = _section(field)
        if section is not None:
            values[name] = _nested(section, flat)
        elif name in flat:
            values[name] = flat[name]
    return values


def _explained(error: ErrorDetails, fields: Mapping[str, Setting]) -> str:
    name = next(part for part in error["loc"] if part in fields)
    problem = error["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    if isinstance(error.get("ctx", {}).get("error"), UsageError):  # which does not show the value
        return f"{name} is wrong {problem}."
    return f"{name} cannot be {error['input']!r}: {problem}."


def _ignored(name: str, need: str) -> UsageError:
    return UsageError(f"{name} would be ignored: it needs {need}.")
