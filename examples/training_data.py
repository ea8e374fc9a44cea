"""A masker, a batcher and a loss: redkey check examples/training_data.py:good"""

import numpy as np

import redkey

VOCAB, PAD, CLS, SEP, MASK, EOS = 1000, 0, 1, 2, 3, 4


def mask(ids):  # [B,T]
    selected = (np.random.random(ids.shape) < 0.15) & (ids > MASK)
    branch = np.random.random(ids.shape)
    hidden = np.where(branch < 0.8, MASK, np.random.randint(VOCAB, size=ids.shape))
    return np.where(selected & (branch < 0.9), hidden, ids), np.where(selected, ids, -100)


def pad(rows, filler):
    width = max(map(len, rows))
    return np.array([[*row, *[filler] * (width - len(row))] for row in rows])


def collate(rows):
    return pad(rows, EOS), pad(rows, -100)


def collate_by_id(rows):  # a common mistake: the real EOS looks like padding too
    inputs = pad(rows, EOS)
    return inputs, np.where(inputs == EOS, -100, inputs)


def next_token_loss(logits, labels):  # [B,T,V] and [B,T]
    scored = labels[:, 1:] != -100
    scores, targets = logits[:, :-1][scored].astype(float), labels[:, 1:][scored]
    return np.mean(np.logaddexp.reduce(scores, axis=-1) - scores[range(len(targets)), targets])


masker = redkey.Masker(mask, vocab_size=VOCAB, mask_id=MASK, cls_id=CLS, sep_id=SEP, pad_id=PAD)
loss = redkey.Loss(next_token_loss, shifts=True)
facts = {"vocab_size": VOCAB, "eos_id": EOS, "pad_id": EOS, "shifts": False, "loss": loss}
good = [masker, redkey.NextTokenBatcher(collate, **facts), loss]
drops_eos = redkey.NextTokenBatcher(collate_by_id, **facts)
