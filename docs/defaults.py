"""A Griffe extension that makes the reference show a setting's default."""

import griffe


class PlainDefaults(griffe.Extension):
    """Shows `steps = setting(100, 1, 10**15)` as `steps = 100`."""

    def on_attribute_instance(self, *, attr: griffe.Attribute, **_: object) -> None:
        value = attr.value
        if isinstance(value, griffe.ExprCall) and value.canonical_name == "setting":
            attr.value = value.arguments[0]
