// A program that snell compiled to WebAssembly. It runs in a page, in a worker or in Node:
//
//   import { open } from "./NAME.mjs";
//   const model = await open();
//   const { y } = model.main({ x: { data: new Float32Array(6), shape: [2, 3] } });
//
// Each entry point is a method, and gives new arrays in the form in which it takes them.

// Its name, and for each entry point its dims, inputs and outputs
const PROGRAM = "{{ program }}";

const ARRAYS = {
  bool: Uint8Array, u8: Uint8Array, u16: Uint16Array, u32: Uint32Array, u64: BigUint64Array,
  i8: Int8Array, i16: Int16Array, i32: Int32Array, i64: BigInt64Array,
  f16: Uint16Array, bf16: Uint16Array, f32: Float32Array, f64: Float64Array,
};
const ALIGNMENT = 64;
const OPERATIONS = {
  "//": (a, b) => (b > 0 ? Math.floor(a / b) : 0),
  "%": (a, b) => (b > 0 ? a - Math.floor(a / b) * b : 0),
  min: Math.min,
  max: Math.max,
};

// A size is a list of terms. Each is a coefficient and its factors: dims' numbers, or operations.
function evaluate(size, dims) {
  const factor = (x) =>
    Array.isArray(x) ? OPERATIONS[x[0]](evaluate(x[1], dims), evaluate(x[2], dims)) : dims[x];
  const term = ([coefficient, ...factors]) => factors.reduce((a, x) => a * factor(x), coefficient);
  return size.reduce((total, x) => total + term(x), 0);
}

const count = (shape) => shape.reduce((a, b) => a * b, 1);
const aligned = (nbytes) => Math.ceil(nbytes / ALIGNMENT) * ALIGNMENT;

// As a `Program` does, it takes each dim by name, or else from a size that has no other unknown.
function dimsOf(entry, given) {
  const dims = entry.dims.map(({ name }) => (Object.hasOwn(given, name) ? given[name] : undefined));
  for (const { dim, input, axis } of entry.sources) {
    const { name, shape } = entry.inputs[input];
    const at = (n) => evaluate(shape[axis], dims.map((x, place) => (place === dim ? n : x)));
    dims[dim] ??= Math.floor((given[name].shape[axis] - at(0)) / (at(1) - at(0)));
  }
  entry.dims.forEach(({ name }, n) => {
    if (!Number.isSafeInteger(dims[n])) throw new TypeError(`give dim ${name} as a whole number`);
  });
  return dims;
}

function typed(port, data) {
  const Kind = ARRAYS[port.dtype];
  if (data instanceof Kind) return data;
  if (!Array.isArray(data) || port.dtype.endsWith("f16"))
    throw new TypeError(`input ${port.name} is ${port.dtype}, so its data is a ${Kind.name}`);
  return Kind.from(data, port.dtype.endsWith("i64") || port.dtype === "u64" ? BigInt : Number);
}

async function bytesOf(source) {
  if (source instanceof ArrayBuffer) return new Uint8Array(source);
  if (ArrayBuffer.isView(source))
    return new Uint8Array(source.buffer, source.byteOffset, source.byteLength);
  if (globalThis.process?.versions?.node && !/^https?:/.test(source)) {
    const { readFile } = await import(/* webpackIgnore: true */ "node:fs/promises");
    return readFile(source);
  }
  const response = await fetch(source);
  if (!response.ok) throw new Error(`${source} can't be fetched: ${response.status}`);
  return new Uint8Array(await response.arrayBuffer());
}

class Instance {
  constructor(exports, weights) {
    this.native = exports;
    this.staging = { start: 0, nbytes: 0 };
    const data = this.reserve(weights.length);
    const mapping = this.reserve(16);
    new Uint8Array(this.buffer, data, weights.length).set(weights);
    new BigInt64Array(this.buffer, mapping, 2).set([BigInt(data), BigInt(weights.length)]);
    this.handle = exports.snell_open(mapping, 1);
    this.check(!this.handle);
  }

  // It is another whenever the memory has grown.
  get buffer() {
    return this.native.memory.buffer;
  }

  reserve(nbytes) {
    const start = this.native.snell_reserve(BigInt(nbytes)) >>> 0;
    if (!start) throw new RangeError(`WebAssembly has no room for ${nbytes} more bytes`);
    return start;
  }

  stage(nbytes) {
    if (nbytes > this.staging.nbytes) {
      const room = Math.max(nbytes, 2 * this.staging.nbytes);
      this.staging = { start: this.reserve(room), nbytes: room };
    }
    return this.staging.start;
  }

  check(hasFailed) {
    if (!hasFailed) return;
    const rest = new Uint8Array(this.buffer, this.native.snell_error() >>> 0);
    throw new Error(new TextDecoder().decode(rest.subarray(0, rest.indexOf(0))));
  }

  call(number, given = {}) {
    const entry = PROGRAM.entries[number];
    const names = [...entry.inputs, ...entry.dims].map((x) => x.name);
    for (const name of Object.keys(given))
      if (!names.includes(name)) throw new TypeError(`there is no input ${name}, only ${names}`);
    for (const { name, shape } of entry.inputs)
      if (given[name]?.shape?.length !== shape.length)
        throw new TypeError(`input ${name} must be { data, shape }, with ${shape.length} dims`);
    const dims = dimsOf(entry, given);
    const writeDims = (at) => new BigInt64Array(this.buffer, at, dims.length).set(dims.map(BigInt));
    const tables = aligned(8 * dims.length + 4 * (entry.inputs.length + entry.outputs.length) + 1);
    writeDims(this.stage(tables));
    this.check(this.native.snell_check(number, this.staging.start));

    let end = tables;
    const laidOut = (port) => {
      const shape = port.shape.map((size) => evaluate(size, dims));
      const offset = end;
      end += aligned(count(shape) * ARRAYS[port.dtype].BYTES_PER_ELEMENT);
      return { ...port, shape, offset };
    };
    const [inputs, outputs] = [entry.inputs.map(laidOut), entry.outputs.map(laidOut)];
    const start = this.stage(end);
    const view = (x) => new ARRAYS[x.dtype](this.buffer, start + x.offset, count(x.shape));
    for (const port of inputs) {
      const { shape, data } = given[port.name];
      const values = typed(port, data);
      if (String(shape) !== String(port.shape) || values.length !== count(shape))
        throw new RangeError(
          `input ${port.name} has ${values.length} elements in shape [${shape}], ` +
            `and must have shape [${port.shape}]`,
        );
      view(port).set(values);
    }
    const ports = start + 8 * dims.length;
    const addresses = [...inputs, ...outputs].map((x) => start + x.offset);
    writeDims(start);
    new Uint32Array(this.buffer, ports, addresses.length).set(addresses);
    this.check(this.native.snell_call(this.handle, number, start, ports));
    return Object.fromEntries(outputs.map((x) => [x.name, { data: view(x).slice(), shape: x.shape }]));
  }
}

// `wasm` and `weights` are each a URL, a path in Node, or bytes. By default they lie beside this file.
export async function open({ wasm, weights } = {}) {
  const beside = (suffix) => new URL(`./${PROGRAM.name}.${suffix}`, import.meta.url);
  const files = [wasm ?? beside("wasm"), weights ?? beside("weights")];
  const [code, data] = await Promise.all(files.map(bytesOf));
  const instance = new Instance((await WebAssembly.instantiate(code)).instance.exports, data);
  const methods = PROGRAM.entries.map((x, n) => [x.method, (given) => instance.call(n, given)]);
  const reset = () => instance.check(instance.native.snell_reset(instance.handle));
  return { ...Object.fromEntries(methods), reset };
}
