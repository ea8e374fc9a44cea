"""Two TRL trainers on a few made-up chats: `redkey check examples/trainers.py:tiny`, or `:lora`."""

import tempfile

import datasets
import peft
import transformers
import trl

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


def chat(a, b):
    steps = "".join(f" Then {a + n}." for n in range(1, b))
    return {
        "prompt": [{"role": "user", "content": f"What is {a} plus {b}?"}],
        "completion": [{"role": "assistant", "content": f"Start at {a}.{steps} It is {a + b}."}],
    }


def trainer(model, **more):
    settings = trl.SFTConfig(
        tempfile.mkdtemp(), per_device_train_batch_size=4, gradient_accumulation_steps=2, bf16=False
    )
    chats = datasets.Dataset.from_list([chat(a, b) for a in range(10, 30) for b in range(1, 6)])
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    return trl.SFTTrainer(model, settings, train_dataset=chats, processing_class=tokenizer, **more)


def tiny(width=16):
    sizes = {"hidden_size": width, "intermediate_size": 2 * width, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 8}
    config = transformers.AutoConfig.from_pretrained(NAME, dtype="float32", **sizes, **heads)
    return trainer(transformers.AutoModelForCausalLM.from_config(config))


def lora():
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype="float32")
    return trainer(model, peft_config=peft.LoraConfig(r=8, task_type="CAUSAL_LM"))
