"""Inlines a model's local functions."""

from collections.abc import Iterable

import onnx
from onnx import inliner

from farm.errors import InputError
from farm.networks.network import copy_of, nested_nodes


def inline(proto: onnx.ModelProto) -> onnx.ModelProto:
    """onnx's inliner ignores the defaults of attributes, so each call is given them first.

    What a function passes on depends on the attributes that its call has. So it gets a copy for
    each such set.
    """
    defined = {(f.domain, f.name, f.overload): f for f in proto.functions}
    opsets = {entry.domain: entry.version for entry in proto.opset_import}
    proto = copy_of(proto)
    del proto.functions[:]
    copies: dict[tuple[object, ...], onnx.FunctionProto] = {}
    calls = list(nested_nodes(proto.graph))
    while calls:
        call = calls.pop()
        if not (function := defined.get((call.domain, call.op_type, call.overload))):
            continue
        add_defaults(call, function.attribute_proto)
        names = frozenset(attribute.name for attribute in call.attribute)
        if (key := (call.domain, call.op_type, call.overload, names)) not in copies:
            copy = copies[key] = proto.functions.add()
            copy.CopyFrom(function)
            copy.overload = str(len(copies))
            # The inliner skips a function of another opset. ONNX Runtime reads it in the model's.
            for entry in copy.opset_import:
                entry.version = opsets.setdefault(entry.domain, entry.version)
            for node in nested_nodes(copy):
                for unset in [a for a in node.attribute if a.ref_attr_name not in ("", *names)]:
                    node.attribute.remove(unset)
                calls.append(node)
        call.overload = copies[key].overload
    try:
        return inliner.inline_local_functions(proto)
    except (RuntimeError, onnx.checker.ValidationError) as error:
        raise InputError(f"The model is not valid: {error}\nExport it again.") from None


def add_defaults(node: onnx.NodeProto, defaults: Iterable[onnx.AttributeProto]) -> None:
    given = {attribute.name for attribute in node.attribute}
    node.attribute.extend(each for each in defaults if each.type and each.name not in given)
