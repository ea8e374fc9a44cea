"""Times each kind of subject through the command, pytest and the library, at two sizes.

Run it with `python docs/every_subject.py [KIND ...]`. It prints a Markdown table of seconds, and
exits with 1 if a run is not OK. `trainer` needs TRL.
"""

import os
import subprocess
import sys
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

import redkey
from redkey_impl.checkpoints import load
from redkey_impl.models import tiny_model
from redkey_impl.ops import Ops
from redkey_impl.training.traced_ops import TracedOps
from redkey_properties.reference import objectives, texts
from redkey_properties.reference.attention import attention_of
from redkey_properties.reference.learners import ReferenceLearner
from redkey_properties.reference.models import as_subject
from redkey_properties.reference.operations import reference_norm
from redkey_properties.reference.samplers import sampler
from redkey_properties.reference.server import Engine, writer
from redkey_spec.configs.presets import tiny
from redkey_spec.texts import common_words

SCALE = int(os.environ.get("SCALE", 1))
WIDTH = {1: 32, 10: 104}[SCALE]  # for ten times the weights in each layer
VOCABULARY = {"vocab_size": 30_000 * SCALE}


def model(family):
    return as_subject(tiny_model(family, width=WIDTH))


def embedder(form):
    tuned, plain = (texts.Embedder.tiny(ops, width=WIDTH) for ops in (None, Ops()))
    return form(tuned, against=form(plain))


def tokenizer():
    own = [common_words(20, seed) for seed in range(200 * SCALE)]
    original = texts.tokenizer_of(replace(texts.byte_pairs()))
    return texts.tokenizer_of(texts.byte_pairs(), against=original, texts=own)


def batches():
    rows = np.random.default_rng(0).integers(30_000, size=(250 * SCALE, 32, 129))
    return redkey.Batches([(ids[:, :-1], ids[:, 1:]) for ids in rows], shifts=True)


def server():
    engine = Engine(writer(width=WIDTH))
    return engine.subject(against=engine.original())


def trainer():
    from examples import trainers

    return trainers.tiny(width=WIDTH // 2)


KINDS = {
    "decoder": partial(model, "gpt2"),
    "encoder": partial(model, "bert"),
    "encoder-decoder": partial(model, "t5"),
    "pooled": partial(embedder, texts.Embedder.pooled),
    "text model": partial(embedder, texts.Embedder.text_model),
    "port": lambda: redkey.Port(
        lambda folder: load(folder).forward, family="llama", config=tiny("llama", width=WIDTH)
    ),
    "learner": lambda: ReferenceLearner(tiny_model("gpt2", 0, TracedOps(), width=WIDTH)).in_full(),
    "trainer": trainer,
    "server": server,
    "tokenizer": tokenizer,
    "attention": lambda: attention_of(Ops(), causal=True, max_length=200 * SCALE),
    "operation": lambda: replace(reference_norm(), sizes={"width": [768 * SCALE]}),
    "sampler": lambda: sampler(temperature=0.8, top_p=0.9, **VOCABULARY),
    "masker": lambda: objectives.masker(partial(objectives.mask, **VOCABULARY), **VOCABULARY),
    "span corrupter": lambda: objectives.corrupter(max_length=100 * SCALE),
    "denoiser": lambda: objectives.denoiser(max_length=256 * SCALE),
    "pair sampler": lambda: objectives.pair_sampler(**VOCABULARY),
    "next-token batcher": lambda: objectives.batcher(**VOCABULARY),
    "loss": lambda: objectives.loss(**VOCABULARY),
    "batches": batches,
}


def subject():
    return KINDS[os.environ["KIND"]]()


def seconds(kind, scale, route):
    settings = os.environ | {"KIND": kind, "SCALE": str(scale)}
    start = time.perf_counter()
    root = Path(__file__).parents[1]
    done = subprocess.run([sys.executable, *route], env=settings, cwd=root, capture_output=True)
    return "NOT OK" if done.returncode else f"{time.perf_counter() - start:.1f}"


def main(kinds):
    target = f"{__file__}:subject"
    routes = (
        ("-m", "redkey", "check", target),
        ("-m", "pytest", "--redkey", target, "-c", os.devnull, "-p", "no:cacheprovider"),
        ("-c", f"import redkey; assert redkey.check({target!r}).ok"),
    )
    rows = []
    for kind in kinds:
        cells = (" / ".join(seconds(kind, scale, route) for route in routes) for scale in (1, 10))
        rows.append(f"| {kind} | {' | '.join(cells)} |")
        print(rows[-1], flush=True)
    return any("NOT OK" in row for row in rows)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or KINDS))
