"""The reference's own functions, as the subject of the documents' figures."""

from redkey_impl import weights
from redkey_impl.models import TextToText, tiny_model
from redkey_impl.objectives import masking, next_token, spans
from redkey_properties.subjects.reference import Reference
from redkey_spec.configs.presets import preset


def reference_figures() -> Reference:
    t5 = tiny_model("t5")
    assert isinstance(t5, TextToText)
    return Reference(
        name="reference figures",
        shapes=lambda name: weights.shapes(preset(name)),
        bert=tiny_model("bert").forward,
        gpt=tiny_model("gpt2").forward,
        t5=t5.forward,
        t5_encoder=t5.encode,
        mask_tokens=masking.mask_tokens,
        selected_count=masking.bert_count,
        hide=masking.hide,
        next_token_batch=next_token.next_token_batch,
        span_layout=spans.paper_layout,
        decoder_input=next_token.decoder_input,
    )
