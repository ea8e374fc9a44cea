// The program's side of redkey's protocol (docs/protocol.md), for Node. Copy it as it is.
const { readSync, writeSync } = require("node:fs");

const ARRAYS = {
  bool: Uint8Array,
  int32: Int32Array,
  int64: BigInt64Array,
  float32: Float32Array,
  float64: Float64Array,
};

/** A flat typed array and its shape. */
class Tensor {
  constructor(dtype, shape, data) {
    Object.assign(this, { dtype, shape, data });
  }

  /** From equally long rows, or lists of them. */
  static of(dtype, rows) {
    const shape = [];
    for (let item = rows; Array.isArray(item); item = item[0]) shape.push(item.length);
    return new Tensor(dtype, shape, ARRAYS[dtype].from(rows.flat(Infinity)));
  }

  /** A matrix, as rows of plain numbers. */
  rows() {
    const [count, length] = this.shape;
    const row = (_, i) => Array.from(this.data.subarray(i * length, (i + 1) * length), Number);
    return Array.from({ length: count }, row);
  }
}

/** Something that stays in this process, such as a cache. It comes back as its `value`. */
class Held {
  constructor(value) {
    this.value = value;
  }
}

const functions = [];
const held = new Map();
let handles = 0;
let unread = Buffer.alloc(0);

/** Offer a function, which is called as run(arguments, seed). */
function offer(parameters, run) {
  return { function: String(functions.push(run) - 1), parameters };
}

/** Read until `wanted()` gives a number of bytes that are there, and take them. */
function take(wanted) {
  while (wanted() > unread.length) {
    const chunk = Buffer.allocUnsafe(65536);
    const count = readSync(0, chunk);
    if (count === 0) process.exit(0);
    unread = Buffer.concat([unread, chunk.subarray(0, count)]);
  }
  const taken = unread.subarray(0, wanted());
  unread = unread.subarray(taken.length);
  return taken;
}

function receive() {
  const line = take(() => unread.indexOf("\n") + 1 || Infinity);
  const { bytes } = JSON.parse(line);
  const payload = new Uint8Array(take(() => bytes)).buffer;
  return JSON.parse(line, (_, value) => {
    if (value?.handle !== undefined) return held.get(value.handle);
    if (value?.dtype === undefined) return value;
    const { dtype, shape, offset } = value;
    const count = shape.reduce((a, b) => a * b, 1);
    return new Tensor(dtype, shape, new ARRAYS[dtype](payload, offset, count));
  });
}

function send(message) {
  const chunks = [];
  let bytes = 0;
  const plain = JSON.stringify(message, (_, value) => {
    if (value instanceof Held) {
      held.set(++handles, value.value);
      return { handle: handles };
    }
    if (!(value instanceof Tensor)) return value;
    const { dtype, shape, data } = value;
    const tensor = { dtype, shape, offset: bytes };
    chunks.push(Buffer.from(data.buffer, data.byteOffset, data.byteLength));
    bytes += data.byteLength;
    return tensor;
  });
  const line = JSON.stringify({ ...JSON.parse(plain), bytes }) + "\n";
  for (const chunk of [Buffer.from(line), ...chunks]) {
    for (let sent = 0; sent < chunk.length; ) sent += writeSync(1, chunk, sent);
  }
}

/** Declare the subjects, and answer redkey until it closes stdin. */
function serve(...subjects) {
  send({ protocol: 1, subjects });
  for (;;) {
    const request = receive();
    for (const handle of request.release) held.delete(handle);
    try {
      send({ id: request.id, value: functions[request.function](request.arguments, request.seed) });
    } catch (error) {
      send({ id: request.id, error: error.stack });
    }
  }
}

module.exports = { Held, Tensor, offer, serve };
