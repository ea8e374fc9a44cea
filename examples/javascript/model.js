// A tiny GPT with a cache, and BERT's masking, in plain JavaScript.
//
//     redkey check "exec:node examples/javascript/model.js"
const { Held, Tensor, offer, serve } = require("./serve.js");

const [VOCAB, LENGTH, WIDTH, LAYERS] = [32, 48, 8, 2];
const [PAD, CLS, SEP, MASK, FIRST_WORD] = [0, 1, 2, 3, 4];

/** Uniform numbers in [0, 1): a counter, scrambled. Math.random takes no seed. */
function generator(state) {
  return () => {
    let bits = (state = (state + 0x9e3779b9) | 0);
    bits = Math.imul(bits ^ (bits >>> 16), 0x85ebca6b);
    bits = Math.imul(bits ^ (bits >>> 13), 0xc2b2ae35);
    return ((bits ^ (bits >>> 16)) >>> 0) / 2 ** 32;
  };
}

const draw = generator(0);
const times = (length, make) => Array.from({ length }, make);
const matrix = (rows, columns) => times(rows, () => times(columns, () => draw() - 0.5));
const square = () => matrix(WIDTH, WIDTH);

const tokens = matrix(VOCAB, WIDTH);
const positions = matrix(LENGTH, WIDTH);
const layers = times(LAYERS, () => ({
  query: square(),
  key: square(),
  value: square(),
  up: matrix(2 * WIDTH, WIDTH),
  down: matrix(WIDTH, 2 * WIDTH),
}));

const sum = (x) => x.reduce((a, b) => a + b);
const add = (x, y) => x.map((a, i) => a + y[i]);
const dot = (x, y) => x.reduce((total, a, i) => total + a * y[i], 0);
const apply = (weights, x) => weights.map((row) => dot(row, x));
const relu = (x) => x.map((a) => Math.max(a, 0));

function norm(x) {
  const size = Math.sqrt(dot(x, x) / WIDTH + 1e-6);
  return x.map((a) => a / size);
}

function attend(query, entries) {
  const weights = entries.map(({ key }) => Math.exp(dot(query, key) / Math.sqrt(WIDTH)));
  const total = sum(weights);
  return query.map((_, i) => sum(entries.map(({ value }, j) => weights[j] * value[i])) / total);
}

/** One row's logits [T][VOCAB] after what is cached, and each layer's longer cache. */
function run(ids, cache = times(LAYERS, () => [])) {
  const past = cache[0].length;
  let hidden = ids.map((id, t) => add(tokens[id], positions[past + t])); // [T][WIDTH]
  const longer = layers.map((layer, index) => {
    const normed = hidden.map(norm);
    const fresh = normed.map((x) => ({ key: apply(layer.key, x), value: apply(layer.value, x) }));
    const entries = [...cache[index], ...fresh];
    hidden = hidden
      .map((x, t) => add(x, attend(apply(layer.query, normed[t]), entries.slice(0, past + t + 1))))
      .map((x) => add(x, apply(layer.down, relu(apply(layer.up, norm(x))))));
    return entries;
  });
  return { logits: hidden.map((x) => apply(tokens, norm(x))), cache: longer };
}

function step({ ids, state }) {
  const rows = ids.rows().map((row, b) => run(row, state?.[b]));
  const logits = rows.map((row) => row.logits);
  return [Tensor.of("float32", logits), new Held(rows.map((row) => row.cache))];
}

/** Select 15% of the words; of those, mask 80%, replace 10% and leave 10%. */
function mask({ ids }, seed) {
  const random = generator(seed);
  const anyWord = () => FIRST_WORD + Math.floor(random() * (VOCAB - FIRST_WORD));
  const hide = (id, chance) => (chance < 0.8 ? MASK : chance < 0.9 ? anyWord() : id);
  const words = Int32Array.from(ids.data, Number);
  const labels = words.map((id) => (id >= FIRST_WORD && random() < 0.15 ? id : -100));
  const inputs = words.map((id, i) => (labels[i] === -100 ? id : hide(id, random())));
  return [inputs, labels].map((data) => new Tensor("int32", ids.shape, data));
}

serve(
  {
    kind: "Decoder",
    name: "gpt.js",
    forward: offer(["ids"], ({ ids }) => step({ ids })[0]),
    step: offer(["ids", "state"], step),
    vocab_size: VOCAB,
    max_length: LENGTH,
  },
  {
    kind: "Masker",
    name: "masker.js",
    mask: offer(["ids"], mask),
    vocab_size: VOCAB,
    mask_id: MASK,
    cls_id: CLS,
    sep_id: SEP,
    pad_id: PAD,
  },
);
