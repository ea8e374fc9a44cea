"""The forms of config.json that a port is given, held against transformers: release 5, or 4.57."""

import json
import re
from copy import deepcopy

import pytest

from redkey_properties.ports.checkpoints.reference import ReferenceSuite
from redkey_properties.ports.oracles.forms import DEFAULTS, edited
from redkey_spec.configs.config_json import to_json
from redkey_spec.configs.presets import FAMILIES
from redkey_spec.configs.published import as_4_wrote, as_5_writes

pytestmark = pytest.mark.peer

transformers = pytest.importorskip("transformers")
IS_5 = transformers.__version__.startswith("5.")
# Keys that a default configuration lacks, and that a release writes when it is given them.
GIVEN = {"n_positions", "head_dim", "tie_word_embeddings", "label2id", "decoder_start_token_id"}
GIVEN |= {"bos_token_id", "eos_token_id", "pad_token_id"}
NEVER_LEFT_OUT = (
    r"model_type|architectures|.*_token_id|vocab_size|.*_layers|n_layer|.*_positions?(_embeddings)?"
    r"|hidden_size|d_model|n_embd|intermediate_size|d_ff|.*_ffn_dim"
)


def oracles(family, **facts):
    suite = ReferenceSuite(family, 0, thorough=True, **facts)
    return [each.oracle for each in (suite.ordinary(), *suite.defaults(), *suite.options())]


def read(settings):
    return transformers.CONFIG_MAPPING[settings["model_type"]].from_dict(deepcopy(settings))


def saved(settings):
    return json.loads(read(settings).to_json_string()) | {"transformers_version": None}


@pytest.mark.parametrize(
    ("family", "task"), [*((family, "lm") for family in FAMILIES), ("bert", "classify")]
)
def test_a_releases_form_is_what_that_release_writes(family, task):
    for oracle in oracles(family, task=task):
        ours = (as_5_writes if IS_5 else as_4_wrote)(oracle.config)
        theirs = saved(ours)
        if (ours.get("rope_scaling") or {}).get("type"):  # from 4.43 on, it adds the newer word
            theirs["rope_scaling"].pop("rope_type", None)
        assert theirs == ours | {"transformers_version": None}

        # That would also hold of a key that it merely keeps, or of any value of one.
        defaults = saved({"model_type": ours["model_type"]})
        added = ours.keys() - to_json(oracle.config).keys()
        added -= {"dtype", "transformers_version", "label2id", "num_hidden_layers"}
        assert {key: ours[key] for key in added} == {key: defaults[key] for key in added}
        undeclared = ours.keys() - defaults.keys() - {"dtype", "architectures", "id2label"}
        assert all(key in GIVEN or oracle.config.rotary_scaling for key in undeclared), undeclared


def meaning(settings):
    """What transformers' models read, with what they work out for themselves."""
    config = read(settings)
    declared = {key: getattr(config, key) for key in vars(type(config)())}
    for rope in filter(None, map(declared.get, ("rope_scaling", "rope_parameters"))):
        rope |= {"beta_fast": 32.0, "beta_slow": 1.0} | rope
        rope.pop("type", None)
    if "n_inner" in declared:
        declared["n_inner"] = config.n_inner or 4 * config.n_embd
    if hasattr(config, "rms_norm_eps"):
        usual = config.hidden_size // config.num_attention_heads
        declared["head_dim"] = getattr(config, "head_dim", None) or usual
    return declared | {"max_window_layers": None}  # `layer_types` tells its effect


@pytest.mark.parametrize("family", FAMILIES)
def test_a_key_is_left_out_or_null_only_where_that_means_the_same(family):
    for oracle in oracles(family):
        own = meaning(oracle.settings)
        for form in (form for form in oracle.forms if not form.whole):
            for edits in (form.edits, *({key: value} for key, value in form.edits.items())):
                assert meaning(edited(oracle.settings, edits)) == own, edits


@pytest.mark.parametrize("family", [family for family in FAMILIES if family != "flan-t5"])
def test_each_key_but_the_large_sizes_is_left_out_somewhere(family):
    oracles = [each.oracle for each in ReferenceSuite(family, 0).defaults()]
    forms = (form for oracle in oracles for form in oracle.forms if form.about == DEFAULTS)
    kept = to_json(oracles[0].config).keys() - {key for form in forms for key in form.edits}
    assert [key for key in kept if not re.fullmatch(NEVER_LEFT_OUT, key)] == []
