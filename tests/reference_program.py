"""Serves the reference's data subjects and a port, or the named specimens, for test_process.py."""

import inspect
import sys
from collections.abc import Iterator
from dataclasses import fields, replace
from itertools import islice

import redkey
from redkey_properties.adapters.process import wire
from redkey_properties.reference.objectives import reference_objectives
from redkey_properties.selftest.catalogue import specimens
from redkey_properties.subjects.base import Subject
from redkey_properties.subjects.models import Model

functions = []


def declared(value, given=()):
    if isinstance(value, Model):  # what only Python can hold is left out
        value = replace(value, parameters=None, config=None)
    if isinstance(value, Subject):
        calls = {name: call.given for name, call in value.CALLS.items()}
        return {"kind": type(value).__name__} | {
            field.name: declared(getattr(value, field.name), calls.get(field.name, ()))
            for field in fields(value)
        }
    if not callable(value):
        return list(islice(value, 1000)) if isinstance(value, range | Iterator) else value
    extras = list(inspect.signature(value).parameters.values())[len(given) :]
    offered = {"keep", "words", "segments", "total", "num_items_in_batch", "bias", "scale", "sinks"}
    words = [it.name + "?" * (it.default is not it.empty) for it in extras if it.name in offered]
    functions.append((value, given))
    return {"function": str(len(functions) - 1), "parameters": [*given, *words]}


def send(**message):
    sys.stdout.buffer.write(wire.encode(message))
    sys.stdout.buffer.flush()


def load(folder):
    return redkey.reference(folder).forward


subjects = [it for it in reference_objectives() if not isinstance(it, redkey.Batches)]
subjects.append(redkey.Port(load, family="gpt2", name="port"))
if names := sys.argv[1:]:
    subjects = [replace(it.build(), name=it.name) for it in specimens() if it.name in names]
send(protocol=1, subjects=[declared(subject) for subject in subjects])
while True:
    request = wire.read(sys.stdin.buffer)
    function, given = functions[int(request["function"])]
    arguments = request["arguments"]
    positional = [arguments.pop(name) for name in given]
    value = function(*positional, **arguments)
    send(id=request["id"], value=declared(value, ["ids"]))
